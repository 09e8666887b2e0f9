// Runs, a row each.

import {
  compact,
  costOf,
  count,
  duration,
  endOf,
  instant,
  isActive,
  shortId,
  titleOf,
  tokensOf,
} from "../format.js";
import { useNow } from "../hooks.js";
import { href } from "../router.js";
import { html } from "../ui.js";
import { Time, orNothing } from "./basics.js";
import { Icon } from "./icon.js";
import { FlagMark, Outcome } from "./outcome.js";

const LISTED_LABELS = 3;
const RELATIONS = { spawned: "spawned", continues: "continuation" };

/** A run that is lost or open has no duration: nobody knows when it ended. */
export function Elapsed({ run }) {
  const now = useNow(isActive(run));
  const hasEnd = run.stopped_at && run.stop_reason !== "lost";
  return orNothing((hasEnd || isActive(run)) && duration(endOf(run, now) - instant(run.started_at)));
}

function Name({ run }) {
  const title = titleOf(run);
  const labels = Object.entries(run.labels).filter(([key]) => key !== "trace_id"); // it would fill a line
  return html`
    <div class="line">
      <a class="row-link two-lines" data-row href=${href(["runs", run.id])}>${title}</a>
      <${FlagMark} flags=${run.flags} />
    </div>
    <div class="cluster small muted">
      ${title !== run.id && html`<span class="mono clip id">${shortId(run.id)}</span>`}
      ${run.relation && html`<span class="line"><${Icon} name=${run.relation} />${RELATIONS[run.relation]}</span>`}
      ${run.rerun_of && html`<span class="line"><${Icon} name="rerun" />${run.went_live ? "rerun, went live" : "rerun"}</span>`}
      ${Object.values(run.attachments).some(({ erased }) => erased) && html`<span class="tag">erased</span>`}
      ${labels.slice(0, LISTED_LABELS).map(([key, value]) => html`<span class="tag clip" title="${key}=${value}">${key}=${value}</span>`)}
      ${labels.length > LISTED_LABELS && html`<span class="total">+${labels.length - LISTED_LABELS}</span>`}
    </div>
  `;
}

/** A name such as `answer_question` breaks after an underscore, rather than inside a word. */
const breakable = (text) => text.split(/(?<=_)/).map((part) => html`${part}<wbr />`);
const twoLines = (text) => orNothing(text && html`<bdi class="two-lines" title=${text}>${breakable(text)}</bdi>`);

const COLUMNS = {
  Run: ["name", (run) => html`<${Name} run=${run} />`],
  Outcome: ["outcome", (run) => html`<${Outcome} run=${run} />`],
  Role: ["text wide-only", (run) => twoLines(run.role)],
  Model: ["text widest-only", (run) => twoLines(run.model)],
  Steps: ["number wide-only", (run) => count(run.step_count)],
  Tokens: ["number widest-only", (run) => orNothing(tokensOf(run.usage) && compact(tokensOf(run.usage)))],
  Cost: ["number cost widest-only", (run) => orNothing(costOf(run.usage))],
  Duration: ["number wide-only", (run) => html`<${Elapsed} run=${run} />`],
  Started: ["number when", (run) => html`<${Time} value=${run.started_at} relative />`],
};

export function RunTable({ runs, columns = Object.keys(COLUMNS) }) {
  const cell = (run, name) => html`<td class=${COLUMNS[name][0]}>${COLUMNS[name][1](run)}</td>`;
  return html`
    <table class="run-table">
      <thead><tr>${columns.map((name) => html`<th class=${COLUMNS[name][0]}>${name}</th>`)}</tr></thead>
      <tbody>${runs.map((run) => html`<tr key=${run.id}>${columns.map((name) => cell(run, name))}</tr>`)}</tbody>
    </table>
  `;
}
