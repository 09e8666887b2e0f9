// A claim with the evidence that was given for it.

import { Reference } from "../../components/reference.js";
import { percent } from "../../format.js";
import { html } from "../../ui.js";

function Sighting({ source, quote, url }) {
  return html`
    <blockquote>
      ${quote && html`<p class="prose">${quote}</p>`}
      <p class="muted small"><bdi>${source}</bdi>${url && html` · <${Reference} to=${url} />`}</p>
    </blockquote>
  `;
}

export function Finding({ finding: { id, claim, confidence, authoredBy, evidence } }) {
  return html`
    <p class="prose"><strong>${claim}</strong></p>
    <p class="muted small"><code>${id}</code> · by ${authoredBy.kind} <bdi>${authoredBy.id}</bdi> · ${percent(confidence)} confident</p>
    ${evidence.map(({ source, quote, url }) => html`<${Sighting} source=${source} quote=${quote} url=${url} />`)}
  `;
}
