// A proposal: its scores, what applying it would write, and the decision.

import { Callout, Loaded, RunLink, Time } from "../../components/basics.js";
import { EventDialog, Named, ReasonAndName } from "../../components/dialog.js";
import { Badge } from "../../components/outcome.js";
import { plural, shortId } from "../../format.js";
import { useQuery } from "../../query.js";
import { useMayAct } from "../../session.js";
import { html, useState } from "../../ui.js";
import { Finding } from "./finding.js";

const SCORES = {
  citation_density: "Citations",
  source_diversity: "Sources",
  recency_match: "Recency",
  gap_coverage: "Coverage",
};
const STANDINGS = {
  apply: { label: "Applied", tone: "good", icon: "check" },
  reject: { label: "Rejected", tone: "cancelled", icon: "stop" },
  pending: { label: "Awaits a decision", tone: "active", icon: "hourglass" },
  invalid: { label: "Invalid", tone: "bad", icon: "cross" },
};

/** Cut, not rounded: 0.999 is no full score. The nudge keeps 0.29 from reading as 0.28. */
const score = (value) => (Math.floor(value * 100 + 1e-9) / 100).toFixed(2);

function Score({ name, value }) {
  return html`
    <div>
      <dt>${name}</dt>
      <dd>${score(value)}<span class="track"><i class="fill tone-active" style=${{ width: `${100 * value}%` }} /></span></dd>
    </div>
  `;
}

function Writes({ chain, id }) {
  const query = useQuery((api) => api.get(["knowledge", chain, "proposals", id]), [chain, id]);
  const write = ({ kind, previousId, itemId, reason, item }) => html`
    <li class="stack tight">
      <p class="cluster"><span class="tag">${kind}</span>${(previousId ?? itemId) && html`<code>${previousId ?? itemId}</code>`}<bdi>${reason}</bdi></p>
      ${item && html`<${Finding} finding=${item} />`}
    </li>
  `;
  return html`<${Loaded} query=${query}>${({ writes }) => html`<ol class="nested">${writes.map(write)}</ol>`}<//>`;
}

function whyNot(decision, proposal) {
  if (proposal.decision)
    return `A decision is already recorded: ${STANDINGS[proposal.decision].label.toLowerCase()} by ${proposal.decided_by}.`;
  return decision === "apply" && proposal.conflict && `It can no longer be applied: ${proposal.conflict}.`;
}

const effectOf = ({ write_count }) =>
  write_count ? `It makes ${plural(write_count, "write")}: all of them, or none.` : "It has 0 writes, so no item changes.";

export function DecisionDialog({ chain, proposal, decision, onClose }) {
  const eventFrom = (fields) => ({
    type: "knowledge.decided",
    subject: `knowledge/${chain}`,
    data: { ...fields, proposal_id: proposal.id, decision },
  });
  const [applies, verb] = decision === "apply" ? [true, "Apply"] : [false, "Reject"];
  const about = html`<${Named} title=${proposal.question} id=${proposal.id} />`;
  return html`
    <${EventDialog} title="${verb} this proposal?" about=${about} moot=${whyNot(decision, proposal)} verb="${verb} the proposal" danger=${!applies} eventFrom=${eventFrom} onClose=${onClose}>
      <p class="muted">${applies ? effectOf(proposal) : "No item changes."} A decision is final.</p>
      <${ReasonAndName} />
      ${applies && proposal.write_count > 0 && html`<div class="bounded"><${Writes} chain=${chain} id=${proposal.id} /></div>`}
    <//>
  `;
}

export function Proposal({ chain, proposal, onDecide }) {
  const mayAct = useMayAct();
  const [open, setOpen] = useState(false);
  const { id, question, valid, scores, notes, decision, run, write_count, dropped, conflict } = proposal;
  const malformed = Object.entries(dropped)
    .map(([list, number]) => `${number} of ${list}`)
    .join(", ");
  return html`
    <li>
      <div class="heading titled">
        <strong class="prose">${question ?? id}</strong>
        <${Badge} ...${STANDINGS[decision ?? (valid ? "pending" : "invalid")]} />
      </div>
      <p class="muted small">
        ${question && html`<code title=${id}>${shortId(id)}</code>${" · "}`}<${Time} value=${proposal.proposed_at} />${run && html` · run <${RunLink} id=${run} />`}
      </p>
      <dl class="scores">
        <${Score} name="Score" value=${proposal.score} />
        ${Object.entries(SCORES).map(([key, name]) => html`<${Score} name=${name} value=${scores[key]} />`)}
      </dl>
      ${notes && html`<p class="trouble sentence">${notes}</p>`}
      ${malformed && html`<p class="muted small">Malformed, and not read: ${malformed}</p>`}
      ${conflict && html`<${Callout} tone="short">It can no longer be applied: ${conflict}.<//>`}
      ${valid && write_count === 0 && html`<p class="small">${effectOf(proposal)}</p>`}
      ${
        write_count > 0 &&
        html`
        <details onToggle=${(event) => setOpen(event.target.open)}>
          <summary class="small muted" data-row>${plural(write_count, "write")}</summary>
          ${open && html`<${Writes} chain=${chain} id=${id} />`}
        </details>
      `
      }
      ${
        decision
          ? html`<p class="muted small">Decided by <bdi>${proposal.decided_by}</bdi> on <${Time} value=${proposal.decided_at} />${proposal.reason && html`: <q>${proposal.reason}</q>`}</p>`
          : mayAct &&
            html`
            <div class="cluster">
              ${valid && !conflict && html`<button class=${write_count ? "primary" : undefined} onClick=${() => onDecide("apply")}>Apply</button>`}
              <button onClick=${() => onDecide("reject")}>Reject</button>
            </div>
          `
      }
    </li>
  `;
}
