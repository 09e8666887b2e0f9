// The ledger's vocabulary in plain words. A value that is newer than this file shows as it is.

const outcome = (label, tone, icon, meaning) => ({ label, tone, icon, meaning });

/** By stop reason, or by state for a run that has not stopped. No two tones share an icon. */
export const OUTCOMES = {
  running: outcome("Running", "active", "running", "The run has not stopped."),
  waiting: outcome("Waiting", "active", "hourglass", "It waits for a person to approve a call."),
  cancelling: outcome("Cancelling", "active", "hourglass", "It was asked to stop, and has not yet."),
  open: outcome("Open", "neutral", "open", "No ending was recorded, and no lease watches for one."),
  lost: outcome("Lost", "lost", "lost", "It fell silent, and never said how it ended."),
  completed: outcome("Completed", "good", "check", "The run came to its own end."),
  awaiting_input: outcome("Awaiting input", "short", "pause", "It stopped to wait for someone."),
  budget_exhausted: outcome("Out of budget", "short", "warning", "It used up its budget."),
  insufficient_grounding: outcome(
    "Too little grounding",
    "short",
    "warning",
    "It found too little evidence.",
  ),
  tool_blocked: outcome("Tool blocked", "short", "warning", "It needed a tool that it may not use."),
  policy_stop: outcome("Stopped by policy", "short", "warning", "A rule stopped it."),
  user_cancelled: outcome("Cancelled", "cancelled", "stop", "It was stopped on request."),
  error: outcome("Failed", "bad", "cross", "It ended with an error."),
  timed_out: outcome("Timed out", "bad", "clock", "It ran out of time."),
  unknown: outcome(
    "Unknown",
    "neutral",
    "question",
    "Its report fits no stop reason, and the ledger does not guess.",
  ),
};

const qualified = (word, meaning) => outcome(`Completed · ${word}`, "short", "warning", meaning);

/** What statistics count as `standings`: the outcomes, and those of their runs that the word alone would misstate. */
const STANDINGS = {
  ...OUTCOMES,
  conflicted: qualified("conflicted", "It came to its own end, but the record contradicts its report."),
  out_of_bounds: qualified("out of bounds", "It came to its own end, but broke its contract."),
  partial: qualified("partial", "It came to its own end, with only part of the work done."),
  unresolved: qualified("unresolved", "It came to its own end, but the work is not shown to be done."),
  incomplete: qualified("with gaps", "It came to its own end, but the record has failures or gaps."),
  failed_step: qualified("a step failed", "It came to its own end, but not every step succeeded."),
  closed: outcome("Closed as lost", "neutral", "lost", "It fell silent, and someone has closed it."),
};

export const NOT_TAKEN_UP = outcome(
  "Not taken up",
  "neutral",
  "hourglass",
  "No worker has shown a sign of life since this continuation was recorded.",
);

const BREACH = /^over_|_blocked$|_violated$|^unapproved_tool$|^leading_task$/;
export const isBreach = (flag) => BREACH.test(flag);

/** The same rule as the ledger's `standing_of`. Only what this calls `completed` is ever green. */
export function standingOf({ state, stop_reason, completion_claim, trace_status, has_failed_step, flags = [] }) {
  if (stop_reason !== "completed") return stop_reason === "lost" ? "closed" : (stop_reason ?? state);
  if (trace_status === "trace-conflicted") return "conflicted";
  if (flags.some(isBreach)) return "out_of_bounds";
  if (completion_claim !== "complete") return completion_claim;
  if (trace_status !== "trace-supported") return "incomplete";
  return has_failed_step ? "failed_step" : "completed";
}

export const outcomeNamed = (name) => STANDINGS[name] ?? outcome(name, "neutral", "question", "");
export const outcomeOf = (run) => (run.unattended ? NOT_TAKEN_UP : outcomeNamed(standingOf(run)));

/** The tones as groups of outcomes, in the order in which a chart stacks them. */
export const TONES = {
  good: "Completed",
  short: "Fell short",
  cancelled: "Cancelled",
  bad: "Failed",
  lost: "Lost",
  neutral: "Unknown, open or closed",
  active: "In progress",
};

/** Counts by standing, summed by tone. */
export function byTone(standings) {
  const sums = {};
  for (const [name, runs] of Object.entries(standings)) {
    const { tone } = outcomeNamed(name);
    sums[tone] = (sums[tone] ?? 0) + runs;
  }
  return sums;
}

export const CLAIMS = {
  complete: "The work is claimed to be done.",
  partial: "Only part of the work is done.",
  unresolved: "The work is not shown to be done.",
};

export const TRACE_STATUSES = {
  "trace-supported": "The record bears out the report.",
  "trace-incomplete": "The record has failures or gaps.",
  "trace-conflicted": "The record contradicts the report.",
};

export const STEP_STATUSES = {
  completed: outcome("Completed", "good", "check"),
  attempted: outcome("Attempted", "active", "running"),
  planned: outcome("Planned", "neutral", "open"),
  skipped: outcome("Skipped", "neutral", "skip"),
  failed: outcome("Failed", "bad", "cross"),
};

export const FLAGS = {
  over_max_steps: "A step ran after the budget of steps was used up.",
  over_max_tool_calls: "A tool ran after the budget of tool calls was used up.",
  over_max_depth: "The run is nested deeper than a run above it allows.",
  over_max_tokens: "More tokens were used than the budget of this run, or of one above it, allows.",
  over_max_cost: "More was spent than the budget of this run, or of one above it, allows.",
  tool_blocked: "A tool ran that the contract does not allow.",
  unapproved_tool: "A tool that needs a person ran without an approval of exactly that call.",
  model_blocked: "A model was used that the contract or the namespace does not allow.",
  read_only_violated: "A step changed something, although the run is read-only.",
  input_mode_violated: "The contract does not fit its input mode.",
  leading_task: "The task presumes its answer, although it was to be neutral.",
  claim_lowered: "The run claimed to be complete, and the ledger’s verdict is less.",
  events_dropped: "The producer dropped events, so the record has gaps.",
  late: "An event came after the stop. It does not change the outcome.",
  id_reused: "The run was given the id of an earlier run, and is recorded under a new one.",
  no_current_run: "A call was made outside any run, and is recorded as a run of its own.",
  settings_unknown: "A model was called before the producer knew which models the namespace blocks.",
  parent_absent: "The parent that this import names was not in the ledger.",
  parent_cycle: "Runs named each other as parents, and the tree is cut here.",
  time_zone_assumed: "A time had no zone, and was read as UTC.",
  content_lost: "An entry’s content is lost, although nobody erased it. The entry itself is whole.",
  evidence_unchecked: "The evidence is the word of an imported file. No observed message stands behind it.",
  evidence_backdated: "The message was recorded after the item was opened, but is dated before.",
};

export const flagMeaning = (flag) => FLAGS[flag] ?? flag;
