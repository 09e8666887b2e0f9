// This run beside another: how their outcomes, contracts and steps differ.

import { Callout, Card, Empty, Loaded, RunLink, Time } from "../../components/basics.js";
import { Badge, Outcome } from "../../components/outcome.js";
import { NOTHING, costOf, count, dollars, duration, isActive, plural, titleOf, tokensOf } from "../../format.js";
import { changesOf, orErasures } from "../../live.js";
import { useQuery } from "../../query.js";
import { go, href, hrefWith } from "../../router.js";
import { html } from "../../ui.js";
import { STEP_STATUSES } from "../../words.js";

const PAGE_ROWS = 100;
const OFFERED_RUNS = 10;
const VERDICTS = {
  same: { tone: "neutral", icon: "check", words: "They did the same, and ended the same way." },
  different: { tone: "short", icon: "warning", words: "They differ." },
  unknown: { tone: "short", icon: "question", words: "No difference was found, but not all could be compared." },
};
const CHANGES = {
  changed: "Changed",
  removed: "Only in the first",
  added: "Only in the second",
  unknown: "Not compared",
};

function Picker({ run }) {
  const read = (api) => api.get(["runs"], { role: run.role, limit: OFFERED_RUNS + 1 });
  const query = useQuery(read, [run.id]);
  function submit(event) {
    event.preventDefault();
    go(hrefWith({ with: new FormData(event.target).get("with").trim() }));
  }
  const row = (other) => html`
    <li key=${other.id}>
      <div class="heading">
        <a class="clip" data-row href=${hrefWith({ with: other.id })}>${titleOf(other)}</a>
        <span class="cluster small muted"><${Outcome} run=${other} /><${Time} value=${other.started_at} relative /></span>
      </div>
    </li>
  `;
  const draw = ({ runs }) => {
    const others = runs.filter(({ id }) => id !== run.id).slice(0, OFFERED_RUNS);
    return others.length ? html`<ol class="rows">${others.map(row)}</ol>` : html`<${Empty} title="There is no other such run" />`;
  };
  const byId = html`
    <form class="line" onSubmit=${submit}>
      <input name="with" aria-label="Id of the other run" placeholder="or any run’s id" required autocomplete="off" /><button>Compare</button>
    </form>
  `;
  const title = `Compare with a recent run${run.role ? " of this role" : ""}`;
  return html`<${Card} title=${title} aside=${byId} flush><${Loaded} query=${query}>${draw}<//><//>`;
}

function Pair({ name, a, b, differs }) {
  const side = (value) => html`<div>${value ?? html`<span class="faint">${NOTHING}</span>`}</div>`;
  return html`<div class="pair ${differs ? "differs" : ""}"><div class="muted">${name}</div>${side(a)}${side(b)}</div>`;
}

function difference({ path, before, after }, prefix = "") {
  const text = (value) => (value === null ? null : html`<code>${value}</code>`);
  return html`<${Pair} differs name=${html`<bdi>${prefix}${path}</bdi>`} a=${text(before)} b=${text(after)} />`;
}

function Figures({ runs: [first, second], diff: { a, b, change, outcome, contract, axes } }) {
  function figure(name, textOf, growth, format) {
    const grown = Boolean(growth) && html` <span class="muted">(${growth > 0 ? "+" : "−"}${format(Math.abs(growth))})</span>`;
    return html`<${Pair} name=${name} a=${textOf(a)} b=${html`${textOf(b)}${grown}`} />`;
  }
  const tokens = (kind) => (side) => (tokensOf(side.usage) ? count(side.usage[kind]) : NOTHING);
  const counted = tokensOf(a.usage) > 0 && tokensOf(b.usage) > 0;
  const named = (run) => html`<p class="clip"><strong>${titleOf(run)}</strong></p><${RunLink} id=${run.id} />`;
  return html`
    <${Card} title="Side by side" aside=${html`<a href=${hrefWith({ with: null, cursor: null })}>Choose another run</a>`} flush>
      <div class="pairs">
        <${Pair} name="Run" a=${named(first)} b=${named(second)} />
        <${Pair} name="Outcome" a=${html`<${Outcome} run=${first} />`} b=${html`<${Outcome} run=${second} />`} />
        ${figure("Steps", (side) => count(side.step_count), b.step_count - a.step_count, count)}
        ${figure("Tokens in", tokens("input_tokens"), counted && change.input_tokens, count)}
        ${figure("Tokens out", tokens("output_tokens"), counted && change.output_tokens, count)}
        ${figure("Cost", (side) => costOf(side.usage) || NOTHING, change.cost_usd, dollars)}
        ${figure("Duration", (side) => duration(side.elapsed_ms ?? NaN), change.elapsed_ms, duration)}
        ${outcome.map((each) => difference(each))}
        ${contract.map((each) => difference(each, "contract: "))}
        ${axes.map((each) => difference(each, "axis: "))}
      </div>
    <//>
  `;
}

