// Stacked bars over time. Pointing at a bar, or moving to it with the arrow keys, puts its values in the legend.

import { html, useState } from "../ui.js";

const sum = (values) => values.reduce((total, value) => total + value, 0);

/** A round number, no less than `value`, whose half is whole. */
function ceiling(value) {
  const unit = 10 ** Math.max(0, Math.floor(Math.log10(value || 1)) - 1);
  return unit * [2, 4, 6, 10, 20, 30, 40, 60, 80, 100].find((step) => step * unit >= value);
}

export function Axis({ side, labels }) {
  return html`<div class="axis-${side}" aria-hidden="true">${labels.map((label) => html`<span>${label}</span>`)}</div>`;
}

/**
 * `series` is `[{key, name, tone}]`. Each of `bars` is `{label, values}`, with values by key; `whole` is the
 * same for all of them together.
 */
export function BarChart({ title, series, bars, whole, format }) {
  const [at, setAt] = useState(null);
  const heightOf = (bar) => sum(series.map(({ key }) => bar.values[key] ?? 0));
  const top = ceiling(Math.max(...bars.map(heightOf)));
  const read = bars[at] ?? whole;

  function step(event) {
    const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (by) setAt(Math.min(bars.length - 1, Math.max(0, (at ?? bars.length) + by)));
  }
  const part = (bar, { key, tone }) =>
    bar.values[key] > 0 &&
    html`<i class="fill tone-${tone}" style=${{ height: `${(100 * bar.values[key]) / top}%` }} />`;
  const column = (bar, index) => html`
    <div class="bar ${index === at ? "pointed" : ""}" onPointerEnter=${() => setAt(index)}>
      ${series.map((each) => part(bar, each))}
    </div>
  `;
  const entry = ({ key, name, tone }) => html`
    <li key=${key}><i class="fill tone-${tone}" />${name} <b>${format(read.values[key] ?? 0)}</b></li>
  `;
  const leave = () => setAt(null);

  return html`
    <figure class="chart">
      <${Axis} side="y" labels=${[top, top / 2].map((value) => format(value)).concat("0")} />
      <div class="plot bars" tabindex="0" role="img" aria-label=${title} onKeyDown=${step} onPointerLeave=${leave} onBlur=${leave}>
        ${bars.map(column)}
      </div>
      <${Axis} side="x" labels=${[bars[0], bars[bars.length >> 1], bars.at(-1)].map((bar) => bar.label)} />
      <figcaption aria-live=${at === null ? "off" : "polite"}>
        <ul class="legend"><li class="period">${read.label}</li>${series.map(entry)}</ul>
      </figcaption>
    </figure>
  `;
}
