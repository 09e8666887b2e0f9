// Shortcuts. Each only saves keystrokes: everything can also be reached with Tab.

import { toggleTheme } from "./preferences.js";
import { go, href } from "./router.js";

export const SHORTCUTS = [
  ["g o", "Overview"],
  ["g r", "Runs"],
  ["g a", "Axes"],
  ["g t", "Tracking"],
  ["g k", "Knowledge"],
  ["/", "Search runs"],
  ["j", "Next row"],
  ["k", "Previous row"],
  ["t", "Light or dark theme"],
  ["?", "This list"],
];

const PLACES = { o: [], r: ["runs"], a: ["axes"], t: ["tracking"], k: ["knowledge"] };

function moveFocus(by) {
  const rows = [...document.querySelectorAll("main [data-row]")];
  const at = rows.indexOf(document.activeElement);
  rows[at < 0 ? 0 : at + by]?.focus();
}

function search() {
  const focus = () => document.querySelector("input[type=search]")?.select();
  if (document.querySelector("input[type=search]")) return focus();
  go(href(["runs"]));
  queueMicrotask(focus); // after the render that `go` has queued, and so before the next key
}

/** Returns a function that stops listening. */
export function listenForShortcuts(showHelp) {
  const actions = {
    "/": search,
    j: () => moveFocus(1),
    k: () => moveFocus(-1),
    t: toggleTheme,
    "?": showHelp,
  };
  let previous;

  function onKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.target.closest("input, textarea, select") || document.querySelector("dialog[open]")) return;
    const place = previous === "g" && PLACES[event.key];
    const action = place ? () => go(href(place)) : actions[event.key];
    previous = event.key;
    if (!action) return;
    event.preventDefault();
    action();
  }

  addEventListener("keydown", onKey);
  return () => removeEventListener("keydown", onKey);
}
