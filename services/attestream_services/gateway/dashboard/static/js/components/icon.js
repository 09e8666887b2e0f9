// Icons, each one stroked path on a grid of 16.

import { html } from "../ui.js";

const RING = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 0 0 0-12.5z";

const PATHS = {
  check: "M3 8.5l3.5 3.5 6.5-8",
  cross: "M4 4l8 8M12 4l-8 8",
  stop: `${RING}M3.75 3.75l8.5 8.5`,
  running: "M8 2a6 6 0 1 1-6 6",
  hourglass: "M4 2h8M4 14h8M5 2c0 4 6 8 6 12M11 2c0 4-6 8-6 12",
  lost: "M1 8h2l1.5-4 2 8 1.5-4M11 8h.01M14.25 8h.01",
  open: RING,
  pause: "M5.5 3.5v9M10.5 3.5v9",
  play: "M5 3l8 5-8 5z",
  warning: "M8 2l6.5 11.5h-13zM8 6.5v3M8 11.5h.01",
  clock: `${RING}M8 4.75v3.5l2.25 1.25`,
  question: "M5.25 5.75a2.75 2.75 0 1 1 4 2.45C8.5 8.6 8 9.2 8 10M8 13h.01",
  skip: "M3.5 8h9",
  flag: "M3.5 14v-11.5h9l-2 3.25 2 3.25h-9",
  tool: "M3 4.5l3.5 3.5-3.5 3.5M8.5 12h4.5",
  model: "M8 1.75l1.6 4.65 4.65 1.6-4.65 1.6-1.6 4.65-1.6-4.65-4.65-1.6 4.65-1.6z",
  note: "M3 4h10M3 8h10M3 12h6",
  spawned: "M4 2.5v5a3 3 0 0 0 3 3h6M10.5 7.5l3 3-3 3",
  rerun: "M2.5 2.5v3.5H6M3 6a5.3 5.3 0 1 1-.2 3",
  continues: "M2.5 8h11M9.5 4l4 4-4 4",
  unfold: "M6 3.5l4.5 4.5-4.5 4.5",
  search: "M7 2.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 0 0 0-9zM10.5 10.5l3.25 3.25",
  filter: "M2 4h12M4.5 8h7M6.75 12h2.5",
  shield: "M8 1.75l5.25 2v4c0 3.25-2.25 5.5-5.25 6.5-3-1-5.25-3.25-5.25-6.5v-4zM5.75 8l1.75 1.75 2.75-3.25",
  download: "M8 2v8M4.75 7l3.25 3.25 3.25-3.25M2.75 13.5h10.5",
  copy: "M5.75 5.75h8v8h-8zM10.25 3.25v-1h-8v8h1",
  lock: "M3.5 7.25h9v6.5h-9zM5.25 7.25v-2.25a2.75 2.75 0 0 1 5.5 0v2.25",
  leave: "M6.5 2.5h-4v11h4M6.5 8h7.5M11 5l3 3-3 3",
  theme: `${RING}M8 2v12M8 5l3.5-2M8 8.5l5.5-3M8 12l6-3.25`,
  keyboard: "M1.75 4h12.5v8h-12.5zM4.5 6.75h.01M8 6.75h.01M11.5 6.75h.01M5.5 9.5h5",
};

export function Icon({ name }) {
  return html`<svg class="icon icon-${name}" viewBox="0 0 16 16" aria-hidden="true"><path d=${PATHS[name]} /></svg>`;
}
