// The runs below one, as far as they bear on what can be done with it.

import { changesOf } from "../../live.js";
import { useQuery } from "../../query.js";

const MAX_CHILDREN = 100;
const UNASKED = ["running", "waiting", "lost"];

/** Spawned at any depth, also through runs that have stopped. Nodes come after their parents. */
function spawnedBelow(id, nodes) {
  const below = new Map([[id, null]]);
  for (const node of nodes) if (node.relation === "spawned" && below.has(node.parent)) below.set(node.id, node);
  return [...below.values()].slice(1);
}

/** Of a stopped run: the runs that continue it, and those that it spawned and that a cancel would reach. */
export async function readRelatives(api, run, params) {
  if (run.state !== "stopped") return { continuations: [], unfinished: [] };
  const { runs, next } = await api.get(["runs"], { parent: run.id, limit: MAX_CHILDREN, ...params });
  const spawns = next || runs.some((child) => child.relation === "spawned");
  const nodes = spawns ? (await api.get(["runs", run.id, "lineage"])).nodes : runs;
  return {
    continuations: nodes.filter((node) => node.parent === run.id && node.relation === "continues"),
    unfinished: spawnedBelow(run.id, nodes).filter((node) => UNASKED.includes(node.state)),
  };
}

export function useRelatives(run) {
  const options = { on: changesOf("lineage"), restMs: 1000 };
  const { data } = useQuery((api) => readRelatives(api, run), [run.id, run.state], options);
  return data ?? { continuations: [], unfinished: [] };
}
