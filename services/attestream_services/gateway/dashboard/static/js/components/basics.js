// The small pieces that every page is made of.

import { NOTHING, ago, count, dateTime, instant, shortId } from "../format.js";
import { useNow, useTitle } from "../hooks.js";
import { href } from "../router.js";
import { html } from "../ui.js";
import { Icon } from "./icon.js";

export function Heading({ title, children }) {
  useTitle(title);
  return html`<header class="heading"><h1>${title}</h1><div class="cluster">${children}</div></header>`;
}

export function Card({ title, aside, flush, children }) {
  return html`
    <section class="card" aria-label=${title}>
      ${title && html`<header><h2>${title}</h2>${aside}</header>`}
      ${flush ? children : html`<div class="card-body stack">${children}</div>`}
    </section>
  `;
}

export function Empty({ title, children }) {
  return html`<div class="empty"><strong>${title}</strong>${children && html`<p>${children}</p>`}</div>`;
}

export function Callout({ tone, icon = "warning", role, children }) {
  return html`<div class="callout tone-${tone}" role=${role}><${Icon} name=${icon} /><div>${children}</div></div>`;
}

/** The ledger's messages put commands between backticks. */
export const withCommands = (message) =>
  message.split(/`([^`]+)`/).map((part, at) => (at % 2 ? html`<code>${part}</code>` : part));

export function Problem({ error }) {
  return (
    error &&
    html`<${Callout} tone="bad" role="alert"><p class="sentence">${withCommands(error.message)}</p><//>`
  );
}

/** Draws a query's data with the function that is its child. Data that could not be refreshed says so. */
export function Loaded({ query: { data, error }, children: draw }) {
  if (data === undefined) {
    return error ? html`<${Problem} error=${error} />` : html`<div class="empty loading">Loading…</div>`;
  }
  return html`
    ${error && html`<p class="stale" role="status">This may be out of date: ${error.message}</p>`}
    ${draw(data)}
  `;
}

/** Pairs of a name and a value. A pair without a value is left out. */
export function Facts({ facts, inline }) {
  const known = facts.filter(([, value]) => value || value === 0);
  return html`
    <dl class=${inline ? "facts-inline" : "facts"}>
      ${known.map(([name, value]) => html`<div key=${name}><dt>${name}</dt><dd>${value}</dd></div>`)}
    </dl>
  `;
}

/** Links of which one is current. `look` is "tabs", "segments" or "menu". */
export function Choices({ label, look, choices }) {
  const choice = ({ name, link, current, total }) => html`
    <a key=${link} href=${link} aria-current=${current ? "page" : undefined}>
      <bdi>${name}</bdi>${total !== undefined && html`<span class="total">${count(total)}</span>`}
    </a>
  `;
  return html`<nav class=${look} aria-label=${label}>${choices.map(choice)}</nav>`;
}

export function Select({ label, value, options, onChange }) {
  return html`
    <select aria-label=${label} value=${value} onChange=${(event) => onChange(event.target.value)}>
      ${options.map(([key, name]) => html`<option key=${key} value=${key}>${name}</option>`)}
    </select>
  `;
}

export function Time({ value, relative }) {
  const now = useNow(Boolean(relative));
  const ms = instant(value);
  if (Number.isNaN(ms)) return value;
  return html`<time datetime=${value} title=${value}>${relative ? ago(ms, now) : dateTime(ms)}</time>`;
}

export const RunLink = ({ id }) =>
  html`<a class="mono whole" href=${href(["runs", id])} title=${id}>${shortId(id)}</a>`;

export const orNothing = (value) => value || html`<span class="faint">${NOTHING}</span>`;
