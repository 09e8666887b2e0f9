// The tree that a run belongs to, drawn from left to right.

import { Card, Loaded } from "../../components/basics.js";
import { FlagMark, Outcome } from "../../components/outcome.js";
import { count, plural, shortId } from "../../format.js";
import { changesOf } from "../../live.js";
import { useQuery } from "../../query.js";
import { href } from "../../router.js";
import { html, useLayoutEffect, useRef, useState } from "../../ui.js";
import { standingOf } from "../../words.js";
import { MORE_AT_ONCE, layOut } from "./layout.js";

const [WIDTH, HEIGHT, ACROSS, DOWN, MARGIN, BEND] = [248, 64, 324, 78, 20, 10];

const xOf = (box) => MARGIN + box.column * ACROSS;
const yOf = (box) => MARGIN + box.row * DOWN;
const placed = (box) => ({
  left: `${xOf(box)}px`,
  top: `${yOf(box)}px`,
  width: `${WIDTH}px`,
  height: `${HEIGHT}px`,
});
const keyOf = (box) => (box.node ? `run/${box.node.id}` : `more/${box.from.node.id}`);

function Edge({ box }) {
  const [x, y, endX, endY] = [
    xOf(box.from) + WIDTH,
    yOf(box.from) + HEIGHT / 2,
    xOf(box),
    yOf(box) + HEIGHT / 2,
  ];
  const trunk = (x + endX) / 2;
  // Only as far up as the sibling above: dashes that were drawn over one another would read as a solid line.
  const joins = Math.max(y, yOf({ row: box.joinsAt }) + HEIGHT / 2 - BEND);
  const path =
    y === endY
      ? `M${x} ${y}H${endX}`
      : `M${endX} ${endY}H${trunk + BEND}q${-BEND} 0 ${-BEND} ${-BEND}V${joins}`;
  const continues = box.node?.relation === "continues";
  return html`<path class=${continues ? "edge continues" : "edge"} d="${path}${continues ? `M${endX - 8} ${endY - 5}l6 5l-6 5` : ""}" />`;
}

function RunBox({ box, current, onToggle }) {
  const { node, open } = box;
  const name = node.role || shortId(node.id);
  const relation =
    node.relation &&
    html`<span class="unseen">${node.relation === "spawned" ? "Spawned run" : "Continuation"}: </span>`;
  const body = node.placeholder
    ? html`<div class="node placeholder"><span class="clip mono">${node.id}</span><span class="muted small">Named as a parent, not seen yet</span></div>`
    : html`
        <a class="node" data-row href=${href(["runs", node.id, "lineage"])} title=${node.id} aria-current=${current ? "page" : undefined}>
          <span class="line">${relation}<strong class="clip">${name}</strong><code class="clip muted">${node.label ?? (node.role && shortId(node.id))}</code></span>
          <span class="line"><${Outcome} run=${node} /><${FlagMark} flags=${node.flags} /></span>
        </a>
      `;
  const label = `${open ? "Fold" : "Unfold"} ${plural(node.size, "run")} below ${name}`;
  return html`
    <li style=${placed(box)}>
      ${body}
      ${node.size > 0 && html`<button class="fold" aria-expanded=${open} aria-label=${label} title=${label} onClick=${onToggle}>${open ? "−" : `+${count(node.size)}`}</button>`}
    </li>
  `;
}

function MoreBox({ box, onMore }) {
  const others = box.hidden.filter((node) => standingOf(node) !== "completed").length;
  return html`
    <li style=${placed(box)}>
      <button class="node placeholder" onClick=${onMore}>
        <strong>${plural(box.hidden.length, "more run")}</strong>
        ${others > 0 && html`<span class="muted small">${count(others)} not plainly completed</span>`}
      </button>
    </li>
  `;
}

function Tree({ nodes, currentId }) {
  const [choices, setChoices] = useState({ open: new Map(), more: new Map(), ancestors: 0 });
  const { boxes, rows, columns, earlier } = layOut(nodes, currentId, choices);
  const choose = (kind, id, value) =>
    setChoices({ ...choices, [kind]: new Map(choices[kind]).set(id, value) });
  const showMore = ({ id }) => choose("more", id, (choices.more.get(id) ?? 0) + MORE_AT_ONCE);
  const showEarlier = () => setChoices({ ...choices, ancestors: choices.ancestors + MORE_AT_ONCE });

  const frame = useRef();
  useLayoutEffect(() => {
    const [box, view] = [boxes.find((each) => each.node?.id === currentId), frame.current];
    if (box)
      view.scrollTo(
        xOf(box) + WIDTH + 2 * MARGIN - view.clientWidth,
        yOf(box) + 2 * HEIGHT - view.clientHeight,
      );
  }, [currentId, choices.ancestors]);

  const item = (box) =>
    box.node
      ? html`<${RunBox} key=${keyOf(box)} box=${box} current=${box.node.id === currentId} onToggle=${() => choose("open", box.node.id, !box.open)} />`
      : html`<${MoreBox} key=${keyOf(box)} box=${box} onMore=${() => showMore(box.from.node)} />`;
  const [width, height] = [columns * ACROSS + MARGIN, rows * DOWN + 2 * MARGIN - (DOWN - HEIGHT)];
  return html`
    <div class="tree" ref=${frame}>
      <svg width=${width} height=${height} aria-hidden="true">
        ${boxes.filter((box) => box.from).map((box) => html`<${Edge} key=${keyOf(box)} box=${box} />`)}
      </svg>
      <ol aria-label="Runs of the tree">${boxes.map(item)}</ol>
    </div>
    ${earlier > 0 && html`<footer><span class="muted">The tree begins ${plural(earlier, "level")} earlier.</span><button onClick=${showEarlier}>Show earlier runs</button></footer>`}
  `;
}

const LEGEND = html`
  <ul class="legend">
    <li><svg width="28" height="12"><path class="edge continues" d="M0 6h26M20 1l6 5-6 5" /></svg>continues</li>
    <li><svg width="28" height="12"><path class="edge" d="M0 6h28" /></svg>spawned</li>
  </ul>
`;

export function LineageTab({ run }) {
  const query = useQuery((api) => api.get(["runs", run.id, "lineage"]), [run.id], {
    on: changesOf("lineage"),
  });
  const draw = ({ nodes, depth }) => html`
    <${Card} title="${plural(nodes.filter((node) => !node.placeholder).length, "run")}, ${plural(depth, "level")}" aside=${LEGEND} flush>
      <${Tree} nodes=${nodes} currentId=${run.id} />
    <//>
  `;
  return html`<${Loaded} query=${query}>${draw}<//>`;
}
