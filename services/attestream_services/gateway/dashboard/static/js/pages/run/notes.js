// What people and evaluators have said of a run. It changes no outcome.

import { Card, Loaded, Time } from "../../components/basics.js";
import { Rows } from "../../components/chain-page.js";
import { EventDialog, Named, YourName } from "../../components/dialog.js";
import { Erased } from "../../components/value.js";
import { titleOf } from "../../format.js";
import { changesOfRun } from "../../live.js";
import { useQuery } from "../../query.js";
import { href } from "../../router.js";
import { useMayAct } from "../../session.js";
import { html, useState } from "../../ui.js";

function NoteDialog({ run, onClose }) {
  function eventFrom({ score, label, ...fields }) {
    if (!(score || label || fields.note)) throw new Error("give a note, a score or a label");
    const [key, ...value] = label?.split("=") ?? [];
    const data = { ...fields, score: score && Number(score), labels: label && { [key]: value.join("=") } };
    return { type: "run.annotated", subject: `run/${run.id}`, data };
  }
  return html`
    <${EventDialog} title="Add a note or a score" about=${html`<${Named} title=${titleOf(run)} id=${run.id} />`} verb="Add it" eventFrom=${eventFrom} onClose=${onClose}>
      <label>Note<textarea name="note" rows="3" /></label>
      <div class="side-by-side">
        <label>Score<input name="score" type="number" step="any" /></label>
        <label>What it rates<input name="name" placeholder="accuracy" autocomplete="off" /></label>
      </div>
      <label>Label to find it by<input name="label" placeholder="key=value" pattern="[^=]+=.+" autocomplete="off" /></label>
      <${YourName} />
    <//>
  `;
}

function Note({ time, authid, by, note, name, score, labels, erased }) {
  const label = (pair) => html`<a class="tag clip" href=${href(["runs"], { label: pair.join("=") })}>${pair.join("=")}</a>`;
  const marks = [
    name && html`<bdi>${name}</bdi>`,
    score !== null && html`<strong class="score">${JSON.stringify(score)}</strong>`,
    ...Object.entries(labels).map(label),
  ];
  return html`
    <li>
      ${marks.some(Boolean) && html`<p class="cluster">${marks}</p>`}
      ${note && html`<p class="prose" dir="auto">${note}</p>`}
      ${erased && html`<${Erased} erased=${erased} />`}
      <p class="small muted">${by && html`<bdi>${by}</bdi>, `}authid <code>${authid}</code>, <${Time} value=${time} relative /></p>
    </li>
  `;
}

export function Notes({ run }) {
  const read = (api) => api.all(["runs", run.id, "annotations"], ["annotations"]);
  const query = useQuery(read, [run.id], { on: changesOfRun(run) });
  const [adding, setAdding] = useState(false);
  const mayAct = useMayAct();
  if (!mayAct && query.data?.annotations.length === 0) return null;
  const row = (annotation) => html`<${Note} key=${annotation.seq} ...${annotation} />`;
  const draw = ({ annotations }) => annotations.length > 0 && html`<${Rows} items=${annotations.toReversed()} row=${row} />`;
  return html`
    <${Card} title="Notes and scores" aside=${mayAct && html`<button onClick=${() => setAdding(true)}>Add</button>`} flush>
      <${Loaded} query=${query}>${draw}<//>
    <//>
    ${adding && html`<${NoteDialog} run=${run} onClose=${() => setAdding(false)} />`}
  `;
}
