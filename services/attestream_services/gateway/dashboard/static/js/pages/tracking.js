// Items that were asked for, and the message that shows each to be done.

import { Card, Choices, Loaded, Time } from "../components/basics.js";
import { ChainPage, Rows } from "../components/chain-page.js";
import { Badge, Flags } from "../components/outcome.js";
import { Content, Erased } from "../components/value.js";
import { changesOf, orErasures } from "../live.js";
import { useQuery } from "../query.js";
import { hrefWith } from "../router.js";
import { html } from "../ui.js";

const LATEST_MESSAGES = 500;
const OLDER_REST_MS = 5000;
const STATES = {
  open: { label: "Open", tone: "active", icon: "open" },
  resolved: { label: "Resolved", tone: "good", icon: "check" },
  unchecked: { label: "Resolved · unchecked", tone: "short", icon: "warning" },
};
const LINKS = { about: "names this item", reply_to: "answers the request" };

function Text({ of: { text, attachments, erased } }) {
  if (erased) return html`<${Erased} erased=${erased} />`;
  return text === null
    ? attachments.text && html`<${Content} attachment=${attachments.text} />`
    : html`<p class="prose">${text}</p>`;
}

function Byline({ id, sender, time, note }) {
  return html`
    <p class="muted small">
      Message <code>${id}</code>${sender && html` from <bdi>${sender}</bdi>`}${time && html`, <${Time} value=${time} />`}
      ${note && html` · <bdi>${note}</bdi>`}
    </p>
  `;
}

/** A message that is older than the latest. */
function Older({ chain, seq }) {
  const read = (api) => api.get(["tracking", chain, "observations"], { seq });
  const query = useQuery(read, [chain, seq], { on: orErasures(changesOf("tracking", `tracking/${chain}`)), restMs: OLDER_REST_MS });
  return html`<${Loaded} query=${query}>${({ observations }) => observations.map((message) => html`<${Text} of=${message} />`)}<//>`;
}

function Item({ chain, item, messages }) {
  const { evidence, history } = item;
  const message = evidence?.seq && messages.find(({ seq }) => seq === evidence.seq);
  const change = ({ action, time, reason, evidence: proof }) => html`
    <li class="small">
      <span class="muted"><${Time} value=${time} /></span> ${action}
      ${proof && html` by message <code>${proof.obs_id}</code>`}${reason && html`: <bdi>${reason}</bdi>`}
    </li>
  `;
  return html`
    <li>
      <div class="heading titled">
        <div class="item-text"><${Text} of=${item} /><code class="muted small">${item.id}</code></div>
        <${Badge} ...${STATES[evidence?.unchecked ? "unchecked" : item.state]} />
      </div>
      ${
        evidence &&
        html`
        <blockquote aria-label="Evidence">
          ${message ? html`<${Text} of=${message} />` : evidence.seq && html`<${Older} chain=${chain} seq=${evidence.seq} />`}
          <${Byline} id=${evidence.obs_id} sender=${evidence.sender} time=${evidence.time} note=${LINKS[evidence.via]} />
        </blockquote>
      `
      }
      <${Flags} flags=${history.at(-1)?.flags} />
      <details><summary class="small muted" data-row>History</summary><ol class="nested">${history.map(change)}</ol></details>
    </li>
  `;
}

function Message({ message }) {
  const note = [
    message.about.length && `about ${message.about.join(", ")}`,
    message.reply_to && `in reply to ${message.reply_to}`,
  ];
  return html`<li><${Text} of=${message} /><${Byline} ...${message} note=${note.filter(Boolean).join(", ")} /></li>`;
}

function Chain({ id, only }) {
  const read = (api) =>
    Promise.all([
      api.all(["tracking", id], ["items"]),
      api.get(["tracking", id, "observations"], { limit: LATEST_MESSAGES }),
    ]);
  const query = useQuery(read, [id], { on: orErasures(changesOf("tracking", `tracking/${id}`)) });
  function draw([{ items }, { observations }]) {
    const inState = (state) => items.filter((item) => item.state === state).reverse();
    const [open, resolved] = [inState("open"), inState("resolved")];
    const views = [
      { name: "All", state: null, items: [...open, ...resolved] },
      { name: "Open", state: "open", items: open },
      { name: "Resolved", state: "resolved", items: resolved },
    ];
    const view = views.find(({ state }) => state === only) ?? views[0];
    const choices = views.map((each) => ({
      name: each.name,
      total: each.items.length,
      link: hrefWith({ state: each.state }),
      current: each === view,
    }));
    return html`
      <div class="split">
        <${Card} title="Items" aside=${html`<${Choices} label="State" look="segments" choices=${choices} />`} flush>
          <${Rows} items=${view.items} empty=${view.state ? `No item is ${view.state}` : "No item was opened"} row=${(item) => html`<${Item} key=${item.id} chain=${id} item=${item} messages=${observations} />`} />
        <//>
        <${Card} title="Latest messages" flush>
          <${Rows} items=${observations} empty="No message was observed" row=${(message) => html`<${Message} key=${message.id} message=${message} />`} />
        <//>
      </div>
    `;
  }
  return html`<${Loaded} query=${query}>${draw}<//>`;
}

export function TrackingPage({ id, params }) {
  const hint = html`An item is resolved only by a message that is about it. See <code>attestream tracking --help</code>.`;
  return html`
    <${ChainPage} title="Tracking" section="tracking" route="tracking" list="chains" noun="tracking chain" id=${id} params=${params} hint=${hint}>
      ${(chain) => html`<${Chain} key=${chain} id=${chain} only=${params.get("state")} />`}
    <//>
  `;
}
