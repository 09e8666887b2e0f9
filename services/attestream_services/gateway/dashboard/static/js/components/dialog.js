// Modal dialogs, and the one kind of form: the kind that appends an event.

import { chainPath } from "../api.js";
import { useAction } from "../hooks.js";
import { randomId } from "../ids.js";
import { recallPersonal, rememberPersonal } from "../preferences.js";
import { useApi } from "../query.js";
import { html, useLayoutEffect, useMemo, useRef } from "../ui.js";
import { Callout, Problem } from "./basics.js";

/** Draw it outside any list. One that is moved with its row loses the focus, and is no longer modal. */
export function Dialog({ title, onClose, children }) {
  const dialog = useRef();
  useLayoutEffect(() => {
    const element = dialog.current;
    element.showModal();
    return () => element.close(); // which gives the focus back
  }, []);
  return html`<dialog ref=${dialog} aria-label=${title} onClose=${onClose}><h2>${title}</h2>${children}</dialog>`;
}

const ALREADY_RECORDED =
  "This is already recorded: your earlier try arrived, and only its answer was lost. What you changed since was not recorded.";

async function hasChain(api, subject) {
  try {
    return Boolean(await api.text(chainPath(subject), { last: 1 }));
  } catch (error) {
    if (error.code === "not_found") return false;
    throw error;
  }
}

/** Appends one event, however often it is tried and edited. Gives its receipt, or null if an earlier try is stored. */
function appendingOnce(api) {
  const id = randomId();
  let unanswered; // the subject of the last try that may have arrived
  return async (event) => {
    // An id is known only within its chain, so a try that starts another chain would be stored as well.
    if (unanswered && unanswered !== event.subject && (await hasChain(api, unanswered))) return null;
    try {
      return await api.append({ id, ...event });
    } catch (error) {
      if (error.code === "id_conflict") return null;
      if (error.retryable) unanswered = event.subject;
      throw error;
    }
  };
}

/**
 * `about` names what it acts on. `eventFrom` gets the form's fields, trimmed and without the empty ones.
 * `moot` says why it can no longer be done. `recheck(api)` asks the same of the ledger before anything is
 * sent, since the page may be behind.
 */
export function EventDialog({ title, about, verb, danger, moot, recheck, eventFrom, onStored, onClose, children }) {
  const api = useApi();
  const form = useRef();
  const append = useMemo(() => appendingOnce(api), []);
  const { start, busy, error, data: tooLate } = useAction(async () => {
    const given = [...new FormData(form.current)].map(([name, text]) => [name, text.trim()]);
    const fields = Object.fromEntries(given.filter(([, text]) => text));
    if (form.current.elements.by) rememberPersonal("name", fields.by);
    const why = await recheck?.(api);
    if (why) return why;
    const receipt = await append(eventFrom(fields));
    if (!receipt) return ALREADY_RECORDED;
    await onStored?.(receipt);
    onClose();
  });
  const over = !busy && (tooLate || moot); // while it is busy, it may be its own event that made it moot
  function submit(event) {
    event.preventDefault();
    if (!over && !busy) start();
  }
  return html`
    <${Dialog} title=${title} onClose=${onClose}>
      <form ref=${form} class="stack" onSubmit=${submit}>
        ${about && html`<div class="about">${about}</div>`}
        ${children}
        ${over ? html`<${Callout} tone="short" role="alert">${over}<//>` : html`<${Problem} error=${error} />`}
        <footer class="cluster">
          <button type="button" onClick=${onClose}>${over ? "Close" : "Back"}</button>
          <button class=${danger ? "danger" : "primary"} disabled=${busy || Boolean(over)}>${verb}</button>
        </footer>
      </form>
    <//>
  `;
}

/** For `about`. */
export function Named({ title, id }) {
  return html`${title && title !== id && html`<p><strong>${title}</strong></p>`}<code class="muted">${id}</code>`;
}

export function ReasonAndName({ required }) {
  return html`
    <label>
      <span>Reason ${!required && html`<span class="muted">(optional)</span>`}</span>
      <input name="reason" required=${required} pattern=".*\\S.*" autocomplete="off" />
    </label>
    <${YourName} />
  `;
}

export function YourName() {
  const name = useMemo(() => recallPersonal("name") ?? "", []);
  return html`
    <label>
      <span>Your name <span class="muted">(optional)</span></span>
      <input name="by" defaultValue=${name} autocomplete="off" />
    </label>
  `;
}
