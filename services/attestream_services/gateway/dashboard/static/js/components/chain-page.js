// A page about one chain of a kind: a profile, a tracking chain or a knowledge chain.

import { changesOf } from "../live.js";
import { useQuery } from "../query.js";
import { go, href, paramsOf, redirect } from "../router.js";
import { html, useLayoutEffect, useState } from "../ui.js";
import { count } from "../format.js";
import { Card, Empty, Heading, Loaded, Select } from "./basics.js";

const LISTED_AT_ONCE = 50;

/** Puts what a page chose by itself into the address, so that it stays when another comes to sort first. */
export function useChosen(link) {
  useLayoutEffect(() => void (link && redirect(link)), [link]);
}

/**
 * Lists the chains at `route`, and draws the one with `id`, or else the first, with the function that is its child.
 * The `section` of the dashboard has the name of the projection that feeds it.
 */
export function ChainPage({ title, section, route, list, noun, id, params, hint, children: draw }) {
  const query = useQuery((api) => api.all([route], [list]), [], { on: changesOf(section) });
  const ids = query.data?.[list].map((chain) => chain.id) ?? [];
  const chosen = id ?? ids[0];
  useChosen(id === undefined && ids.length > 0 && href([section, chosen], paramsOf(params)));
  const options = [...new Set([...ids, chosen])].map((each) => [each, each]);
  const nothing = id === undefined ? `No ${noun} has history yet` : `There is no ${noun} “${id}”`;
  return html`
    <${Heading} title=${title}>
      ${
        ids.length > 0 &&
        html`<span class="muted sentence">${noun}</span><${Select} label=${noun} value=${chosen} options=${options} onChange=${(to) => go(href([section, to]))} />`
      }
    <//>
    <${Loaded} query=${query}>
      ${() => (ids.includes(chosen) ? id !== undefined && draw(id) : html`<${Card} flush><${Empty} title=${nothing}>${hint}<//><//>`)}
    <//>
  `;
}

/** Rows, of which only the first are drawn until more are asked for. */
export function Rows({ items, row, empty }) {
  const [shown, setShown] = useState(LISTED_AT_ONCE);
  if (items.length === 0) return html`<${Empty} title=${empty} />`;
  return html`
    <ol class="rows">${items.slice(0, shown).map(row)}</ol>
    ${
      shown < items.length &&
      html`<footer><span class="muted">${count(shown)} of ${count(items.length)}</span><button onClick=${() => setShown(2 * shown)}>Show more</button></footer>`
    }
  `;
}
