// The ledger's verdict beside the run's own report; or, before the stop, what is known so far.

import { Callout, Card, Facts, RunLink, Time } from "../../components/basics.js";
import { Icon } from "../../components/icon.js";
import { Content } from "../../components/value.js";
import { brief, plural } from "../../format.js";
import { asText } from "../../json.js";
import { html } from "../../ui.js";
import { CLAIMS, TRACE_STATUSES, outcomeNamed, outcomeOf } from "../../words.js";

const SHORT_CHARS = 300;

function CancelRequest({ cancel: { by, via, reason, origin, requested_at } }) {
  return html`
    Asked to stop${by && html` by <bdi>${by}</bdi>`}${via && html` through <bdi>${via}</bdi>`}${" on "}
    <${Time} value=${requested_at} />
    ${origin && html`, as part of <${RunLink} id=${origin} />`}${reason ? html`: <q>${reason}</q>` : "."}
  `;
}

export function Standing({ run }) {
  const { tone, icon, meaning } = outcomeOf(run);
  if (run.state === "running" && !run.unattended) return null;
  return html`
    <${Callout} tone=${tone} icon=${icon}>
      <p><strong>${meaning}</strong></p>
      ${run.cancel && html`<p><${CancelRequest} cancel=${run.cancel} /></p>`}
      ${run.state === "lost" && html`<p>Its last sign of life was on <${Time} value=${run.updated_at} />. Another would revive it.</p>`}
    <//>
  `;
}

/** A short text reads as part of the list. Anything else gets a box. */
function told(value, attachment) {
  if (typeof value === "string" && value.length <= SHORT_CHARS)
    return value && html`<span class="prose">${value}</span>`;
  return (value !== null || attachment) && html`<${Content} value=${value} attachment=${attachment} />`;
}

/** A long text by both of its ends, since an error comes last. */
function Quoted({ words }) {
  if ((words ?? null) === null) return html`<span class="muted">None given</span>`;
  const text = asText(words);
  if (text.length <= 2 * SHORT_CHARS) return html`<q class="prose">${text}</q>`;
  return html`
    <q class="prose">${brief(text, SHORT_CHARS / 2)} ${text.slice(-SHORT_CHARS).toWellFormed()}</q>
    <details><summary class="small muted">All ${plural(text.length, "character")}</summary><${Content} value=${text} /></details>
  `;
}

export function Verdict({ run }) {
  const { tone, icon } = outcomeOf(run);
  const explained = (term, words) =>
    html`<code class="term">${term}</code> <span class="muted">${words}</span>`;
  const missing = ({ kind, label, reason }) =>
    html`<li>${kind} <code>${label}</code>${reason && html`: <bdi>${reason}</bdi>`}</li>`;
  const verdict = [
    ["Stop reason", explained(run.stop_reason, outcomeNamed(run.stop_reason).meaning)],
    ["Claim", explained(run.completion_claim, CLAIMS[run.completion_claim])],
    ["Record", explained(run.trace_status, TRACE_STATUSES[run.trace_status])],
    ["Missing", run.missing.length > 0 && html`<ul class="bounded">${run.missing.map(missing)}</ul>`],
    ["Dropped", run.events_dropped > 0 && plural(run.events_dropped, "event")],
    ["Closing note", run.closing_note && html`<bdi class="prose">${run.closing_note}</bdi>`],
    ["Cancel request", run.cancel && html`<${CancelRequest} cancel=${run.cancel} />`],
  ];
  const report = [
    ["Stop reason", html`<${Quoted} words=${run.reported?.reason} />`],
    ["Claim", html`<${Quoted} words=${run.reported?.claim} />`],
    ["Summary", told(run.summary, run.attachments.summary)],
    ["Result", told(run.result, run.attachments.result)],
  ];
  return html`
    <div class="verdict tone-${tone}">
      <${Card} title="The ledger’s verdict" aside=${html`<${Icon} name=${icon} />`}><${Facts} facts=${verdict} /><//>
      <${Card} title="What the run reported"><${Facts} facts=${report} /><//>
    </div>
  `;
}
