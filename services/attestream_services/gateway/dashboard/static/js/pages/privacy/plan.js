// An erasure's plan in words: what goes, what goes with it, and what stays.

import { Callout, RunLink } from "../../components/basics.js";
import { Rows } from "../../components/chain-page.js";
import { count, plural } from "../../format.js";
import { html } from "../../ui.js";

const MAX_NAMED = 20;

const BEYOND = {
  same_trace: "Of the same OpenTelemetry trace, and so erased too",
  also_held_by: "They inherited attachments, which are erased there too",
};
const STAYING = {
  mixed: "Content stays in these traces, since they also hold others’ content",
  shared_knowledge: "Proposals stay in these chains, since they hold more than these runs’ own",
  annotated: "These runs are not erased, since only an annotation gives them the label",
  with_copies: "These runs are not erased, and keep what they were told of the others",
  still_running: "These runs are still going, and what they record from now on stays",
  inline: "Content of format 1 leaves every view, and stays in the log in these kinds of entry",
};

const namesIn = (plan, field) => (Array.isArray(plan[field]) ? plan[field] : Object.keys(plan[field]));

export const hasWork = (plan) => Object.keys(plan.entries).length + plan.attachments.length > 0;
export const leavesContent = (plan) => Object.keys(STAYING).some((field) => namesIn(plan, field).length > 0);

export function amountOf({ entries, attachments }) {
  const numbers = Object.values(entries);
  const total = numbers.reduce((sum, each) => sum + each, 0);
  const attached = attachments.length ? `, with ${plural(attachments.length, "attachment")}` : "";
  return `the content of ${plural(total, "entry", "entries")} on ${plural(numbers.length, "chain")}${attached}`;
}

export function Caveats({ plan }) {
  function caveat([field, words]) {
    const names = namesIn(plan, field);
    if (names.length === 0) return null;
    const more = names.length > MAX_NAMED && ` and ${count(names.length - MAX_NAMED)} more`;
    return html`<${Callout} tone="short">${words}: <code>${names.slice(0, MAX_NAMED).join(", ")}</code>${more}<//>`;
  }
  return Object.entries({ ...BEYOND, ...STAYING }).map(caveat);
}

export function Chains({ plan }) {
  const row = ([chain, entries]) => html`
    <li key=${chain}>
      <div class="heading">
        ${chain.startsWith("run/") ? html`<${RunLink} id=${chain.slice("run/".length)} />` : html`<code>${chain}</code>`}
        <span class="muted">${plural(entries, "entry", "entries")}</span>
      </div>
    </li>
  `;
  return html`<div class="card"><${Rows} items=${Object.entries(plan.entries)} row=${row} empty="Only attachments are left" /></div>`;
}
