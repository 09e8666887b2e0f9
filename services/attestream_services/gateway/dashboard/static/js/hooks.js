// Small hooks onto the browser.

import { useEffect, useState } from "./ui.js";

const TICK_MS = 1000;
const ticking = new Set();
setInterval(() => ticking.forEach((tick) => tick(Date.now())), TICK_MS);

/** The time, with a new render every second while `enabled`. */
export function useNow(enabled = true) {
  const [, tick] = useState();
  useEffect(() => {
    if (enabled) ticking.add(tick);
    return () => ticking.delete(tick);
  }, [enabled]);
  return Date.now();
}

export function useMedia(query) {
  const [matches, setMatches] = useState(() => matchMedia(query).matches);
  useEffect(() => {
    const media = matchMedia(query);
    media.onchange = () => setMatches(media.matches);
    return () => (media.onchange = null);
  }, [query]);
  return matches;
}

export function useTitle(title) {
  useEffect(() => {
    document.title = `${title} · attestream`;
  }, [title]);
}

/** Something that a person starts and waits for: `{start, busy, error, data}`. */
export function useAction(action) {
  const [state, setState] = useState({});
  async function start() {
    setState({ busy: true });
    try {
      setState({ data: await action() });
    } catch (error) {
      setState({ error });
    }
  }
  return { ...state, start };
}
