// The calls of a run that need a person: their exact arguments, and the decision.

import { Card, Problem, Time } from "../../components/basics.js";
import { EventDialog, Named, ReasonAndName } from "../../components/dialog.js";
import { Content, Erased } from "../../components/value.js";
import { titleOf } from "../../format.js";
import { asText } from "../../json.js";
import { changesOfRun } from "../../live.js";
import { useQuery } from "../../query.js";
import { useMayAct } from "../../session.js";
import { html, useState } from "../../ui.js";

const UNSEEN = /[^\P{C}\n]|[^\P{Z} ]/gu;
const escapeUnit = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** Whole, and with an escape for each character that is unseen or reorders the text. */
export function Arguments({ approval: { input, attachments, erased } }) {
  if (erased) return html`<${Erased} what="Its arguments were erased" erased=${erased} />`;
  if (input === null && attachments.input) return html`<${Content} attachment=${attachments.input} />`;
  const json = typeof input === "string" ? JSON.stringify(input) : asText(input, 2);
  const text = json.replace(UNSEEN, (char) => char.split("").map(escapeUnit).join(""));
  return html`<div class="value"><pre class="mono">${text}</pre></div>`;
}

function useApprovals(run) {
  const read = (api) => api.all(["approvals"], ["approvals"], { run: run.id, decided: true });
  return useQuery(read, [run.id], { on: changesOfRun(run) });
}

export function DecideDialog({ run, approval, decision, onClose }) {
  const now = useApprovals(run).data?.approvals.find((each) => each.approval_id === approval.approval_id) ?? approval;
  const moot = now.state !== "pending" && `This call waits no longer. It is already recorded as ${now.state}.`;
  const about = html`<${Named} title=${titleOf(run)} id=${run.id} />`;
  const verb = decision === "approve" ? "Approve" : "Reject";
  const eventFrom = (fields) => ({
    type: "run.approval_decided",
    subject: run.chain,
    data: { ...fields, approval_id: approval.approval_id, decision },
  });
  return html`
    <${EventDialog} title="${verb} this call?" about=${about} moot=${moot} verb="${verb} the call" danger=${decision === "reject"} eventFrom=${eventFrom} onClose=${onClose}>
      <p><code>${approval.tool}</code></p>
      <${Arguments} approval=${now} />
      <${ReasonAndName} />
    <//>
  `;
}

export function Decisions({ approval, onDecide }) {
  if (!useMayAct() || approval.state !== "pending") return null;
  return html`
    <div class="cluster">
      ${!approval.erased && html`<button class="primary" onClick=${() => onDecide("approve")}>Approve</button>`}
      <button onClick=${() => onDecide("reject")}>Reject</button>
    </div>
  `;
}

function Fate({ approval: { state, decision, expires_at, step } }) {
  if (!decision) return html`<p class="muted">Pending until <${Time} value=${expires_at} /></p>`;
  const who = html`by ${decision.by && html`<bdi>${decision.by}</bdi>, `}authid <code>${decision.authid}</code>`;
  return html`
    <p>
      <strong>${decision.expired ? "expired" : state}</strong> ${!decision.expired && who}${" on "}
      <${Time} value=${decision.at} />${decision.reason ? html`: <q>${decision.reason}</q>` : "."}
      ${step && ` Step ${step} ran on it.`}
    </p>
  `;
}

export function Approvals({ run }) {
  const { data, error, loading } = useApprovals(run);
  const [deciding, setDeciding] = useState(null);
  if (loading || !data?.approvals.length) return run.state === "waiting" && html`<${Problem} error=${error} />`;
  const row = (approval) => html`
    <li key=${approval.approval_id} class="stack">
      <p><code>${approval.tool}</code></p>
      <${Arguments} approval=${approval} />
      <${Fate} approval=${approval} />
      <${Decisions} approval=${approval} onDecide=${(decision) => setDeciding({ run, approval, decision })} />
    </li>
  `;
  const pendingFirst = data.approvals.toSorted((a, b) => (b.state === "pending") - (a.state === "pending"));
  return html`
    <${Card} title="Approvals" flush><ol class="rows">${pendingFirst.map(row)}</ol><//>
    ${deciding && html`<${DecideDialog} ...${deciding} onClose=${() => setDeciding(null)} />`}
  `;
}
