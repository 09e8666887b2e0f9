// Outcomes, tokens and durations, by when runs started.

import { BarChart } from "../../components/bar-chart.js";
import { Card, Choices, Empty, Loaded } from "../../components/basics.js";
import {
  DAY,
  HOUR,
  MINUTE,
  NOTHING,
  clock,
  compact,
  costOf,
  duration,
  instant,
  plural,
  utcDay,
} from "../../format.js";
import { changesOf } from "../../live.js";
import { useQuery } from "../../query.js";
import { hrefWith } from "../../router.js";
import { html } from "../../ui.js";
import { TONES, byTone } from "../../words.js";

const RANGES = [
  { key: "15m", name: "15 min", bucket: "minute", size: MINUTE, buckets: 15, label: clock },
  { key: "1h", name: "1 hour", bucket: "minute", size: MINUTE, buckets: 60, label: clock },
  { key: "24h", name: "24 hours", bucket: "hour", size: HOUR, buckets: 24, label: clock },
  { key: "30d", name: "30 days", bucket: "day", size: DAY, buckets: 30, label: (ms) => `${utcDay(ms)} UTC` },
];
const TOKENS = [
  { key: "input_tokens", name: "Input", tone: "active" },
  { key: "output_tokens", name: "Output", tone: "second" },
];
const DURATIONS = [{ key: "mean_duration_ms", name: "Mean of stopped runs", tone: "active" }];

function bucketStarts({ size, buckets }) {
  const last = Math.floor(Date.now() / size) * size;
  return Array.from({ length: buckets }, (_, at) => last - (buckets - 1 - at) * size);
}

/** The shortest range that holds at least half of the last 30 days' runs. */
async function fittingRange(api) {
  const since = (range) => new Date(bucketStarts(range)[0]).toISOString();
  const stats = await Promise.all(
    RANGES.map((range) => api.get(["stats"], { since: since(range), bucket: range.bucket })),
  );
  return RANGES.find((_, at) => 2 * stats[at].total.runs >= stats.at(-1).total.runs);
}

async function readTrends(api, range) {
  const starts = bucketStarts(range);
  const [since, until] = [starts[0], starts.at(-1) + range.size].map((ms) => new Date(ms).toISOString());
  const { tallies, total } = await api.get(["stats"], { bucket: range.bucket, since, until });
  const byStart = new Map(tallies.map((tally) => [instant(tally.start), tally]));
  return { range, total, periods: starts.map((start) => [range.label(start), byStart.get(start)]) };
}

function Charts({ range, total, periods }) {
  if (total.runs === 0)
    return html`<${Card} flush><${Empty} title="No run started in the last ${range.name}" /><//>`;
  const chart = (title, aside, series, valuesOf, format) => html`
    <${Card} title=${title} aside=${html`<span class="muted">${aside}</span>`}>
      <${BarChart}
        title=${title}
        series=${series}
        format=${format}
        bars=${periods.map(([label, tally]) => ({ label, values: tally ? valuesOf(tally) : {} }))}
        whole=${{ label: range.name, values: valuesOf(total) }}
      />
    <//>
  `;
  const seen = byTone(total.standings);
  const tones = Object.entries(TONES)
    .filter(([tone]) => seen[tone])
    .map(([tone, name]) => ({ key: tone, name, tone }));
  const cost = costOf(total.usage);
  return html`
    <div class="trends">
      ${chart("Outcomes", plural(total.runs, "run"), tones, (tally) => byTone(tally.standings), compact)}
      ${chart("Tokens", cost, TOKENS, (tally) => tally.usage, compact)}
      ${chart(
        "Duration",
        null,
        DURATIONS,
        (tally) => tally,
        (ms) => (ms ? duration(ms) : NOTHING),
      )}
    </div>
  `;
}

export function Trends({ range: key }) {
  const fitting = useQuery(fittingRange, [], { paused: true });
  const range = RANGES.find((each) => each.key === key) ?? fitting.data;
  const options = { on: changesOf("lineage"), restMs: 1000, everyMs: 15_000 };
  const query = useQuery((api) => range && readTrends(api, range), [range?.key], options);
  const choices = RANGES.map((each) => ({
    name: each.name,
    link: hrefWith({ range: each.key }),
    current: each === range,
  }));
  return html`
    <div class="heading"><h2>Recent runs</h2><${Choices} label="Range" look="segments" choices=${choices} /></div>
    <${Loaded} query=${range ? query : fitting}>${(trends) => html`<${Charts} ...${trends} />`}<//>
  `;
}
