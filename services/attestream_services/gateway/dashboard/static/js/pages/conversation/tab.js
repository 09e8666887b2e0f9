// A run as its conversation, with the runs below it, beside its verdict.

import { Card, Empty } from "../../components/basics.js";
import { Outcome } from "../../components/outcome.js";
import { Erased } from "../../components/value.js";
import { brief, count, isActive, titleOf, usageInWords } from "../../format.js";
import { changesOf, changesOfRun } from "../../live.js";
import { useQuery } from "../../query.js";
import { href } from "../../router.js";
import { html } from "../../ui.js";
import { Transcript } from "./transcript.js";

const LISTED_BELOW = 8;

/** Runs, each with its outcome and what it and those below it used. */
export function RunList({ runs }) {
  const row = (run) => html`
    <li key=${run.id}>
      <a class="clip" data-row href=${href(["runs", run.id])}>${titleOf(run)}</a>
      <p class="cluster small muted">
        <${Outcome} run=${run} />${run.role && html`<bdi>${brief(run.role, 40)}</bdi>`}
        ${run.erased && html`<span class="tag">erased</span>`}
        <span>${usageInWords(run.tree_usage ?? run.usage)}</span>
      </p>
    </li>
  `;
  return html`<ol class="rows">${runs.map(row)}</ol>`;
}

function Below({ run }) {
  const read = (api) => api.get(["runs"], { parent: run.id, limit: LISTED_BELOW });
  const { data } = useQuery(read, [run.id], { on: changesOf("lineage"), restMs: 500 });
  if (!data?.total) return null;
  const all = data.next && html`<a href=${href(["runs"], { parent: run.id })}>All ${count(data.total)}</a>`;
  return html`<${Card} title="Runs below" aside=${all} flush><${RunList} runs=${data.runs.toReversed()} /><//>`;
}

/** So that the last thing to read is never a reply that the run did not live up to. */
function ending(run) {
  if (run.stop_reason === "completed") return null;
  return html`<li class="ending"><${Outcome} run=${run} />${run.summary && html`<bdi>${brief(run.summary, 600)}</bdi>`}</li>`;
}

export function ConversationTab({ run, beside }) {
  const id = run.labels.conversation;
  const whole = id && html`<a href=${href(["conversations", id])}>All runs of this conversation</a>`;
  const timeline = html`<a href=${href(["runs", run.id, "timeline"])}>See its steps</a>`;
  const empty = html`<${Empty} title=${isActive(run) ? "No messages yet" : "No messages are on record"}>${timeline}<//>`;
  return html`
    <div class="split conversation">
      <div class="stack">
        <${Card} title="Conversation" aside=${whole} flush>
          ${run.erased && html`<div class="card-body"><${Erased} what="Its content was erased" erased=${run.erased} /></div>`}
          <${Transcript} path=${["runs", run.id, "messages"]} runs=${[run]} on=${changesOfRun(run)} after=${ending} empty=${empty} />
        <//>
        <${Below} run=${run} />
      </div>
      <div class="stack">${beside}</div>
    </div>
  `;
}
