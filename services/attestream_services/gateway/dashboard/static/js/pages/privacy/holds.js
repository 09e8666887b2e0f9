// Holds: while one is in force, nothing of the runs that it covers can be erased.

import { Card, Empty, Loaded, RunLink, Time } from "../../components/basics.js";
import { Rows } from "../../components/chain-page.js";
import { EventDialog, Named, ReasonAndName } from "../../components/dialog.js";
import { Badge } from "../../components/outcome.js";
import { changesOf } from "../../live.js";
import { useQuery } from "../../query.js";
import { useMayAct } from "../../session.js";
import { html, useState } from "../../ui.js";

const STATES = {
  active: { label: "In force", tone: "active", icon: "lock" },
  released: { label: "Released", tone: "neutral", icon: "open" },
};

export const changesOfHolds = (notice) =>
  changesOf("lineage")(notice) && notice.subjects.some((subject) => subject.startsWith("hold/"));

function PlaceDialog({ params, onClose }) {
  const [kind, setKind] = useState(params.has("run") ? "run" : "label");
  const [covers, setCovers] = useState(params.get(kind) ?? "");
  const eventFrom = ({ id, reason, by }) => ({
    type: "hold.placed",
    subject: `hold/${id}`,
    data: { reason, by, ...(kind === "run" ? { run: covers.trim() } : { labels: [covers.trim()] }) },
  });
  /** The ledger takes a hold on a run that has not started, so a mistyped id would hold nothing. */
  async function requireRun(api) {
    if (kind === "run") await api.get(["runs", covers.trim()], { after: "latest" });
  }
  return html`
    <${EventDialog} title="Place a hold" verb="Place the hold" recheck=${requireRun} eventFrom=${eventFrom} onClose=${onClose}>
      <label>Name of the hold<input name="id" required pattern=".*\\S.*" placeholder="case-114" autocomplete="off" /></label>
      <label>
        Covers
        <select value=${kind} onChange=${(event) => setKind(event.target.value)}>
          <option value="label">Every run with a label</option><option value="run">A run and all below it</option>
        </select>
      </label>
      <label>
        ${kind === "run" ? "Id of the run" : "Label to hold"}
        <input required pattern=".*\\S.*" value=${covers} onInput=${(event) => setCovers(event.target.value)} autocomplete="off" />
      </label>
      <${ReasonAndName} required />
    <//>
  `;
}

function Covered({ hold: { run, labels } }) {
  if (run) return html`<p>Run <${RunLink} id=${run} /> and all below it</p>`;
  return html`<p>Every run with <code>${labels.join(" and ")}</code></p>`;
}

function ReleaseDialog({ hold, onClose }) {
  const eventFrom = (data) => ({ type: "hold.released", subject: `hold/${hold.id}`, data });
  const about = html`<${Named} id=${hold.id} /><${Covered} hold=${hold} />`;
  const moot = hold.state === "released" && "It has been released meanwhile.";
  return html`
    <${EventDialog} title="Release this hold?" about=${about} moot=${moot} verb="Release the hold" danger eventFrom=${eventFrom} onClose=${onClose}>
      <p class="muted">Its runs can then be erased. What is past the namespace’s age for erasure goes within minutes.</p>
      <${ReasonAndName} required />
    <//>
  `;
}

function Act({ verb, act: { at, by, reason } }) {
  return html`
    <p class="small muted">
      ${verb}${by && html` by <bdi>${by}</bdi>`} on <${Time} value=${at} />${reason && html`: <q>${reason}</q>`}
    </p>
  `;
}

export function Holds({ params }) {
  const query = useQuery((api) => api.all(["holds"], ["holds"], { released: true }), [], { on: changesOfHolds });
  const [placing, setPlacing] = useState(false);
  const [releasing, setReleasing] = useState(null);
  const mayAct = useMayAct();
  const row = (hold) => html`
    <li key=${hold.id}>
      <div class="heading">
        <span class="cluster"><strong>${hold.id}</strong><${Badge} ...${STATES[hold.state]} /></span>
        ${mayAct && !hold.released && html`<button onClick=${() => setReleasing(hold.id)}>Release</button>`}
      </div>
      <${Covered} hold=${hold} />
      <${Act} verb="Placed" act=${hold.placed} />
      ${hold.released && html`<${Act} verb="Released" act=${hold.released} />`}
    </li>
  `;
  const draw = ({ holds }) =>
    holds.length
      ? html`<${Rows} items=${holds.toSorted((a, b) => Boolean(a.released) - Boolean(b.released))} row=${row} />`
      : html`<${Empty} title="No holds">A hold keeps runs from being erased, by request or by age.<//>`;
  const released = query.data?.holds.find(({ id }) => id === releasing);
  return html`
    <${Card} title="Holds" aside=${mayAct && html`<button onClick=${() => setPlacing(true)}>Place a hold</button>`} flush>
      <${Loaded} query=${query}>${draw}<//>
    <//>
    ${placing && html`<${PlaceDialog} params=${params} onClose=${() => setPlacing(false)} />`}
    ${released && html`<${ReleaseDialog} hold=${released} onClose=${() => setReleasing(null)} />`}
  `;
}
