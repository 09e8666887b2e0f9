// All that is known of one step.

import { Card, Facts, RunLink, Time } from "../../components/basics.js";
import { Badge, Flags } from "../../components/outcome.js";
import { Erased, Field, fieldsOf } from "../../components/value.js";
import { count, dollars, duration, isActive, isOfSpans, tokensOf } from "../../format.js";
import { parsed } from "../../json.js";
import { html } from "../../ui.js";
import { STEP_STATUSES, isBreach } from "../../words.js";

const SHOWN_AS_FACTS = [
  ...["name", "number", "kind", "status", "time", "updated_at", "seq", "step_id", "elapsed_ms"],
  ...["model", "usage", "mutates", "flags", "attachments", "erased"],
];
const FIRST = ["error", "error_type", "input", "output"];
const NEVER_ENDED = { label: "Attempted, never ended", tone: "lost", icon: "lost" };
const REPLAYED = { label: "Replayed", tone: "neutral", icon: "rerun" };
const OUT_OF_BOUNDS = { label: "Broke the contract", tone: "short", icon: "warning" };

export function statusOf(step, run) {
  if (step.status === "completed" && step.flags?.some(isBreach)) return OUT_OF_BOUNDS;
  if (step.status === "completed" && run.rerun_of && step.replayed === true) return REPLAYED;
  return step.status === "attempted" && !isActive(run) ? NEVER_ENDED : STEP_STATUSES[step.status];
}

function tokens(usage) {
  const side = (total, name, part, partName) =>
    `${count(total ?? 0)} ${name}${part ? ` (${count(part)} ${partName})` : ""}`;
  return `${side(usage.input_tokens, "in", usage.cached_tokens, "cached")}, ${side(usage.output_tokens, "out", usage.reasoning_tokens, "reasoning")}`;
}

export function StepDetail({ step, run, below }) {
  const ofSpan = isOfSpans(run);
  const isFact = (name) => SHOWN_AS_FACTS.includes(name) || (ofSpan && name === "parent_span_id");
  const own = Object.entries(step)
    .filter(([name]) => !isFact(name))
    .map(([name, value]) => [name, ofSpan ? parsed(value) : value]);
  const rank = ({ name }) => (FIRST.includes(name) ? FIRST.indexOf(name) : FIRST.length);
  const fields = fieldsOf(Object.fromEntries(own), step.attachments).sort((a, b) => rank(a) - rank(b));
  const facts = [
    ["Step", `${step.number} · ${step.kind}${step.mutates ? " · changes something" : ""}`],
    ["Of run", below && html`<${RunLink} id=${run.id} />`],
    ["Recorded", html`<${Time} value=${step.time} />`],
    ["Duration", step.elapsed_ms !== undefined && duration(step.elapsed_ms)],
    ["Model", step.model],
    ["Tokens", tokensOf(step.usage) > 0 && tokens(step.usage)],
    ["Cost", step.usage?.cost_usd > 0 && dollars(step.usage.cost_usd)],
    ["Span", ofSpan && html`<code>${step.step_id}</code>`],
    ["Parent span", ofSpan && step.parent_span_id && html`<code>${step.parent_span_id}</code>`],
  ];
  return html`
    <div class="step-detail">
      <${Card} title=${step.name} aside=${html`<${Badge} ...${statusOf(step, run)} />`}>
        <${Facts} inline facts=${facts} />
        <${Flags} flags=${step.flags} />
        ${step.erased && html`<${Erased} erased=${step.erased} />`}
        ${fields.map((field) => html`<${Field} key=${field.name} ...${field} />`)}
        ${fields.length === 0 && !step.erased && html`<p class="muted">No input or output was recorded.</p>`}
      <//>
    </div>
  `;
}
