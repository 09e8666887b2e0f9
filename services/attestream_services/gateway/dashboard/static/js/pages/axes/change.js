// One change of an axis: why it was made, and what became of the runs under it.

import { MAX_PAGE_ITEMS } from "../../api.js";
import { Loaded, RunLink, Time } from "../../components/basics.js";
import { Icon } from "../../components/icon.js";
import { Outcome, OutcomeCounts } from "../../components/outcome.js";
import { Reference } from "../../components/reference.js";
import { brief, count, plural } from "../../format.js";
import { changesOf } from "../../live.js";
import { useQuery } from "../../query.js";
import { html, useState } from "../../ui.js";

const LISTED_RUNS = 20;

async function readRuns(api, path, under, wanted) {
  const runs = [];
  let page;
  do {
    const limit = Math.min(wanted - runs.length, MAX_PAGE_ITEMS);
    page = await api.get([...path, "runs"], { under, limit, cursor: page?.next });
    runs.push(...page.runs);
  } while (page.next && runs.length < wanted);
  return { runs, total: page.total, more: Boolean(page.next) };
}

/** A run also changes when those below it overspend, which only lineage sees. */
export const changesOfRuns = (notice) => changesOf("axes")(notice) || changesOf("lineage")(notice);

function RunList({ path, seq }) {
  const [wanted, setWanted] = useState(LISTED_RUNS);
  const read = (api) => readRuns(api, path, seq, wanted);
  const query = useQuery(read, [path, seq, wanted], { on: changesOfRuns, restMs: 2000 });
  const row = (run) => html`
    <li key=${run.id} class="cluster">
      <${RunLink} id=${run.id} /><${Outcome} run=${run} /><bdi>${run.role}</bdi>
      <span class="muted"><${Time} value=${run.started_at} relative /></span>
    </li>
  `;
  const draw = ({ runs, total, more }) => html`
    <ul class="nested">
      ${runs.map(row)}
      ${
        more &&
        html`<li class="cluster">
          <span class="muted">${count(runs.length)} of ${count(total)}</span>
          <button onClick=${() => setWanted(3 * runs.length)}>Show older runs</button>
        </li>`
      }
    </ul>
  `;
  return html`<${Loaded} query=${query}>${draw}<//>`;
}

export function RunsUnder({ path, seq, runs }) {
  const [open, setOpen] = useState(false);
  if (runs.total === 0) return html`<p class="muted small">No run started under this value.</p>`;
  return html`
    <details onToggle=${(event) => setOpen(event.target.open)}>
      <summary class="cluster" data-row>${plural(runs.total, "run")} <${OutcomeCounts} standings=${runs.standings} /></summary>
      ${open && html`<${RunList} path=${path} seq=${seq} />`}
    </details>
  `;
}

export function Recorded({ change: { recorder, time } }) {
  return html`<p class="muted small">${recorder && html`<bdi>${recorder}</bdi>${" · "}`}<${Time} value=${time} /></p>`;
}

export function Grounds({ change: { reason, evidence_refs, mismatch, previous } }) {
  return html`
    <p class="prose">${reason}</p>
    ${mismatch && html`<p class="trouble">The change before this one left <q>${brief(previous ?? "nothing")}</q>. One was never recorded, or this one was misreported.</p>`}
    ${evidence_refs.length > 0 && html`<p class="cluster small"><span class="muted">Evidence</span>${evidence_refs.map((to) => html`<${Reference} to=${to} />`)}</p>`}
  `;
}

export function Change({ change, path }) {
  const { old_value, new_value, runs } = change;
  return html`
    <li>
      <div class="heading">
        <p class="cluster">
          ${old_value !== null && html`<bdi class="muted">${old_value}</bdi><${Icon} name="continues" /><span class="unseen">became</span>`}
          <strong>${new_value}</strong>
        </p>
        <${Recorded} change=${change} />
      </div>
      <${Grounds} change=${change} />
      ${runs && html`<${RunsUnder} path=${path} seq=${change.seq} runs=${runs} />`}
    </li>
  `;
}
