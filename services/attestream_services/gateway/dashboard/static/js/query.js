// Reads that keep themselves up to date.

import { createContext, useContext, useLayoutEffect, useMemo, useRef, useState } from "./ui.js";

const REST_MS = 250;
const RETRY_MS = 2000;

/** Holds the namespace's `api`, and the `listeners` to its change notices. */
export const Ledger = createContext();

export const useApi = () => useContext(Ledger).api;

/**
 * Runs `read` now, and again whenever it is marked stale. One read is in flight at a time, and a slow one
 * earns a longer rest, so a busy ledger never gets more than half of one connection's time from a query.
 */
function keepFresh(read, report, { restMs = REST_MS, everyMs }) {
  let [busy, stale, ended, timer] = [false, false, false, undefined];

  async function refresh() {
    clearTimeout(timer);
    [busy, stale] = [true, false];
    const began = performance.now();
    const result = await read().then(
      (data) => ({ data, error: null }),
      (error) => ({ error }),
    );
    if (ended) return;
    report(result);
    const againMs = result.error?.retryable ? RETRY_MS : everyMs;
    timer = setTimeout(() => rested(againMs), Math.max(restMs, performance.now() - began));
  }

  function rested(againMs) {
    busy = false;
    if (stale) refresh();
    else if (againMs) timer = setTimeout(refresh, againMs);
  }

  refresh();
  return {
    markStale: () => (busy ? (stale = true) : refresh()),
    end() {
      ended = true;
      clearTimeout(timer);
    },
  };
}

/**
 * Gives `{data, error, loading}` for `read(api)`. It reads again when `keys` change, when a notice matches
 * `on`, every `everyMs`, and after an outage; while `paused`, only when `keys` change. The last data stays
 * meanwhile, and `loading` says that it belongs to other keys.
 */
export function useQuery(read, keys, options = {}) {
  const { api, listeners } = useContext(Ledger);
  const question = useMemo(() => ({}), [api, JSON.stringify(keys), options.paused]);
  const [answer, setAnswer] = useState({});
  const latest = useRef();
  latest.current = { read, on: options.on };

  useLayoutEffect(() => {
    const report = (result) =>
      setAnswer((last) => ({
        data: last.question === question ? last.data : undefined,
        ...result,
        question,
      }));
    const query = keepFresh(async () => latest.current.read(api), report, options);
    const listener = (notice) => (notice === null || latest.current.on?.(notice)) && query.markStale();
    if (!options.paused) listeners.add(listener);
    return () => {
      query.end();
      listeners.delete(listener);
    };
  }, [question]);

  return { data: answer.data, error: answer.error, loading: answer.question !== question };
}
