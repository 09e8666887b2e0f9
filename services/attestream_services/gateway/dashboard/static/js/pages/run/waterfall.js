// The rows of a timeline: a run's steps, and the runs that it spawned, which unfold into their own.

import { Icon } from "../../components/icon.js";
import { FlagMark } from "../../components/outcome.js";
import { Elapsed } from "../../components/run-table.js";
import { count, duration, endOf, instant, isActive, shortId } from "../../format.js";
import { changesOf, changesOfRun } from "../../live.js";
import { useQuery } from "../../query.js";
import { href } from "../../router.js";
import { html, useLayoutEffect, useRef, useState } from "../../ui.js";
import { outcomeOf } from "../../words.js";
import { PAGE_STEPS } from "./step-pages.js";
import { statusOf } from "./step.js";

export const MAX_SPAWNED = 100;
const UNFOLDED_SIBLINGS = 4;
const UNFOLDED_STEPS = 12;

/** A step that was recorded once was recorded at its end. One that is still attempted lasts as its run does. */
function stepSpan(step, runEnd) {
  const [first, last] = [instant(step.time), instant(step.updated_at)];
  if (step.status === "attempted") return [first, Math.max(first, runEnd)];
  return [step.elapsed_ms === undefined ? first : last - step.elapsed_ms, last];
}

/**
 * Steps keep the ledger's order. A spawned run goes before the first step that began after it. A page lasts
 * until the step `following` it begins, so that no run falls between two pages.
 */
export function rowsOf(run, steps, spawned, now, { isFirst, following }) {
  const rows = steps.map((step) => ({ step, span: stepSpan(step, endOf(run, now)) }));
  const from = isFirst ? -Infinity : rows[0]?.span[0];
  const until = following ? stepSpan(following, now)[0] : Infinity;
  for (const child of spawned.toReversed()) {
    const span = [instant(child.started_at), endOf(child, now)];
    const at = rows.findIndex((row) => row.step && Math.ceil(row.span[0]) > span[0]);
    if (span[0] >= from && span[0] < until) rows.splice(at < 0 ? rows.length : at, 0, { child, span });
  }
  return rows;
}

/** The newest runs that a run spawned. A notice does not say whose child a run is, so any may matter. */
export function useSpawned(run, { closely }) {
  const read = (api) => api.get(["runs"], { parent: run.id, limit: MAX_SPAWNED });
  const on = (notice) => (closely ? changesOf("lineage") : changesOfRun(run))(notice);
  const { data } = useQuery(read, [run.id], { on, restMs: 500 });
  return {
    spawned: data?.runs.filter((child) => child.relation === "spawned") ?? [],
    more: Boolean(data?.next),
  };
}

function Bar({ span, scale: [from, until], tone }) {
  const [start, end] = span.map((ms) =>
    Math.min(100, Math.max(0, (100 * (ms - from)) / Math.max(1, until - from))),
  );
  const style = { left: `${start}%`, width: `${Math.max(0, end - start)}%` };
  return html`<span class="track"><i class="fill tone-${tone}" style=${style} /></span>`;
}

function Measures({ status, elapsed, span, scale }) {
  return html`
    <${Bar} span=${span} scale=${scale} tone=${status.tone} />
    <span class="number muted">${elapsed}</span>
    <span class="mark tone-${status.tone}" role="img" aria-label=${status.label} title=${status.label}><${Icon} name=${status.icon} /></span>
  `;
}

function StepRow({ run, step, span, view }) {
  const underWay = step.status === "attempted" && isActive(run);
  const elapsed = step.elapsed_ms ?? (underWay || step.time !== step.updated_at ? span[1] - span[0] : NaN);
  const selected = view.chosen.run === run.id && view.chosen.number === step.number;
  const row = useRef();
  useLayoutEffect(() => {
    if (selected) view.reveal(row.current);
  }, [selected]);
  return html`
    <button class="timeline-row" ref=${row} data-row aria-pressed=${selected} onClick=${() => view.choose(run, step, selected)}>
      <span class="line"><${Icon} name=${step.kind} /><span class="name" title=${step.name}>${step.name}</span><${FlagMark} flags=${step.flags} /></span>
      <${Measures} status=${statusOf(step, run)} elapsed=${duration(elapsed)} span=${span} scale=${view.scale} />
    </button>
    ${selected && view.inlineDetail}
  `;
}

function Unfolded({ run, view, depth }) {
  const read = (api) => api.get(["runs", run.id, "steps"], { limit: PAGE_STEPS });
  const { data, error } = useQuery(read, [run.id], { on: changesOfRun(run) });
  const { spawned, more } = useSpawned(run, { closely: isActive(run) });
  const rows = rowsOf(run, data?.steps ?? [], spawned, view.now, { isFirst: true });
  const note =
    error?.message ??
    (data?.next || more
      ? "Its own page has the rest."
      : data && rows.length === 0 && "No steps were recorded.");
  return html`<${Waterfall} run=${run} rows=${rows} view=${view} depth=${depth} note=${note} />`;
}

function ChildRow({ child, span, view, depth, roomy }) {
  const [wanted, setWanted] = useState(view.chosen.run === child.id || null);
  const open = wanted ?? (roomy && child.step_count > 0 && child.step_count <= UNFOLDED_STEPS);
  const name = child.role || shortId(child.id);
  return html`
    <div class="timeline-row">
      <span class="line">
        <button class="quiet twist" aria-expanded=${open} aria-label="Steps of ${name}" onClick=${() => setWanted(!open)}><${Icon} name="unfold" /></button>
        <a class="clip" data-row href=${href(["runs", child.id])} title=${child.id}>${name}</a>
        ${child.role && html`<code class="clip muted wide-only">${shortId(child.id)}</code>`}
        <span class="total" title="Steps">${count(child.step_count)}</span><${FlagMark} flags=${child.flags} />
      </span>
      <${Measures} status=${outcomeOf(child)} elapsed=${html`<${Elapsed} run=${child} />`} span=${span} scale=${view.scale} />
    </div>
    ${open && html`<${Unfolded} run=${child} view=${view} depth=${depth + 1} />`}
  `;
}

/** `view` is the same at every depth: `{scale, now, chosen, choose, reveal, inlineDetail}`. */
export function Waterfall({ run, rows, view, depth = 0, note }) {
  const roomy = depth === 0 && rows.filter((row) => row.child).length <= UNFOLDED_SIBLINGS;
  const item = ({ step, child, span }) =>
    child
      ? html`<li key=${`run/${child.id}`}><${ChildRow} child=${child} span=${span} view=${view} depth=${depth} roomy=${roomy} /></li>`
      : html`<li key=${step.number}><${StepRow} run=${run} step=${step} span=${span} view=${view} /></li>`;
  return html`
    <ol aria-label=${depth ? undefined : "Steps"} style=${{ "--depth": String(depth) }}>
      ${rows.map(item)}
      ${note && html`<li class="timeline-row"><span class="line muted small sentence remark">${note}</span></li>`}
    </ol>
  `;
}
