// What is happening now, what happened lately, and whether the ledger is well.

import { Card, Empty, Heading, Loaded } from "../../components/basics.js";
import { Icon } from "../../components/icon.js";
import { RunTable } from "../../components/run-table.js";
import { count } from "../../format.js";
import { changesOf } from "../../live.js";
import { useQuery } from "../../query.js";
import { href } from "../../router.js";
import { html } from "../../ui.js";
import { OUTCOMES } from "../../words.js";
import { FirstEvent } from "./first-event.js";
import { Checkpoint, Services } from "./health.js";
import { Trends } from "./trends.js";

const STATES = ["running", "waiting", "cancelling", "lost"];
const LISTED_OF_A_STATE = 4;

async function readNow(api) {
  const { total } = await api.get(["stats"]);
  const read = (state) =>
    total.standings[state] ? api.get(["runs"], { state, limit: LISTED_OF_A_STATE }) : { runs: [], total: 0 };
  return { runs: total.runs, pages: await Promise.all(STATES.map(read)) };
}

function Tile({ label, icon, tone, total, params }) {
  return html`
    <a class="card tile tone-${total ? tone : "neutral"}" href=${href(["runs"], params)}>
      <span class="line">${icon && html`<${Icon} name=${total || icon !== "running" ? icon : "open"} />`}${label}</span>
      <strong>${count(total)}</strong>
    </a>
  `;
}

function Unfinished({ pages }) {
  // A run that changed its state between two of the reads is in both.
  const runs = [
    ...new Map(pages.toReversed().flatMap((page) => page.runs.map((run) => [run.id, run]))).values(),
  ];
  const total = pages.reduce((sum, page) => sum + page.total, 0);
  const cut =
    pages.some((page) => page.next) && html`<span class="muted">${runs.length} of ${count(total)}</span>`;
  return html`
    <${Card} title="Not finished" aside=${cut} flush>
      ${
        runs.length
          ? html`<${RunTable} runs=${runs} columns=${["Run", "Outcome", "Steps", "Started"]} />`
          : html`<${Empty} title="Nothing is running, waiting, cancelling or lost" />`
      }
    <//>
  `;
}

export function OverviewPage({ params }) {
  const query = useQuery(readNow, [], { on: changesOf("lineage"), restMs: 500 });
  const { runs, pages } = query.data ?? {};
  const tiles = () => html`
    <div class="tiles">
      ${STATES.map((state, at) => html`<${Tile} ...${OUTCOMES[state]} total=${pages[at].total} params=${{ state }} />`)}
      <${Tile} label="All runs" icon="note" tone="neutral" total=${runs} />
    </div>
    <${Trends} range=${params.get("range")} />
  `;
  // The services are drawn whatever becomes of the runs' reads: they name the one that does not answer.
  return html`
    <${Heading} title="Overview" />
    <${Loaded} query=${query}>${() => (runs ? tiles() : html`<${FirstEvent} />`)}<//>
    <div class=${runs ? "split" : undefined}>
      ${runs > 0 && html`<${Unfinished} pages=${pages} />`}
      <div class="stack">${runs > 0 && html`<${Checkpoint} />`}<${Services} /></div>
    </div>
  `;
}
