// Numbers, times and text as people read them.

import { asText, parsed } from "./json.js";

export const [SECOND, MINUTE, HOUR, DAY] = [1000, 60_000, 3_600_000, 86_400_000];
export const NOTHING = "–";

const numbers = (options) => new Intl.NumberFormat("en", options).format;
export const count = numbers();
export const compact = numbers({ notation: "compact", maximumFractionDigits: 1 });
export const percent = numbers({ style: "percent" });
const cents = numbers({ style: "currency", currency: "USD" });
const fractions = numbers({ style: "currency", currency: "USD", maximumSignificantDigits: 2 });

export const dollars = (amount) => (amount > 0 && amount < 0.1 ? fractions(amount) : cents(amount));
export const plural = (number, one, many = `${one}s`) => `${count(number)} ${number === 1 ? one : many}`;
export const costOf = ({ cost_usd, unpriced_calls }) =>
  [cost_usd > 0 && dollars(cost_usd), unpriced_calls > 0 && plural(unpriced_calls, "unpriced call")]
    .filter(Boolean)
    .join(" + ");
export const tokensOf = (usage) => (usage?.input_tokens ?? 0) + (usage?.output_tokens ?? 0);
export const tokensInWords = (usage) =>
  tokensOf(usage) > 0 && `${count(usage.input_tokens)} in, ${count(usage.output_tokens)} out`;
export const usageInWords = (usage) =>
  [tokensOf(usage) > 0 && plural(tokensOf(usage), "token"), costOf(usage)].filter(Boolean).join(", ");
export const bytes = (size) =>
  size < 1000
    ? `${size} B`
    : size < 1e6
      ? `${count(Math.round(size / 1000))} kB`
      : `${compact(size / 1e6)} MB`;

const UNITS = Object.entries({ d: DAY, h: HOUR, m: MINUTE, s: SECOND });

export function duration(ms) {
  if (!(ms >= 0)) return NOTHING;
  if (ms < SECOND) return `${ms < 10 ? Number(Number(ms).toFixed(1)) : Math.floor(ms)} ms`;
  if (ms < MINUTE) return `${Math.floor(ms / 100) / 10} s`;
  const [[name, large], [next, small]] = UNITS.slice(UNITS.findIndex(([, size]) => ms >= size));
  const rest = Math.floor((ms % large) / small);
  return `${count(Math.floor(ms / large))}${name}${rest ? ` ${rest}${next}` : ""}`;
}

/** RFC 3339 allows a leap second, and `Date` does not. */
export const instant = (time) => Date.parse(time.replace(/:60(?=[.Z+-])/, ":59"));

const times = (options) => new Intl.DateTimeFormat("en", { hourCycle: "h23", ...options }).format;
export const clock = times({ timeStyle: "short" });
export const timeOfDay = times({ timeStyle: "medium" });
export const utcDay = times({ month: "short", day: "numeric", timeZone: "UTC" });
export const day = times({ dateStyle: "medium" });
export const dateTime = times({ dateStyle: "medium", timeStyle: "medium" });

export function ago(ms, now) {
  const age = now - ms;
  if (age < -MINUTE || age >= DAY) return dateTime(ms);
  if (age < MINUTE) return `${Math.max(0, Math.floor(age / SECOND))} s ago`;
  return age < HOUR ? `${Math.floor(age / MINUTE)} min ago` : `${Math.floor(age / HOUR)} h ago`;
}

/** The start of any value, on one line, never cut inside a character. */
export function brief(value, length = 200) {
  const text = (asText(value ?? "") ?? "")
    .slice(0, length * 8)
    .replace(/\s+/g, " ")
    .trim();
  if (text.length <= length) return text;
  const { index } = new Intl.Segmenter().segment(text).containing(length);
  return `${text.slice(0, index)}…`;
}

/** A random id by its end, where time-ordered ones differ. A name stays whole. */
export function shortId(id) {
  const [random, prefix = ""] = /^(otel-)?[0-9a-f-]{32,}$/i.exec(id) ?? [];
  return random ? `${prefix}…${id.slice(-8)}` : id;
}

/** An object as `name: value` pairs, without JSON's signs. Any other value is left as it is. */
export function inWords(value) {
  if (!isObject(value)) return value;
  return Object.entries(value)
    .map(([name, member]) => `${name}: ${asText(member)}`)
    .join(", ");
}

const isObject = (value) => Object.getPrototypeOf(value ?? 0) === Object.prototype;
const isUsers = (message) => ["user", "human"].includes(message?.role ?? message?.type ?? message?.[0]);

/** Of chat messages, the text that the user wrote last. Of an object with one text in it, that text. */
function asked(input) {
  const value = parsed(input);
  const message = [value?.messages ?? value].flat().findLast(isUsers);
  const parts = [message?.content ?? message?.parts ?? message?.[1]].flat();
  const texts = parts.map((part) => part?.text ?? (part?.type === "text" ? part.content : part));
  const members = isObject(value) ? Object.values(value) : [];
  const lone = members.length === 1 && typeof members[0] === "string" && members[0];
  return texts.filter((text) => typeof text === "string").join(" ") || lone || inWords(value);
}

/** A random id says nothing, so the role stands in for a question that is private, erased or not recorded. */
function nameOf({ id, role }) {
  return role && shortId(id) !== id ? brief(role) : id;
}

export const titleOf = (run) => brief(asked(run.contract.input)) || brief(run.contract.task) || nameOf(run);

export const isActive = (run) => ["running", "waiting", "cancelling"].includes(run.state);

/** Derived from OpenTelemetry spans, and so read-only. */
export const isOfSpans = (run) => run.chain.startsWith("otel/");

/** Only a run that is known to be alive lasts until now. */
export const endOf = (run, now) =>
  isActive(run) ? Math.max(now, instant(run.updated_at)) : instant(run.stopped_at ?? run.updated_at);
