// A producer's pointer to evidence. It is a link only if it is a web address, and then shows all of it.

import { html } from "../ui.js";

export function Reference({ to }) {
  if (!/^https?:\/\/[!-~]+$/i.test(to)) return html`<code>${to}</code>`;
  return html`<a class="mono" href=${to} target="_blank" rel="noreferrer noopener">${to}</a>`;
}
