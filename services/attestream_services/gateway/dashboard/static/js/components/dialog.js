// Modal dialogs, and the one kind of form: the kind that appends an event.

import { useAction } from "../hooks.js";
import { randomId } from "../ids.js";
import { recall, remember } from "../preferences.js";
import { useApi } from "../query.js";
import { html, useLayoutEffect, useMemo, useRef } from "../ui.js";
import { Problem } from "./basics.js";

export function Dialog({ title, onClose, children }) {
  const dialog = useRef();
  useLayoutEffect(() => {
    const element = dialog.current;
    element.showModal();
    return () => element.close(); // which gives the focus back
  }, []);
  return html`<dialog ref=${dialog} aria-label=${title} onClose=${onClose}><h2>${title}</h2>${children}</dialog>`;
}

/** `eventFrom` gets the form's fields, trimmed and without the empty ones. */
export function EventDialog({ title, verb, danger, eventFrom, onStored, onClose, children }) {
  const api = useApi();
  const form = useRef();
  const id = useMemo(randomId, []); // the same on every try, so that a retry stores nothing twice
  const { start, busy, error } = useAction(async () => {
    const given = [...new FormData(form.current)].map(([name, text]) => [name, text.trim()]);
    const fields = Object.fromEntries(given.filter(([, text]) => text));
    if (fields.by) remember("name", fields.by);
    const receipt = await api.append({ id, ...eventFrom(fields) });
    await onStored?.(receipt);
    onClose();
  });
  function submit(event) {
    event.preventDefault();
    start();
  }
  return html`
    <${Dialog} title=${title} onClose=${onClose}>
      <form ref=${form} class="stack" onSubmit=${submit}>
        ${children}
        <${Problem} error=${error} />
        <footer class="cluster">
          <button type="button" onClick=${onClose}>Back</button>
          <button class=${danger ? "danger" : "primary"} disabled=${busy}>${verb}</button>
        </footer>
      </form>
    <//>
  `;
}

export function ReasonAndName({ required }) {
  return html`
    <label>
      <span>Reason ${!required && html`<span class="muted">(optional)</span>`}</span>
      <input name="reason" required=${required} pattern=".*\\S.*" autocomplete="off" />
    </label>
    <label>
      <span>Your name <span class="muted">(optional)</span></span>
      <input name="by" defaultValue=${recall("name") ?? ""} />
    </label>
  `;
}
