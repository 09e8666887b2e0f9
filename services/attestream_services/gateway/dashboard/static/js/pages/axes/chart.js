// An axis over time: steps if every value is a number, and otherwise a lane for each value.

import { Axis } from "../../components/bar-chart.js";
import { DAY, dateTime, day, instant, timeOfDay } from "../../format.js";
import { html } from "../../ui.js";

const MAX_CHANGES = 200;
const MAX_LANES = 12;
const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,2})?$/i;
const level = new Intl.NumberFormat("en", { maximumSignificantDigits: 6 }).format;

/** Each change with the share of the width from which, and until which, its value held. */
function periodsOf(changes) {
  const times = changes.map((change) => instant(change.time));
  const end = Math.max(Date.now(), times.at(-1) + 1);
  const shares = [...times, end].map((ms) => (100 * (ms - times[0])) / (end - times[0]));
  const periods = changes.map(({ value, reason }, at) => ({
    value,
    from: shares[at],
    until: shares[at + 1],
    about: `${value ?? "No value"} from ${dateTime(times[at])}\n${reason}`,
  }));
  return {
    periods,
    labels: [times[0], (times[0] + end) / 2, end].map(end - times[0] > DAY ? day : timeOfDay),
  };
}

function Steps({ periods }) {
  const values = periods.map(({ value }) => Number(value));
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const halfway = values.every(Number.isInteger) ? (most - least) % 2 : 0; // whole values get a whole middle line
  const [low, high] = least === most ? [least - 1, most + 1] : [least, most + halfway];
  const y = (value) => (100 * (high - value)) / (high - low || 1);
  const path = `M0 ${y(values[0])}${periods.map(({ until }, at) => `V${y(values[at])}H${until}`).join("")}`;
  const dot = ({ from, about }, at) =>
    html`<i class="dot" title=${about} style=${{ left: `${from}%`, top: `${y(values[at])}%` }} />`;
  return html`
    <${Axis} side="y" labels=${[high, (high + low) / 2, low].map((value) => level(value))} />
    <div class="plot steps" role="img" aria-label="Step chart of the value">
      <svg viewBox="0 0 100 100" preserveAspectRatio="none"><path d=${path} /></svg>
      ${periods.map(dot)}
    </div>
  `;
}

function Lanes({ periods }) {
  const values = [...new Set(periods.map(({ value }) => value))];
  const held = ({ from, until, about }) =>
    html`<i class="fill tone-active" title=${about} style=${{ left: `${from}%`, width: `${until - from}%` }} />`;
  const lane = (value) => html`
    <span class="lane-name clip" title=${value}>${value ?? "No value"}</span>
    <span class="track">${periods.filter((period) => period.value === value).map(held)}</span>
  `;
  return values.map(lane);
}

/** 1.9 and then 1.10 is a rise. Where values may be versions they get lanes, which claim no order. */
function areVersions(axis, values) {
  const parts = values.map((value) => /^(\d+)(?:\.(\d+))?$/.exec(value));
  if (!parts.every(Boolean) || !parts.some(([, , minor]) => minor)) return false;
  if (/version|release|revision/i.test(axis)) return true;
  const misread = ([a, major, minor], [b, otherMajor, later]) =>
    major === otherMajor && +later > +minor && +b <= +a && (+major > 0 || later === "10");
  return parts.some((one) => parts.some((other) => misread(one, other)));
}

/** The newest changes that a chart has room for. */
function fitting(changes, numeric) {
  const values = new Set();
  const tooMany = changes.findLastIndex(({ value }) => !numeric && values.add(value).size > MAX_LANES);
  return changes.slice(Math.max(tooMany + 1, changes.length - MAX_CHANGES));
}

export function ValueChart({ axis, changes }) {
  if (changes.length === 0) return html`<p class="muted">No change so far has set its value.</p>`;
  const values = changes.slice(-MAX_CHANGES).map(({ value }) => value);
  const numeric =
    values.every((value) => NUMBER.test(value) && Number.isFinite(Number(value))) && !areVersions(axis, values);
  const shown = fitting(changes, numeric);
  const { periods, labels } = periodsOf(shown);
  return html`
    <figure class="chart" aria-label=${numeric ? undefined : "Timeline of the value"}>
      <${numeric ? Steps : Lanes} periods=${periods} />
      <${Axis} side="x" labels=${labels} />
      ${shown.length < changes.length && html`<figcaption class="muted small">The newest ${shown.length} changes.</figcaption>`}
    </figure>
  `;
}
