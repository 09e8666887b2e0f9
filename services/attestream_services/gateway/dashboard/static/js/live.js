// A namespace's change notices, kept flowing through outages.

import { chainOf } from "./ids.js";

const RETRY_MS = 1000;
const SILENCE_MS = 15_000;

/**
 * Calls `onChange` with each notice, and with null when anything may have changed. Calls `onState` with
 * "live" or "away". Returns a function that ends the subscription.
 */
export function subscribe(api, { onChange, onState }) {
  let source, timer;

  function close() {
    source?.close();
    clearTimeout(timer);
  }

  function fail() {
    close();
    onState("away");
    timer = setTimeout(open, RETRY_MS);
  }

  function heard() {
    clearTimeout(timer);
    timer = setTimeout(fail, SILENCE_MS);
  }

  function ready() {
    onState("live");
    onChange(null);
  }

  // A browser allows six connections to a host, so a hidden tab gives its own back.
  function open() {
    close();
    if (document.hidden) return;
    source = api.changes();
    source.onerror = fail;
    for (const name of ["ready", "change", "reload", "ping"]) source.addEventListener(name, heard);
    source.addEventListener("ready", ready);
    source.addEventListener("reload", () => onChange(null));
    source.addEventListener("change", (event) => onChange(JSON.parse(event.data)));
    heard();
  }

  open();
  document.addEventListener("visibilitychange", open);
  return () => {
    close();
    document.removeEventListener("visibilitychange", open);
  };
}

/** Matches the notices of a projection; with subjects, only those that name one of them. */
export function changesOf(projection, ...subjects) {
  return (notice) =>
    notice.projection === projection &&
    (subjects.length === 0 || subjects.some((subject) => notice.subjects.includes(subject)));
}

/** An erasure is on a chain of its own, and may change whatever shows an attachment. */
export const orErasures = (matches) => (notice) =>
  matches(notice) || notice.subjects.some((subject) => subject.startsWith("erasure/"));

export const changesOfRun = (run) => orErasures(changesOf("lineage", chainOf(run), `run/${run.id}`));
