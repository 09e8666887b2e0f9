// A namespace's change notices, kept flowing through outages.

const RETRY_MS = 1000;
const SILENCE_MS = 15_000;

/**
 * Calls `onChange` with each notice, and with null when anything may have changed. Calls `onState` with
 * "live", "away" or "refused". Returns a function that ends the subscription.
 */
export function subscribe(api, { onChange, onState }) {
  let stream, timer;

  function close() {
    stream?.abort();
    clearTimeout(timer);
  }

  function fail(error) {
    close();
    onState(error?.retryable === false ? "refused" : "away");
    timer = setTimeout(open, RETRY_MS);
  }

  function awaitNext() {
    clearTimeout(timer);
    timer = setTimeout(fail, SILENCE_MS);
  }

  // A new stream never resumes: reads may have failed meanwhile, so everything is read again anyway.
  async function follow(signal) {
    awaitNext();
    for await (const { name, data } of api.changes(signal)) {
      if (signal.aborted) return;
      awaitNext();
      if (name === "ready") onState("live");
      if (name === "ready" || name === "reload") onChange(null);
      if (name === "change") onChange(data);
    }
  }

  // A browser allows six connections to a host, so a hidden tab gives its own back.
  function open() {
    close();
    if (document.hidden) return;
    const { signal } = (stream = new AbortController());
    const ended = (error) => signal.aborted || fail(error);
    follow(signal).then(ended, ended);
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

export const changesOfRun = (run) => orErasures(changesOf("lineage", run.chain, `run/${run.id}`));
