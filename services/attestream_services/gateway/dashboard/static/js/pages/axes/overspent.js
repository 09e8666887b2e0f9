// An axis knows each run by its own chain. So it is told here of budgets that a tree of runs overspent together.

import { tokensOf } from "../../format.js";
import { changesOf } from "../../live.js";
import { useQuery } from "../../query.js";
import { standingOf } from "../../words.js";

const OF_A_TREE = ["over_max_tokens", "over_max_cost"];

function overspentAlone({ contract, imposed, usage }) {
  const passed = (limits) =>
    tokensOf(usage) > (limits?.max_tokens ?? Infinity) || usage.cost_usd > (limits?.max_cost_usd ?? Infinity);
  return passed(contract.budget) || passed(imposed);
}

/** The profile's completed runs that overspent only together with those below them. */
export function useOverspent(profile) {
  async function read(api) {
    const { runs } = await api.all(["runs"], ["runs"], { profile, stop_reason: "completed", flag: OF_A_TREE });
    return runs.filter((run) => !overspentAlone(run) && (!run.rerun_of || run.went_live));
  }
  return useQuery(read, [profile], { on: changesOf("lineage"), restMs: 2000 });
}

function recounted(runs, overspent) {
  const standings = { ...runs.standings };
  for (const run of overspent) {
    const alone = standingOf({ ...run, flags: run.flags.filter((flag) => !OF_A_TREE.includes(flag)) });
    if (!standings[alone]) continue; // the axis has not seen its stop yet
    if (--standings[alone] === 0) delete standings[alone];
    standings[standingOf(run)] = (standings[standingOf(run)] ?? 0) + 1;
  }
  return { ...runs, standings, overspent };
}

/** The trajectory, with each of these runs counted as it really stands under the value that it saw. */
export function withOverspent({ changes, runs_before }, overspent) {
  const seqs = changes.filter(({ runs }) => runs?.total > 0).map(({ seq }) => seq);
  const seenBy = (run) => seqs.reduce((last, seq) => (seq <= run.profile_at_start?.seq ? Math.max(last, seq) : last), 0);
  const bySeq = Map.groupBy(overspent, seenBy);
  const under = (seq, runs) => runs && recounted(runs, bySeq.get(seq) ?? []);
  return {
    changes: changes.map((change) => ({ ...change, runs: under(change.seq, change.runs) })),
    runs_before: under(0, runs_before),
  };
}
