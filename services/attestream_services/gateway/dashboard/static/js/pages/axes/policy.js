// A policy's changes, each as a diff.

import { Card, Loaded } from "../../components/basics.js";
import { Rows } from "../../components/chain-page.js";
import { plural } from "../../format.js";
import { changesOf } from "../../live.js";
import { useQuery } from "../../query.js";
import { html } from "../../ui.js";
import { Grounds, Recorded } from "./change.js";

const MARKS = { "+": "added", "-": "removed" };

const HUNK = /^@@ -(\d+)(?:,(\d+))? /;

/** The diff's lines, with a mark wherever it leaves lines out. Else a heading would seem to govern a distant line. */
function linesOf(diff) {
  let next = 1;
  return diff.split("\n").flatMap((text) => {
    const [isHunk, from, length = 1] = HUNK.exec(text) ?? [];
    if (!isHunk) return text ? [html`<span class=${MARKS[text[0]]}>${text}</span>`] : [];
    const leftOut = from - next;
    next = Number(from) + Number(length);
    return leftOut > 0 ? [html`<span class="gap">⋯ ${plural(leftOut, "unchanged line")} not shown</span>`] : [];
  });
}

function PolicyChange({ change }) {
  const lines = linesOf(change.diff);
  return html`
    <li>
      <div class="heading"><strong>${change.section}</strong><${Recorded} change=${change} /></div>
      <${Grounds} change=${change} />
      ${lines.length > 0 && html`<pre class="diff mono">${lines}</pre>`}
    </li>
  `;
}

export function Policy({ profile, name }) {
  const path = ["profiles", profile, "policies", name];
  const query = useQuery((api) => api.all(path, ["changes"]), path, {
    on: changesOf("axes", `profile/${profile}`),
  });
  const draw = ({ changes }) => html`
    <${Card} title=${name} aside=${html`<span class="muted">${plural(changes.length, "change")}</span>`} flush>
      <${Rows} items=${changes.toReversed()} empty="This policy has no history" row=${(change) => html`<${PolicyChange} key=${change.seq} change=${change} />`} />
    <//>
  `;
  return html`<div class="stack"><${Loaded} query=${query}>${draw}<//></div>`;
}
