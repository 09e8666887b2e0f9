// Whatever a producer sent, shown as text.

import { bytes, count } from "../format.js";
import { useAction } from "../hooks.js";
import { escapeId } from "../ids.js";
import { asText } from "../json.js";
import { useApi } from "../query.js";
import { html, useState } from "../ui.js";
import { Problem, Time } from "./basics.js";
import { Icon } from "./icon.js";

const SHOWN_CHARS = 10_000;
const COPIED_MS = 1500;
const KEEP_DOWNLOAD_MS = 60_000;
const JSON_TOKEN = /("(?:[^"\\]|\\.)*":?|-?\d[\d.eE+-]*|true|false|null)/;

function highlight(json) {
  const kind = (token) => (token.endsWith(":") ? "key" : token.startsWith('"') ? "string" : "literal");
  return json
    .split(JSON_TOKEN)
    .map((part, at) => (at % 2 ? html`<span class="json-${kind(part)}">${part}</span>` : part));
}

export function Copy({ text, label = "Copy" }) {
  const [copied, setCopied] = useState(false);
  async function copy() {
    await navigator.clipboard.writeText(text);
    setCopied(true);
    setTimeout(() => setCopied(false), COPIED_MS);
  }
  if (!navigator.clipboard) return null;
  return html`
    <button type="button" class="quiet copy" aria-label=${label} title=${label} onClick=${copy}>
      <${Icon} name=${copied ? "check" : "copy"} />
    </button>
  `;
}

/** Text as prose, or with `code` as it would be in a file. Any other value as JSON. */
export function Value({ value, code }) {
  const [whole, setWhole] = useState(false);
  const text = asText(value, 2);
  const shown = whole ? text : text.slice(0, SHOWN_CHARS);
  const isText = typeof value === "string";
  return html`
    <div class="value">
      <pre class=${isText && !code ? "prose" : "mono"}>${isText || whole ? shown : highlight(shown)}</pre>
      <${Copy} text=${text} />
      ${
        shown.length < text.length &&
        html`<button onClick=${() => setWhole(true)}>Show all ${count(text.length)} characters</button>`
      }
    </div>
  `;
}

function save(text, name) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), KEEP_DOWNLOAD_MS);
}

export const fileName = (id, suffix) => `${escapeId(id).slice(0, 100).replace(/^-/, "_")}${suffix}`;

/** Fetches first, so that a refusal is shown and never saved as the file. */
export function Download({ path, name, children }) {
  const api = useApi();
  const { start, busy, error } = useAction(async () => save(await api.text(path), name));
  return html`
    <button disabled=${busy} onClick=${start}><${Icon} name="download" />${children}</button>
    <${Problem} error=${error} />
  `;
}

export function Erased({ erased: { at, by, reason }, what = "Erased" }) {
  return html`<p class="erased"><strong>${what}</strong> on <${Time} value=${at} />${by && html` by <bdi>${by}</bdi>`}: <bdi>${reason}</bdi></p>`;
}

function AttachedOnly({ attachment: { digest, size, erased } }) {
  if (erased) return html`<${Erased} erased=${erased} />`;
  return html`
    <div class="cluster">
      <span class="muted">Not shown here.</span>
      <${Download} path=${["attachments", digest]} name="${digest}.json">Download ${bytes(size)}<//>
    </div>
  `;
}

/** A field's content, or what became of it if it is an attachment that the view does not hold. */
export function Content({ value, attachment }) {
  if (attachment && (value ?? null) === null) return html`<${AttachedOnly} attachment=${attachment} />`;
  return html`<${Value} value=${value} />`;
}

/** Named fields, each with its content and its attachment: `[{name, value, attachment}]`. */
export function fieldsOf(values, attachments = {}) {
  const [held, attached] = [new Map(Object.entries(values)), new Map(Object.entries(attachments))];
  return [...new Set([...held.keys(), ...attached.keys()])]
    .map((name) => ({ name, value: held.get(name), attachment: attached.get(name) }))
    .filter(({ value, attachment }) => attachment || (value ?? null) !== null);
}

export function Field({ name, value, attachment }) {
  return html`
    <div class="field">
      <h3>
        <bdi>${name}</bdi>
        ${attachment && html`<span class="tag" title="Kept outside the entry, so that it can be erased"><${Icon} name="lock" />attachment</span>`}
      </h3>
      <${Content} value=${value} attachment=${attachment} />
    </div>
  `;
}
