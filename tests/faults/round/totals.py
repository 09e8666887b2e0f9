"""A part's one line of totals, and the sum of such lines."""

from collections import Counter

from tests.faults.round.schedule import KINDS

DONE = (
    "events",
    "erasures",
    "approvals",
    "revocations",
    "signing_keys",
    "nats_keys",
    "certificates",
    "upgrades",
)
COUNTS = ("faults", *KINDS, *DONE, "seconds")


def _written(counts):
    return " ".join(f"{name}={counts[name]}" for name in COUNTS)


def line_of(played, *, seed, commit, seconds, verdict):
    counts = Counter(fault.kind for fault in played.faults) + played.done
    counts.update(faults=len(played.faults), seconds=round(seconds))
    return f"seed={seed} commit={commit} {_written(counts)} verdict={verdict}"


def add_up(lines):
    """The sum of the parts that passed, each seed once, and whether none failed."""
    parts = [dict(word.split("=") for word in line.split()) for line in lines if line.startswith("seed=")]
    passed = {part["seed"]: part for part in parts if part["verdict"] == "PASSED"}.values()
    counts = {name: sum(int(part[name]) for part in passed) for name in COUNTS}
    failed = sum(part["verdict"] != "PASSED" for part in parts)
    return f"passed={len(passed)} failed={failed} {_written(counts)}", bool(passed) and not failed
