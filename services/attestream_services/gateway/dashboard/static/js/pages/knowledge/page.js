// What was proposed, and what decisions have let in.

import { Card, Choices, Loaded, RunLink, Time } from "../../components/basics.js";
import { ChainPage, Rows } from "../../components/chain-page.js";
import { count, shortId } from "../../format.js";
import { changesOf } from "../../live.js";
import { useQuery } from "../../query.js";
import { hrefWith } from "../../router.js";
import { html, useState } from "../../ui.js";
import { Finding } from "./finding.js";
import { DecisionDialog, Proposal } from "./proposal.js";

const isPending = (proposal) => proposal.valid && !proposal.decision;

function Item({ item }) {
  const { state, ended } = item;
  return html`
    <li>
      ${
        ended &&
        html`
        <p class="small">
          <span class="tag overridden">${state}</span> by <bdi>${ended.by}</bdi> on <${Time} value=${ended.time} />
          ${ended.successor && html`, in favour of <code>${ended.successor}</code>`}${ended.reason && html`: <q>${ended.reason}</q>`}
        </p>
      `
      }
      <${Finding} finding=${item} />
      <p class="muted small">
        Applied by <bdi>${item.applied_by}</bdi> on <${Time} value=${item.applied_at} />, from
        proposal <code title=${item.proposal}>${shortId(item.proposal)}</code>${item.run && html` of run <${RunLink} id=${item.run} />`}
      </p>
    </li>
  `;
}

function Chain({ id, history }) {
  const read = (api) => api.all(["knowledge", id], ["items", "proposals"], { history });
  const query = useQuery(read, [id, history], { on: changesOf("knowledge", `knowledge/${id}`) });
  const [deciding, setDeciding] = useState(null);
  const views = [
    { name: "Live", link: hrefWith({ history: null }), current: !history },
    { name: "With history", link: hrefWith({ history: true }), current: history },
  ];
  const draw = ({ items, proposals }) => html`
    <div class="split even">
      <${Card} title="Proposals" aside=${html`<span class="muted">${count(proposals.filter(isPending).length)} to decide</span>`} flush>
        <${Rows}
          items=${proposals.toReversed().sort((a, b) => isPending(b) - isPending(a))}
          empty="Nothing was proposed"
          row=${(proposal) => html`<${Proposal} key=${proposal.id} chain=${id} proposal=${proposal} onDecide=${(decision) => setDeciding({ proposal, decision })} />`}
        />
      <//>
      <${Card} title="Items" aside=${html`<${Choices} label="Items" look="segments" choices=${views} />`} flush>
        <${Rows} items=${items.toReversed()} empty="No item is live" row=${(item) => html`<${Item} item=${item} />`} />
      <//>
    </div>
  `;
  const current = ({ proposal }) => query.data?.proposals.find((each) => each.id === proposal.id) ?? proposal;
  return html`
    <${Loaded} query=${query}>${draw}<//>
    ${deciding && html`<${DecisionDialog} chain=${id} proposal=${current(deciding)} decision=${deciding.decision} onClose=${() => setDeciding(null)} />`}
  `;
}

export function KnowledgePage({ id, params }) {
  const hint = html`Agents propose findings, and nothing changes until someone applies one. See <code>attestream knowledge --help</code>.`;
  return html`
    <${ChainPage} title="Knowledge" section="knowledge" route="knowledge" list="chains" noun="knowledge chain" id=${id} params=${params} hint=${hint}>
      ${(chain) => html`<${Chain} key=${chain} id=${chain} history=${params.has("history")} />`}
    <//>
  `;
}
