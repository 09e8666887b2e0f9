// Where a visitor was on each page of the history, so that Back and Forward lead there again.

import { randomId } from "./ids.js";

const PATIENCE_MS = 10_000;
const places = new Map();
let stopSeeking = () => {};

history.scrollRestoration = "manual"; // the browser would try before the page's data has come

function currentEntry() {
  if (!history.state?.entry) history.replaceState({ entry: randomId() }, "");
  return history.state.entry;
}
let entry = currentEntry();

/** The link that was followed marks the place, since new rows may have pushed it down by the return. */
function here() {
  const link = document.activeElement.closest("main a[data-row]");
  return { scrolled: scrollY, href: link?.getAttribute("href"), top: link?.getBoundingClientRect().top };
}

/** Whether enough of the page is there. */
function returnTo({ scrolled, href, top }) {
  if (document.querySelector("main :is(.loading, [aria-busy=true])")) return false;
  const link = href && document.querySelector(`main a[data-row][href="${CSS.escape(href)}"]`);
  scrollTo(0, link ? scrollY + link.getBoundingClientRect().top - top : scrolled);
  link?.focus({ preventScroll: true });
  return href ? Boolean(link) : Math.abs(scrollY - scrolled) < 1;
}

/** Tries with each change of the page, until it is found or the visitor moves. */
function seek(place) {
  const watching = new AbortController();
  const observer = new MutationObserver(() => returnTo(place) && stopSeeking());
  const timer = setTimeout(() => stopSeeking(), PATIENCE_MS);
  stopSeeking = () => {
    watching.abort();
    observer.disconnect();
    clearTimeout(timer);
  };
  observer.observe(document.body, { subtree: true, childList: true, attributeFilter: ["aria-busy"] });
  for (const type of ["wheel", "pointerdown", "keydown"])
    addEventListener(type, stopSeeking, { signal: watching.signal });
}

/** Call it once the address has changed, while the old page is still drawn. */
export function changePlace() {
  stopSeeking();
  places.set(entry, here());
  entry = currentEntry();
  if (places.has(entry)) seek(places.get(entry));
}
