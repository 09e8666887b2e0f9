// Why runs fail, which tools fail or are slow, and who costs what. Each row leads to its runs.

import { Card, Choices, Empty, Heading, Loaded, orNothing } from "../components/basics.js";
import { compact, costOf, count, duration, percent, tokensOf } from "../format.js";
import { changesOf } from "../live.js";
import { useQuery } from "../query.js";
import { amend, href, hrefWith } from "../router.js";
import { html, useState } from "../ui.js";

const FIRST_ROWS = 10;
const SAMPLED_RUNS = 100;
const RANGES = { "1h": "1 hour", "24h": "24 hours", "7d": "7 days", "30d": "30 days", all: "All" };
const USUAL_RANGE = "7d";
const LIVE = { on: changesOf("lineage"), restMs: 2000 };

/** A table of tallies, by their `weight`, which a bar shows. `columns` is `{heading: cell(tally)}`. */
function Ranking({ query, heading, name, weight, tone, columns, empty }) {
  const [shown, setShown] = useState(FIRST_ROWS);
  function draw({ tallies }) {
    if (tallies.length === 0) return html`<${Empty} title="${empty} in this range" />`;
    const ranked = tallies.toSorted((a, b) => weight(b) - weight(a) || tokensOf(b.usage) - tokensOf(a.usage));
    const share = (tally) => ({ width: `${(100 * weight(tally)) / (weight(ranked[0]) || 1)}%` });
    const row = (tally) => html`
      <tr>
        <td>${name(tally)}<div class="share">${weight(tally) > 0 && html`<i class="tone-${tone}" style=${share(tally)} />`}</div></td>
        ${Object.values(columns).map((cell) => html`<td class="number">${orNothing(cell(tally))}</td>`)}
      </tr>
    `;
    return html`
      <table class="ranking">
        <thead><tr><th>${heading}</th>${Object.keys(columns).map((each) => html`<th class="number">${each}</th>`)}</tr></thead>
        <tbody>${ranked.slice(0, shown).map(row)}</tbody>
      </table>
      ${
        shown < ranked.length &&
        html`<footer><span class="muted">${count(shown)} of ${count(ranked.length)}</span><button onClick=${() => setShown(4 * shown)}>Show more</button></footer>`
      }
    `;
  }
  return html`<div aria-busy=${query.loading}><${Loaded} query=${query}>${draw}<//></div>`;
}

const useStats = (by, since) =>
  useQuery(async (api) => ({ by, ...(await api.get(["stats"], { by, since })) }), [by, since], LIVE);

const runsWith = (filters, text) => html`<a data-row href=${href(["runs"], filters)}>${text}</a>`;

function Causes({ since }) {
  const name = ({ error }) => runsWith({ error, since }, error);
  const columns = { Runs: ({ runs }) => count(runs), Cost: ({ usage }) => costOf(usage) };
  return html`
    <${Card} title="Failures by cause" flush>
      <${Ranking} query=${useStats("error", since)} heading="Cause" name=${name} weight=${({ runs }) => runs} tone="bad" columns=${columns} empty="No run failed or was lost" />
    <//>
  `;
}

function Tools({ since }) {
  const name = ({ tool, failed }) => runsWith({ [failed ? "failed_tool" : "tool"]: tool, since }, tool);
  const columns = {
    Calls: ({ tool, calls }) => html`<a href=${href(["runs"], { tool, since })} title="Every run that called it">${count(calls)}</a>`,
    Failed: ({ failed, calls }) => failed > 0 && `${count(failed)} (${percent(failed / calls)})`,
    Unended: ({ unended }) => unended > 0 && count(unended),
    p50: ({ p50_ms }) => p50_ms !== null && duration(p50_ms),
    p95: ({ p95_ms }) => p95_ms !== null && duration(p95_ms),
  };
  return html`
    <${Card} title="Failures by tool" flush>
      <${Ranking} query=${useStats("tool", since)} heading="Tool" name=${name} weight=${({ failed, unended }) => failed + unended} tone="bad" columns=${columns} empty="No tool was called" />
    <//>
  `;
}

function groupName(by, tally, since) {
  const key = by.startsWith("label:") && by.slice("label:".length);
  const value = key ? Object.values(tally.labels)[0] : tally[by];
  if (value === null) return html`<span class="muted">No ${key || by}</span>`;
  if (tally.runs === 0) return html`<bdi>${value}</bdi>`; // a model that steps called, and that is no run's own
  return runsWith({ ...(key ? { label: `${key}=${value}` } : { [by]: value }), since }, value);
}

/** No read lists the keys of labels, so those of the newest runs are offered, and any other can be typed. */
async function readLabelKeys(api) {
  const { runs } = await api.get(["runs"], { limit: SAMPLED_RUNS });
  return [...new Set(runs.flatMap((run) => Object.keys(run.labels)))].sort();
}

function Costs({ since, by }) {
  const query = useStats(by, since);
  const { data: keys = [] } = useQuery(readLabelKeys, []);
  const choice = (key) => ({ name: key, link: hrefWith({ by: key }), current: key === by });
  const byLabel = ({ target: { value } }) => amend({ by: value.trim() ? `label:${value.trim()}` : null });
  const choices = html`
    <div class="cluster">
      <${Choices} label="Group by" look="segments" choices=${["model", "role"].map(choice)} />
      <input list="label-keys" aria-label="Group by a label" placeholder="or a label’s key" key=${by} defaultValue=${by.split(/^label:/)[1] ?? ""} onChange=${byLabel} />
      <datalist id="label-keys">${keys.map((key) => html`<option value=${key} />`)}</datalist>
    </div>
  `;
  const columns = {
    Runs: ({ runs }) => runs > 0 && count(runs),
    Tokens: ({ usage }) => tokensOf(usage) > 0 && compact(tokensOf(usage)),
    Cost: ({ usage }) => costOf(usage),
  };
  const name = (tally) => groupName(query.data.by, tally, since);
  const heading = html`<span class="sentence">${(query.data?.by ?? by).replace(/^label:/, "")}</span>`;
  return html`
    <${Card} title="Cost" aside=${choices} flush>
      <${Ranking} query=${query} heading=${heading} name=${name} weight=${({ usage }) => usage.cost_usd} tone="active" columns=${columns} empty="No run started" />
    <//>
  `;
}

export function InsightsPage({ params }) {
  const range = Object.hasOwn(RANGES, params.get("range")) ? params.get("range") : USUAL_RANGE;
  const since = range === "all" ? null : range;
  const choice = ([key, name]) => ({ name, link: hrefWith({ range: key }), current: key === range });
  return html`
    <${Heading} title="Insights"><${Choices} label="Range" look="segments" choices=${Object.entries(RANGES).map(choice)} /><//>
    <div class="split even">
      <div class="stack"><${Causes} since=${since} /><${Tools} since=${since} /></div>
      <${Costs} since=${since} by=${params.get("by") ?? "model"} />
    </div>
  `;
}
