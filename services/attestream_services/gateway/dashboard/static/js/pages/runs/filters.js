// The controls over the table of runs. They hold no state of their own but text that is still being typed.

import { Select } from "../../components/basics.js";
import { Icon } from "../../components/icon.js";
import { MINUTE, instant } from "../../format.js";
import { amend, href } from "../../router.js";
import { html, useEffect, useLayoutEffect, useRef, useState } from "../../ui.js";
import { CLAIMS, FLAGS, OUTCOMES, TRACE_STATUSES, outcomeNamed } from "../../words.js";

const TYPING_MS = 250;
const STATES = ["running", "waiting", "cancelling", "lost", "open"];
const MORE = "claim trace_status flag error tool failed_tool role model profile parent label since until".split(" ");

/** The parameters of an address that the list is filtered by. */
export const FILTERS = ["q", "state", "stop_reason", ...MORE];

const labelled = (names) => names.map((name) => [name, OUTCOMES[name].label]);
const STATE_OPTIONS = [["", "Any state"], ...labelled(STATES), ["stopped", "Stopped"]];
const REASON_OPTIONS = [
  ["", "Any stop reason"],
  ...labelled(Object.keys(OUTCOMES).filter((name) => !STATES.includes(name))),
  ["lost", outcomeNamed("closed").label],
];

const filter = (changes) => amend({ ...changes, cursor: null });

/** With `onLeave`, Enter and the down arrow settle the text at once, and then call it. */
function Typed({ value, onSettled, onLeave, ...attributes }) {
  const [input, timer, sent] = [useRef(), useRef(), useRef(null)];
  useLayoutEffect(() => {
    if (sent.current === null) input.current.value = value; // the URL changed, and not through this input
    sent.current = null;
  }, [value]);
  useEffect(() => () => clearTimeout(timer.current), []);
  function settle() {
    clearTimeout(timer.current);
    const [text, before] = [input.current.value.trim(), location.hash];
    if (text !== value) onSettled(text);
    if (location.hash !== before) sent.current = text;
  }
  function typed() {
    clearTimeout(timer.current);
    timer.current = setTimeout(settle, TYPING_MS);
  }
  function pressed(event) {
    if (!onLeave || event.isComposing || !["Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    settle();
    onLeave();
  }
  return html`<input ref=${input} autocomplete="off" onInput=${typed} onKeyDown=${pressed} ...${attributes} />`;
}

const LOCAL_TIME = /^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d))?$/;

/** A day, with or without a time, is the viewer's own. The ledger reads all else, such as `24h`, or says why not. */
function fromLocal(text) {
  const [, day, time = "00:00"] = LOCAL_TIME.exec(text) ?? [];
  const exists = day && new Date(day).toJSON()?.startsWith(day);
  return (exists && new Date(`${day}T${time}`).toJSON()) || text;
}

function toLocal(time) {
  const ms = time.endsWith(":00.000Z") ? instant(time) : NaN;
  if (Number.isNaN(ms)) return time;
  const local = new Date(ms - new Date(ms).getTimezoneOffset() * MINUTE).toISOString();
  return local.slice(0, 16).replace("T00:00", "").replace("T", " ");
}

function MoreFilters({ params }) {
  const text = (name, title) => html`
    <label>${title}<${Typed} value=${params.get(name) ?? ""} onSettled=${(value) => filter({ [name]: value })} /></label>
  `;
  const time = (name, title) => html`
    <label>
      ${title}
      <${Typed}
        placeholder="2026-05-22 14:00, or 24h"
        value=${toLocal(params.get(name) ?? "")}
        onSettled=${(value) => filter({ [name]: fromLocal(value) })}
      />
    </label>
  `;
  // A value of the address that is no option, such as a newer flag, must still show.
  const oneOf = (name, title, words) => {
    const value = params.get(name) ?? "";
    const options = [...new Set(["", ...Object.keys(words), value])].map((key) => [key, key || "Any"]);
    return html`
      <label>${title}<${Select} label=${title} value=${value} options=${options} onChange=${(to) => filter({ [name]: to })} /></label>
    `;
  };
  const timed = params.get("error") || params.get("failed_tool") ? "Failed" : "Started";
  const labels = params.getAll("label");
  const label = (value, at) => html`
    <label key=${at}>
      ${at ? "And label" : "Label"}
      <${Typed} placeholder="key=value" value=${value} onSettled=${(text) => filter({ label: labels.toSpliced(at, 1, text) })} />
    </label>
  `;
  return html`
    <div class="more-filters">
      ${oneOf("claim", "Claim", CLAIMS)}${oneOf("trace_status", "Record", TRACE_STATUSES)}${oneOf("flag", "Flag", FLAGS)}
      ${text("error", "Cause of failure")}${text("tool", "Tool")}${text("failed_tool", "Tool that failed")}
      ${text("role", "Role")}${text("model", "Model")}${text("profile", "Profile")}${text("parent", "Parent")}
      ${[...labels, ""].map(label)}${time("since", `${timed} from`)}${time("until", `${timed} before`)}
    </div>
  `;
}

export function Filters({ params, toResults }) {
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
          onLeave=${toResults}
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
