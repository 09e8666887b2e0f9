// The one place that talks to the gateway. Addresses are relative, so the dashboard works under any prefix.

import { escapeId } from "./ids.js";
import { parseJson } from "./json.js";
import { currentToken, signOut } from "./token.js";

const ANSWER_TIMEOUT_MS = 60_000;
export const MAX_PAGE_ITEMS = 10_000;
const TURN_MS = 500;

export class ApiError extends Error {
  constructor({ code, message, detail, retryable }) {
    super(message ?? detail);
    Object.assign(this, { code, retryable });
  }
}

const unavailable = (message) => new ApiError({ code: "unavailable", message, retryable: true });

function noAnswer() {
  throw unavailable("the gateway does not answer; check that attestream is running");
}

/**
 * Gives any answer that is the route's own, such as a 503 of `/readyz`. Problems are thrown. A refusal of the
 * session's token ends the session; one of a token that is only on `trial` does not.
 */
async function sendOnce(url, { trial, headers, ...options }) {
  const token = trial === undefined ? currentToken() : trial;
  const response = await fetch(url, {
    headers: { ...headers, ...(token && { Authorization: `Bearer ${token}` }) },
    cache: "no-store", // what is erased must not stay in a browser's cache
    ...options,
  }).catch(noAnswer);
  const type = response.headers.get("Content-Type") ?? "";
  if (type.startsWith("application/problem+json")) {
    const error = new ApiError(await response.json().catch(noAnswer));
    if (error.code === "unauthenticated" && trial === undefined && token === currentToken())
      signOut(token && error);
    throw error;
  }
  if (response.ok || type.startsWith("application/json")) return response;
  throw unavailable(`something in front of the gateway answered with status ${response.status}`);
}

const queue = { length: 0, last: Promise.resolve() };

async function awaitTurn() {
  queue.length++;
  await (queue.last = queue.last.then(() => new Promise((resolve) => setTimeout(resolve, TURN_MS))));
  queue.length--;
}

/** Past the token's rate, requests take turns. If each page tried all of its reads again, none might ever load. */
async function send(url, { signal = AbortSignal.timeout(ANSWER_TIMEOUT_MS), ...options } = {}) {
  const token = currentToken();
  for (let waits = queue.length > 0; ; waits = true) {
    if (waits) await awaitTurn();
    if (token !== currentToken()) throw new ApiError({ code: "unauthenticated", message: "you signed out" });
    try {
      return await sendOnce(url, { signal, ...options });
    } catch (error) {
      if (error.code !== "rate_limited") throw error;
    }
  }
}

async function request(url, options) {
  const response = await send(url, options);
  return { text: await response.text().catch(noAnswer), headers: response.headers };
}

const requestJson = async (url, options) => parseJson((await request(url, options)).text);

/** Empty values are left out, and a list repeats its name. */
export function queryString(params) {
  const pairs = Object.entries(params).flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  const query = new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== "")).toString();
  return query && `?${query}`;
}

export const whoami = (token) => requestJson("api/v1/whoami", { trial: token });
export const readiness = () => requestJson("readyz");
export const namespaces = async () => (await requestJson("api/v1/namespaces")).namespaces;

/** The routes of one namespace. A path is a list of its segments. */
export class Api {
  constructor(namespace) {
    this.namespace = namespace;
  }

  url(path, params = {}) {
    const segments = [this.namespace, ...path].map(escapeId);
    return new URL(`api/v1/${segments.join("/")}${queryString(params)}`, location.href).href;
  }

  async text(path, params) {
    return (await request(this.url(path, params))).text;
  }

  get(path, params) {
    return requestJson(this.url(path, params));
  }

  post(path, value) {
    const headers = { "Content-Type": "application/json" };
    return requestJson(this.url(path), { method: "POST", headers, body: JSON.stringify(value) });
  }

  async checkpoint() {
    const { text, headers } = await request(this.url(["checkpoint"]));
    return { note: text, signingStopped: headers.get("Attestream-Signing") === "stopped" };
  }

  /** A whole list: the first page's answer, with the named lists of every page joined. */
  async all(path, lists, params = {}) {
    const read = (cursor) => this.get(path, { ...params, limit: MAX_PAGE_ITEMS, cursor });
    const pages = [await read()];
    while (pages.at(-1).next) pages.push(await read(pages.at(-1).next));
    const joined = lists.map((name) => [name, pages.flatMap((page) => page[name])]);
    return { ...pages[0], ...Object.fromEntries(joined) };
  }

  /** Gives the event's receipt, or throws its refusal. */
  async append(event) {
    const [result] = (await this.post(["events"], { source: "attestream-dashboard", ...event })).results;
    if (result.error) throw new ApiError(result.error);
    return result;
  }

  /** The events of `/live`, each `{name, data}`. Not by EventSource, which cannot send a token. */
  async *changes(signal) {
    const response = await send(this.url(["live"]), { signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
      const blocks = (rest + chunk.value).split("\n\n");
      rest = blocks.pop();
      yield* blocks.map(readEvent);
    }
  }
}

function readEvent(block) {
  const field = (name) =>
    block
      .split("\n")
      .find((line) => line.startsWith(`${name}: `))
      ?.slice(name.length + 2);
  return { name: field("event"), data: JSON.parse(field("data") ?? "null") };
}

export function chainPath(subject) {
  const [kind, ...id] = subject.split("/");
  return ["chains", kind, id.join("/")];
}
