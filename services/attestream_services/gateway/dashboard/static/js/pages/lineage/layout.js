// Where each run of a tree is drawn, and what is folded away. Pure, and never recursive: a tree may be very deep.

const SMALL_BRANCH_RUNS = 20;
const LINE_LEVELS = 6;
const FIRST_CHILDREN = 8;
const FIRST_ANCESTORS = 6;
export const MORE_AT_ONCE = 50;

/** Nodes by id, each with its `children`, continuations first, and the `size` of the branch below it. */
function link(nodes) {
  const byId = new Map(nodes.map((node) => [node.id, { ...node, children: [], size: 0 }]));
  for (const node of byId.values()) byId.get(node.parent)?.children.push(node);
  for (const node of [...byId.values()].reverse()) {
    node.children.sort((a, b) => (b.relation === "continues") - (a.relation === "continues"));
    if (byId.has(node.parent)) byId.get(node.parent).size += node.size + 1;
  }
  return byId;
}

function lineTo(id, byId) {
  const line = [];
  for (let node = byId.get(id); node; node = byId.get(node.parent)) line.push(node);
  return line;
}

/**
 * Gives `boxes` on a grid, each `{node, column, row, from, open}`, or `{hidden, …}` for siblings that are left out;
 * `from` is the parent's box, and `joinsAt` the row of the sibling above. `earlier` counts the ancestors above the first box.
 *
 * A first child shares its parent's row, so a line of continuations is straight. `choices` holds what the viewer
 * asked for: `open` and `more` by id, and more `ancestors`.
 */
export function layOut(nodes, currentId, choices) {
  const line = lineTo(currentId, link(nodes));
  const onLine = new Set(line);
  const top = Math.min(line.length - 1, FIRST_ANCESTORS + choices.ancestors);
  const waiting = line.length ? [{ node: line[top], column: 0, levelsLeft: 0 }] : [];
  const boxes = [];
  let row = 0;

  while (waiting.length) {
    const box = { ...waiting.pop(), row };
    const { node } = box;
    const wanted = node && (choices.open.get(node.id) ?? (onLine.has(node) || undefined));
    box.open =
      node?.size > 0 &&
      (wanted ?? (node.size <= SMALL_BRANCH_RUNS || (node.children.length === 1 && box.levelsLeft > 0)));
    if (box.from) [box.joinsAt, box.from.lastRow] = [box.from.lastRow ?? row, row];
    boxes.push(box);
    if (!box.open) {
      row += 1;
      continue;
    }
    const room = FIRST_CHILDREN + (choices.more.get(node.id) ?? 0);
    // The newest child is always drawn, so that a growing tree is seen to grow.
    const isDrawn = (child, at) => at < room || at === node.children.length - 1 || onLine.has(child);
    const below = {
      from: box,
      column: box.column + 1,
      levelsLeft: wanted ? LINE_LEVELS : box.levelsLeft - 1,
    };
    const next = node.children.filter(isDrawn).map((child) => ({ ...below, node: child }));
    const hidden = node.children.filter((child, at) => !isDrawn(child, at));
    if (hidden.length) next.splice(room, 0, { ...below, hidden });
    waiting.push(...next.reverse());
  }
  return {
    boxes,
    rows: row,
    columns: 1 + Math.max(0, ...boxes.map((box) => box.column)),
    earlier: line.length - 1 - top,
  };
}
