// A run as it is kept: its trace file, and the entries of its chain.

import { chainPath } from "../../api.js";
import { Card, Loaded, Time } from "../../components/basics.js";
import { FlagMark } from "../../components/outcome.js";
import { Download, Value, fileName } from "../../components/value.js";
import { brief, count } from "../../format.js";
import { parseJson } from "../../json.js";
import { changesOfRun } from "../../live.js";
import { useQuery } from "../../query.js";
import { html, useState } from "../../ui.js";

const LAST_ENTRIES = 200;

export function TraceTab({ run }) {
  const path = ["runs", run.id, "trace"];
  const query = useQuery((api) => api.text(path, { after: "latest" }), [run.id], { on: changesOfRun(run) });
  const download = html`<${Download} path=${path} name=${fileName(run.label ?? run.id, ".trace.md")}>Download<//>`;
  return html`
    <${Card} title="Trace file" aside=${download}>
      <p class="muted">${run.trace_file ? html`Kept under the home at <code>${run.trace_file}</code>` : "The run is not exported, so this is on no disk."}</p>
      <${Loaded} query=${query}>${(text) => html`<div class="tall"><${Value} code value=${text} /></div>`}<//>
    <//>
  `;
}

/** A stored line may be damaged, and then it matters all the more that it is shown. */
function readEntry(line) {
  try {
    const entry = parseJson(line);
    return [entry.type, entry.recordedtime].every((text) => typeof text === "string") && entry.data
      ? entry
      : null;
  } catch {
    return null;
  }
}

function Entry({ line }) {
  const [open, setOpen] = useState(false);
  const entry = readEntry(line);
  if (!entry)
    return html`<li class="card-body"><p class="trouble">This line is not an entry.</p><${Value} code value=${line} /></li>`;
  const { $ledger: notes, name, status, reason, input } = entry.data;
  const gist = [name ?? reason ?? input, name && status]
    .filter(Boolean)
    .map((part) => brief(part, 100))
    .join(" · ");
  return html`
    <li>
      <details onToggle=${(event) => setOpen(event.target.open)}>
        <summary data-row>
          <span class="number muted">${count(entry.seq)}</span>
          <code class="clip">${entry.type}</code>
          <span class="line"><span class="clip">${gist}</span><${FlagMark} flags=${notes?.flags} /></span>
          <span class="muted clip wide-only" title="Source, and who was authenticated">${brief(entry.source)} · ${brief(entry.authid)}</span>
          <span class="muted number wide-only"><${Time} value=${entry.recordedtime} /></span>
        </summary>
        ${open && html`<div class="card-body tall"><${Value} value=${entry} /></div>`}
      </details>
    </li>
  `;
}

export function EntriesTab({ run }) {
  const [last, setLast] = useState(LAST_ENTRIES);
  const path = chainPath(run.chain);
  const read = async (api) => (await api.text(path, { last })).split("\n").filter(Boolean);
  const query = useQuery(read, [run.id, last], { on: changesOfRun(run) });
  const download = html`<${Download} path=${path} name=${fileName(run.id, ".jsonl")}>Download all<//>`;
  const more =
    last === LAST_ENTRIES &&
    html`<button onClick=${() => setLast(10 * LAST_ENTRIES)}>Show earlier ones</button>`;
  const draw = (lines) => html`
    <ol class="entries">${lines.map((line) => html`<${Entry} key=${line} line=${line} />`)}</ol>
    ${lines.length === last && html`<footer><span class="muted">These are the last ${count(last)}.</span>${more}</footer>`}
  `;
  return html`<${Card} title="Entries" aside=${download} flush><${Loaded} query=${query}>${draw}<//><//>`;
}
