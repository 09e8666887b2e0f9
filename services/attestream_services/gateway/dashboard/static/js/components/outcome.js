// How a run stands. A word, an icon and a kind of border each say it, so colour is never needed.

import { count } from "../format.js";
import { html } from "../ui.js";
import { flagMeaning, outcomeNamed, outcomeOf } from "../words.js";
import { Callout } from "./basics.js";
import { Icon } from "./icon.js";

export function Badge({ label, tone, icon, meaning }) {
  return html`<span class="badge tone-${tone}" title=${meaning}>${icon && html`<${Icon} name=${icon} />`}${label}</span>`;
}

export const Outcome = ({ run }) => html`<${Badge} ...${outcomeOf(run)} />`;

/** A badge for each of a tally's `standings`. */
export function OutcomeCounts({ standings }) {
  const badge = ([name, runs]) => {
    const outcome = outcomeNamed(name);
    return html`<${Badge} key=${name} ...${outcome} label="${count(runs)} ${outcome.label.toLowerCase()}" />`;
  };
  return Object.entries(standings)
    .sort(([, a], [, b]) => b - a)
    .map(badge);
}

export function FlagMark({ flags }) {
  if (!flags?.length) return null;
  const meaning = flags.map(flagMeaning).join("\n");
  return html`<span class="flag-mark" role="img" aria-label=${meaning} title=${meaning}><${Icon} name="flag" /></span>`;
}

export function Flags({ flags }) {
  if (!flags?.length) return null;
  const line = (flag) => html`<li key=${flag}>${flagMeaning(flag)} <code class="muted">${flag}</code></li>`;
  return html`<${Callout} tone="short" icon="flag"><ul aria-label="Flags">${flags.map(line)}</ul><//>`;
}
