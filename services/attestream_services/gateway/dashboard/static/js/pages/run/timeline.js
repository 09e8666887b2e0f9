// A run's steps, and the runs that it spawned, on one time scale.

import { Card, Empty, Loaded, Select } from "../../components/basics.js";
import { Icon } from "../../components/icon.js";
import { FlagMark } from "../../components/outcome.js";
import { Elapsed } from "../../components/run-table.js";
import { count, duration, endOf, instant, isActive, shortId } from "../../format.js";
import { useMedia, useNow } from "../../hooks.js";
import { changesOf, changesOfRun } from "../../live.js";
import { useQuery } from "../../query.js";
import { amend, href } from "../../router.js";
import { html, useMemo } from "../../ui.js";
import { outcomeOf } from "../../words.js";
import { PAGE_STEPS, stepReader } from "./step-pages.js";
import { StepDetail, statusOf } from "./step.js";

const MAX_SPAWNED = 100;

/** A step that was recorded once was recorded at its end. One that is still attempted lasts as its run does. */
function stepSpan(step, runEnd) {
  const [first, last] = [instant(step.time), instant(step.updated_at)];
  if (step.status === "attempted") return [first, Math.max(first, runEnd)];
  return [step.elapsed_ms === undefined ? first : last - step.elapsed_ms, last];
}

/** Steps keep the ledger's order. A spawned run goes before the first step that began after it. */
function rowsOf(run, steps, spawned, now, { isFirst, isLast }) {
  const rows = steps.map((step) => ({ step, span: stepSpan(step, endOf(run, now)) }));
  const [from, until] = [isFirst ? -Infinity : rows[0]?.span[0], isLast ? Infinity : rows.at(-1)?.span[1]];
  for (const child of spawned.toReversed()) {
    const span = [instant(child.started_at), endOf(child, now)];
    const at = rows.findIndex((row) => row.step && row.span[0] > span[0]);
    if (span[0] >= from && span[0] <= until) rows.splice(at < 0 ? rows.length : at, 0, { child, span });
  }
  return rows;
}

function Bar({ span: [start, end], scale: [from, until], tone }) {
  const share = (ms) => `${(100 * ms) / Math.max(1, until - from)}%`;
  const style = { left: share(start - from), width: share(Math.max(0, end - start)) };
  return html`<span class="track"><i class="fill tone-${tone}" style=${style} /></span>`;
}

function Cells({ icon, name, note, flags, status, elapsed, span, scale }) {
  return html`
    <span class="line">
      <${Icon} name=${icon} /><span class="clip">${name}</span>
      ${note && html`<span class="muted small">${note}</span>`}<${FlagMark} flags=${flags} />
    </span>
    <${Bar} span=${span} scale=${scale} tone=${status.tone} />
    <span class="number muted">${elapsed}</span>
    <span class="mark tone-${status.tone}" role="img" aria-label=${status.label} title=${status.label}><${Icon} name=${status.icon} /></span>
  `;
}

function StepRow({ run, step, span, scale, selected, onSelect }) {
  const underWay = step.status === "attempted" && isActive(run);
  const elapsed = step.elapsed_ms ?? (underWay || step.time !== step.updated_at ? span[1] - span[0] : NaN);
  return html`
    <button class="timeline-row" data-row aria-pressed=${selected} onClick=${onSelect}>
      <${Cells} icon=${step.kind} name=${step.name} flags=${step.flags} status=${statusOf(step, run)} elapsed=${duration(elapsed)} span=${span} scale=${scale} />
    </button>
  `;
}

function ChildRow({ child, span, scale }) {
  return html`
    <a class="timeline-row" data-row href=${href(["runs", child.id])}>
      <${Cells} icon="spawned" name=${child.role || shortId(child.id)} note="run" flags=${child.flags} status=${outcomeOf(child)} elapsed=${html`<${Elapsed} run=${child} />`} span=${span} scale=${scale} />
    </a>
  `;
}