/** Number 0 stands for a spawned run itself. */
function stepName(step) {
  if (!step) return null;
  const link = step.number ? href(["runs", step.run, "timeline"], { step: step.number }) : href(["runs", step.run]);
  return html`
    <span class="cluster">
      <a href=${link}>${step.number || "Run"} · ${step.name}</a>
      ${step.status !== "completed" && html`<${Badge} ...${STEP_STATUSES[step.status] ?? { label: step.status, tone: "neutral" }} />`}
    </span>
  `;
}

function Steps({ diff: { rows, counts, total, next }, params }) {
  const row = ({ change, a, b, differences, more }) => html`
    <li class="pairs">
      <${Pair} name=${CHANGES[change] ? html`<strong>${CHANGES[change]}</strong>` : "Same"} a=${stepName(a)} b=${stepName(b)} differs=${!(a && b)} />
      ${differences.map((each) => difference(each))}
      ${more && html`<${Pair} name="and more" a="" b="" />`}
    </li>
  `;
  const tally = Object.entries({ same: "same", ...CHANGES })
    .filter(([change]) => counts[change])
    .map(([change, words]) => `${count(counts[change])} ${words.toLowerCase()}`);
  const only = params.has("changes_only");
  return html`
    <${Card} title="Steps" aside=${html`<span class="muted">${tally.join(", ")}</span>`} flush>
      ${rows.length ? html`<ol class="aligned">${rows.map(row)}</ol>` : html`<${Empty} title=${only ? "No step differs" : "No steps"} />`}
      <footer>
        <span class="muted">${count(rows.length)} of ${plural(total, "row")}</span>
        <span class="cluster">
          <a class="button" href=${hrefWith({ changes_only: only ? null : true, cursor: null })}>${only ? "All steps" : "Only changes"}</a>
          ${params.has("cursor") && html`<a class="button" href=${hrefWith({ cursor: null })}>First</a>`}
          ${next && html`<a class="button" href=${hrefWith({ cursor: next })}>Next</a>`}
        </span>
      </footer>
    <//>
  `;
}

function Comparison({ run, other, params }) {
  const page = { cursor: params.get("cursor"), changes_only: params.has("changes_only"), limit: PAGE_ROWS };
  const read = (api) => Promise.all([api.get(["runs", other]), api.get(["runs", run.id, "diff", other], page)]);
  const moving = (notice) => changesOf("lineage")(notice) && [run, query.data?.[0] ?? run].some(isActive);
  const ofEither = changesOf("lineage", run.chain, `run/${other}`);
  const on = orErasures((notice) => ofEither(notice) || moving(notice));
  const query = useQuery(read, [run.id, page], { on, restMs: 1000 });
  function draw([second, diff]) {
    const { words, ...look } = VERDICTS[diff.verdict];
    const parting = diff.first_divergence?.a ?? diff.first_divergence?.b;
    return html`
      <${Callout} ...${look} role="status">
        <div class="cluster"><strong>${words}</strong>${parting && html`<span>They first part at</span>${stepName(parting)}`}</div>
        ${diff.gaps.map((gap) => html`<p class="sentence">${gap}</p>`)}
      <//>
      <${Figures} runs=${[run, second]} diff=${diff} />
      <${Steps} diff=${diff} params=${params} />
    `;
  }
  return html`<${Loaded} query=${query}>${draw}<//>${query.error && !query.data && html`<${Picker} run=${run} />`}`;
}

export function CompareTab({ run, params }) {
  const other = params.get("with");
  return other ? html`<${Comparison} key=${other} run=${run} other=${other} params=${params} />` : html`<${Picker} run=${run} />`;
}
