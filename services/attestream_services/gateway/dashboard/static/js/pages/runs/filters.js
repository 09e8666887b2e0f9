// The controls over the table of runs. They hold no state of their own but text that is still being typed.

import { Select } from "../../components/basics.js";
import { Icon } from "../../components/icon.js";
import { MINUTE, instant } from "../../format.js";
import { amend, href } from "../../router.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "../../ui.js";
import { OUTCOMES } from "../../words.js";

const TYPING_MS = 250;
const STATES = ["running", "waiting", "cancelling", "lost", "open"];
const MORE = ["role", "model", "profile", "parent", "label", "since", "until"];

const labelled = (names) => names.map((name) => [name, OUTCOMES[name].label]);
const STATE_OPTIONS = [["", "Any state"], ...labelled(STATES), ["stopped", "Stopped"]];
const REASON_OPTIONS = [
  ["", "Any stop reason"],
  ...labelled([...Object.keys(OUTCOMES).filter((name) => !STATES.includes(name)), "lost"]),
];

const filter = (changes) => amend({ ...changes, cursor: null });

/** Out of the search box, where `j` is only a letter. */
function toResults(event) {
  if (event.isComposing || !["Enter", "ArrowDown"].includes(event.key)) return;
  event.preventDefault();
  document.querySelector("main [data-row]")?.focus();
}

function Typed({ value, onSettled, ...attributes }) {
  const [input, timer, sent] = [useRef(), useRef(), useRef(null)];
  useLayoutEffect(() => {
    if (value !== sent.current) input.current.value = value; // the URL changed, and not through this input
    sent.current = null;
  }, [value]);
  useEffect(() => () => clearTimeout(timer.current), []);
  function typed() {
    clearTimeout(timer.current);
    timer.current = setTimeout(() => onSettled((sent.current = input.current.value.trim())), TYPING_MS);
  }
  return html`<input ref=${input} autocomplete="off" onInput=${typed} ...${attributes} />`;
}

function localTime(time) {
  const ms = instant(time);
  if (Number.isNaN(ms)) return "";
  return new Date(ms - new Date(ms).getTimezoneOffset() * MINUTE).toISOString().slice(0, 16);
}

function MoreFilters({ params }) {
  const text = (name, title) => html`
    <label>${title}<${Typed} value=${params.get(name) ?? ""} onSettled=${(value) => filter({ [name]: value })} /></label>
  `;
  const time = (name, title) => html`
    <label>
      ${title}
      <${Typed}
        type="datetime-local"
        max="9999-12-31T00:00"
        value=${localTime(params.get(name) ?? "")}
        onSettled=${(value) => filter({ [name]: new Date(value).toJSON() })}
      />
    </label>
  `;
  const labels = params.getAll("label");
  const label = (value, at) => html`
    <label key=${at}>
      ${at ? "And label" : "Label"}
      <${Typed} placeholder="key=value" value=${value} onSettled=${(text) => filter({ label: labels.toSpliced(at, 1, text) })} />
    </label>
  `;
  return html`
    <div class="more-filters">
      ${text("role", "Role")}${text("model", "Model")}${text("profile", "Profile")}${text("parent", "Parent")}
      ${[...labels, ""].map(label)}${time("since", "Started from")}${time("until", "Started before")}
    </div>
  `;
}

export function Filters({ params }) {
  const inUse = MORE.filter((name) => params.has(name)).length;
  const [open, setOpen] = useState(inUse > 0);
  const select = (name, label, options) => html`
    <${Select} label=${label} value=${params.get(name) ?? ""} options=${options} onChange=${(value) => filter({ [name]: value })} />
  `;
  return html`
    <div class="filters" role="search">
      <div class="search">
        <${Icon} name="search" />
        <${Typed}
          type="search"
          onKeyDown=${toResults}
          aria-label="Search runs"
          placeholder="Search inputs, summaries, ids and labels"
          value=${params.get("q") ?? ""}
          onSettled=${(q) => filter({ q })}
        />
      </div>
      ${select("state", "State", STATE_OPTIONS)}${select("stop_reason", "Stop reason", REASON_OPTIONS)}
      <button aria-expanded=${open} onClick=${() => setOpen(!open)}>
        <${Icon} name="filter" />More filters${inUse > 0 && html`<span class="total">${inUse}</span>`}
      </button>
      ${params.size > 0 && html`<a class="button quiet" href=${href(["runs"])}>Clear</a>`}
      ${open && html`<${MoreFilters} params=${params} />`}
    </div>
  `;
}
