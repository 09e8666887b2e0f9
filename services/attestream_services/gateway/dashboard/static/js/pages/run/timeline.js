// A run's steps on one time scale, a page at a time, beside the step that is chosen.

import { Callout, Card, Empty, Loaded, Select } from "../../components/basics.js";
import { count, duration, endOf, instant, isActive, plural } from "../../format.js";
import { useMedia, useNow } from "../../hooks.js";
import { changesOf, changesOfRun, orErasures } from "../../live.js";
import { useQuery } from "../../query.js";
import { amend, href } from "../../router.js";
import { html, useMemo, useRef } from "../../ui.js";
import { PAGE_STEPS, stepReader } from "./step-pages.js";
import { StepDetail } from "./step.js";
import { MAX_SPAWNED, Waterfall, rowsOf, useSpawned } from "./waterfall.js";

const ROUNDING_MS = 5;

/** A step of a spawned run. It is read by itself, so that a link to it works while its run is folded. */
function StepBelow({ id, number }) {
  const read = (api) =>
    Promise.all([api.get(["runs", id]), api.get(["runs", id, "steps"], { limit: PAGE_STEPS })]);
  const on = (notice) =>
    (query.data ? changesOfRun(query.data[0]) : orErasures(changesOf("lineage")))(notice);
  const query = useQuery(read, [id], { on });
  const draw = ([run, { steps }]) =>
    steps[number - 1]
      ? html`<${StepDetail} key=${number} step=${steps[number - 1]} run=${run} below />`
      : html`<${Card} flush><${Empty} title="That step is not drawn here"><a href=${href(["runs", id], { step: number })}>Look for it in its own run</a><//><//>`;
  return html`<${Loaded} query=${query}>${draw}<//>`;
}

function Scale({ scale: [from, until], start }) {
  const offset = (ms) => (Math.abs(ms) < ROUNDING_MS ? "0" : `${ms < 0 ? "−" : ""}${duration(Math.abs(ms))}`);
  const tick = (ms, at) =>
    html`<span class=${at < 2 ? "wide-only" : undefined}>${offset(ms - start)}</span>`;
  return html`
    <div class="timeline-row scale">
      <span>Step</span><span class="ticks">${[from, (from + until) / 2, until].map(tick)}</span><span class="number">Duration</span>
    </div>
  `;
}

function Timeline({ run, steps, spawned, place, asked, pager }) {
  const now = useNow(isActive(run) || spawned.some(isActive));
  const narrow = useMedia("(max-width: 900px)");
  const clicked = useRef(false);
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
  const below = asked.run !== run.id;
  const own = !below && (steps.find((step) => step.number === asked.number) ?? (narrow || asked.text ? null : steps[0]));
  const detail = below
    ? html`<${StepBelow} key=${asked.run} id=${asked.run} number=${asked.number} />`
    : own && html`<${StepDetail} key=${own.number} step=${own} run=${run} />`;
  function choose(of, step, selected) {
    clicked.current = !selected;
    if (narrow && selected) amend({ of: null, step: null, page: place.page });
    else if (of.id === run.id) amend({ of: null, step: step.number, page: null });
    else amend({ of: of.id, step: step.number, page: place.page });
  }
  /** Only a step that a link named: the viewer scrolls to those that they choose. */
  function reveal(row) {
    const { top, bottom } = row.getBoundingClientRect();
    if (asked.text && !clicked.current && (top < 0 || bottom > innerHeight))
      row.scrollIntoView({ block: narrow ? "start" : "center" });
    clicked.current = false;
  }
  const chosen = below ? asked : { run: run.id, number: own?.number };
  return html`
    <div class=${detail && !narrow ? "split timeline" : "timeline"}>
      <${Card} flush>
        <${Scale} scale=${scale} start=${start} />
        <${Waterfall} run=${run} rows=${rows} view=${{ scale, now, chosen, choose, reveal, inlineDetail: narrow && detail }} />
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
      ${pages > 1 && html`<${Select} label="Page of steps" value=${page} options=${options} onChange=${(to) => amend({ page: to, of: null, step: null })} />`}
    </footer>
  `;
}

export function TimelineTab({ run, params }) {
  const read = useMemo(() => stepReader(run.id), [run.id]);
  const follows = useMemo(() => isActive(run), [run.id]); // a run that was alive when opened shows its newest steps
  const asked = { run: params.get("of") ?? run.id, text: params.get("step"), number: Number(params.get("step")) };
  const exists = Number.isInteger(asked.number) && asked.number > 0 && asked.number <= run.step_count;
  const absent = asked.text && asked.run === run.id && !exists;
  const pages = Math.max(1, Math.ceil(run.step_count / PAGE_STEPS));
  const wanted = Math.ceil(
    Number(params.get("page")) || (asked.run === run.id ? asked.number / PAGE_STEPS : 0),
  );
  const page = Math.min(pages, wanted > 0 ? wanted : follows ? pages : 1);
  const query = useQuery((api) => read(api, page), [run.id, page], { on: changesOfRun(run) });
  const { spawned, more } = useSpawned(run, { closely: true });
  const draw = ({ steps, following }) => html`
    <${Timeline}
      run=${run}
      steps=${steps}
      spawned=${spawned}
      place=${{ page: pages > 1 ? page : null, isFirst: page === 1, isLast: page === pages, following }}
      asked=${asked}
      pager=${html`<${Pager} page=${page} pages=${pages} total=${run.step_count} unlisted=${more} />`}
    />
  `;
  return html`
    ${absent && html`<${Callout} tone="short" role="status">This run has no step <bdi>${asked.text}</bdi>. It has ${plural(run.step_count, "step")}.<//>`}
    <${Loaded} query=${query}>${draw}<//>
  `;
}