function Timeline({ run, steps, spawned, place, chosen, pager }) {
  const now = useNow(isActive(run));
  const narrow = useMedia("(max-width: 900px)");
  const rows = rowsOf(run, steps, spawned, now, place);
  if (rows.length === 0)
    return html`<${Card} flush><${Empty} title=${isActive(run) ? "No steps yet" : "No steps were recorded"} /><//>`;

  const start = instant(run.started_at);
  const times = [
    ...rows.flatMap((row) => row.span),
    ...(place.isFirst ? [start] : []),
    ...(place.isLast ? [endOf(run, now)] : []),
  ];
  const scale = [Math.min(...times), Math.max(...times)];
  const selected = steps.find((step) => step.number === chosen) ?? (narrow ? null : steps[0]);
  const detail = selected && html`<${StepDetail} key=${selected.number} step=${selected} run=${run} />`;
  const select = (step) => amend({ step: narrow && step === selected ? null : step.number, page: null });
  const item = ({ step, child, span }) =>
    child
      ? html`<li key=${`run/${child.id}`}><${ChildRow} child=${child} span=${span} scale=${scale} /></li>`
      : html`
          <li key=${step.number}>
            <${StepRow} run=${run} step=${step} span=${span} scale=${scale} selected=${step === selected} onSelect=${() => select(step)} />
            ${narrow && step === selected && detail}
          </li>
        `;
  const tick = (ms) =>
    html`<span>${ms > start ? duration(ms - start) : ms < start ? `−${duration(start - ms)}` : "0"}</span>`;
  return html`
    <div class=${detail && !narrow ? "split timeline" : "timeline"}>
      <${Card} flush>
        <div class="timeline-row scale"><span>Step</span><span class="ticks">${scale.map(tick)}</span><span class="number">Duration</span></div>
        <ol aria-label="Steps">${rows.map(item)}</ol>
        ${pager}
      <//>
      ${!narrow && detail}
    </div>
  `;
}

function Pager({ page, pages, total, unlisted }) {
  if (pages === 1 && !unlisted) return null;
  const range = (at) => [
    at + 1,
    `Steps ${count(at * PAGE_STEPS + 1)} to ${count(Math.min(total, (at + 1) * PAGE_STEPS))}`,
  ];
  const options = Array.from({ length: pages }, (_, at) => range(at));
  return html`
    <footer>
      <span class="muted">${unlisted ? `Only the newest ${MAX_SPAWNED} child runs are drawn. Lineage has them all.` : ""}</span>
      ${pages > 1 && html`<${Select} label="Page of steps" value=${page} options=${options} onChange=${(to) => amend({ page: to, step: null })} />`}
    </footer>
  `;
}

export function TimelineTab({ run, params }) {
  const read = useMemo(() => stepReader(run.id), [run.id]);
  const follows = useMemo(() => isActive(run), [run.id]); // a run that was alive when opened shows its newest steps
  const [chosen, pages] = [Number(params.get("step")), Math.max(1, Math.ceil(run.step_count / PAGE_STEPS))];
  const asked = Math.ceil(Number(params.get("page")) || chosen / PAGE_STEPS);
  const page = Math.min(pages, asked > 0 ? asked : follows ? pages : 1);
  const steps = useQuery((api) => read(api, page), [run.id, page], { on: changesOfRun(run) });
  const readChildren = (api) => api.get(["runs"], { parent: run.id, limit: MAX_SPAWNED });
  const { data: children } = useQuery(readChildren, [run.id], { on: changesOf("lineage"), restMs: 500 });
  const draw = (data) => html`
    <${Timeline}
      run=${run}
      steps=${data}
      spawned=${children?.runs.filter((child) => child.relation === "spawned") ?? []}
      place=${{ isFirst: page === 1, isLast: page === pages }}
      chosen=${chosen}
      pager=${html`<${Pager} page=${page} pages=${pages} total=${run.step_count} unlisted=${children?.next} />`}
    />
  `;
  return html`<${Loaded} query=${steps}>${draw}<//>`;
}
