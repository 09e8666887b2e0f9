"""The record that a rerun follows: a run's calls and the runs below it, from a ledger or an evidence file."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from attestream.approvals import ApprovalRecord, get_approvals
from attestream.transport.link import ignoring
from attestream.transport.reading import (
    Reader,
    RunRecord,
    as_python,
    attachments_of,
    collect,
    get_attachment,
    get_run,
    get_steps,
)
from attestream_contracts.api.queries import ListRuns
from attestream_contracts.chains.records import read_record
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.log.attachments import ATTACHABLE, SALT_BYTES
from attestream_contracts.log.data import Flag
from attestream_contracts.log.entry import Record
from attestream_contracts.log.erasure import covers
from attestream_contracts.proof.evidence import EvidenceFile, parse_manifest
from attestream_contracts.runs.approvals import approvals_in
from attestream_contracts.runs.fold import NOT_RUN, evolve_run
from attestream_contracts.runs.shown_steps import show_steps
from attestream_contracts.runs.views import StepView
from attestream_contracts.times import to_datetime

MAX_RUNS = 10_000

_NOT_IN_FILE = "its content is not in the evidence file; make one with --content and --attachments"


@dataclass(eq=False)
class RecordedCall:
    run: str
    fields: dict[str, Any]
    """As `steps` gives them."""
    gone: str | None = None
    """Why its content cannot be had."""
    within: "RecordedCall | None" = None
    """A call that was open all the while. That may have made this one, or have run beside it."""

    def __post_init__(self) -> None:
        self.number: int = self.fields["number"]
        self.name: str = self.fields["name"]
        self.kind: str = self.fields["kind"]
        self.ran: bool = self.fields["status"] not in NOT_RUN
        self.began, self.ended = _seconds(self.fields["time"]), _seconds(self.fields["updated_at"])

    def is_like(self, other: "RecordedCall") -> bool:
        """Whether both seem to be calls of one function."""
        return (self.name, self._parameters) == (other.name, other._parameters)

    @property
    def parallel_runs(self) -> list[str]:
        listed = self.fields.get("parallel_runs")
        return list(map(str, listed)) if isinstance(listed, list) else []

    @property
    def _parameters(self) -> set[str] | None:
        return set(given) if isinstance(given := self.fields.get("input"), dict) else None


@dataclass(eq=False)
class RecordedRun:
    view: RunRecord
    calls: list[RecordedCall]
    private: frozenset[str]
    """The fields that are private in any of its events."""
    step_times: dict[int, float]
    approvals: dict[str, ApprovalRecord] = field(default_factory=dict)
    """The requests that were not approved, by id."""
    children: list["RecordedRun"] = field(default_factory=list)
    """Spawned and continuing, oldest first."""
    within: RecordedCall | None = None
    """A call of its parent's that was open when it started."""

    @property
    def began(self) -> float:
        return _seconds(self.view.started_at)

    @property
    def ended(self) -> float:
        return _seconds(self.view.updated_at)

    def tree(self) -> list["RecordedRun"]:
        runs = [self]
        for run in runs:
            runs += run.children
        return runs


def _seconds(time: str) -> float:
    return to_datetime(time).timestamp()


def _recorded_run(view: RunRecord, steps: list[dict[str, Any]], gone: Mapping[int, str]) -> RecordedRun:
    calls = [
        RecordedCall(view.id, step, _why_erased(view, step) or gone.get(step["number"]) or _why_gone(step))
        for step in steps
        if step["kind"] != "note"
    ]
    _note_nesting(calls)
    private = {name for name, item in view.attachments.items() if not item.large}
    private |= {name for step in steps for name, item in step["attachments"].items() if not item.get("large")}
    times = {step["number"]: _seconds(step["time"]) for step in steps}
    return RecordedRun(view, calls, frozenset(private.intersection(ATTACHABLE)), times)


def _refused(approvals: list[ApprovalRecord]) -> dict[str, ApprovalRecord]:
    return {each.approval_id: each for each in approvals if each.state not in ("pending", "approved")}


def _why_erased(view: RunRecord, step: dict[str, Any]) -> str | None:
    # An erasure by age can end between a call's first entry, which has its input, and its last.
    lacks_input = view.erased and step["time"] <= view.erased.at and "input" not in step
    if view.erased and (lacks_input or covers(view.erased, step["seq"])):
        return f"its content was erased ({view.erased.reason})"
    return None


def _why_gone(step: dict[str, Any]) -> str | None:
    if Flag.CONTENT_LOST in step["flags"]:
        return "the ledger has lost its content"
    for name, item in step["attachments"].items():
        if name in ("input", "output", "error") and name not in step:
            return (
                f"its {name} was erased ({item['erased']['reason']})"
                if item.get("erased")
                else f"its {name} is gone"
            )
    return None


def _note_nesting(calls: list[RecordedCall]) -> None:
    """Of the calls before each, only the last to end, and the last of another function, can matter."""
    last: list[RecordedCall] = []
    for call in calls:
        around = [each for each in last if each.fields["seq"] > call.fields["seq"]]
        call.within = None if call.fields.get("parallel") else min(around, key=call.is_like, default=None)
        if call.ran:
            first, *others = sorted([*last, call], key=lambda each: -each.fields["seq"])
            last = [first, *[each for each in others if not each.is_like(first)][:1]]


def _later(one: RecordedCall, other: RecordedCall) -> RecordedCall:
    return one if one.ended >= other.ended else other


def _adopt(parent: RecordedRun, children: Iterable[RecordedRun]) -> None:
    parent.children = sorted(children, key=lambda child: child.began)
    calls = sorted((call for call in parent.calls if call.ran), key=lambda call: call.began)
    last_to_end = list(accumulate(calls, _later))
    parallel = {run for call in calls for run in call.parallel_runs}
    for child in parent.children:
        begun = bisect_right(calls, child.began, key=lambda call: call.began)
        if begun and last_to_end[begun - 1].ended > child.began and child.view.id not in parallel:
            child.within = last_to_end[begun - 1]


def _belongs_below(parent: RunRecord, child: Any) -> bool:
    """Spans have no call that the SDK could answer, and a continuation's rerun is not the continuation."""
    return child.chain.startswith("run/") and bool(parent.rerun_of or not child.rerun_of)


def _check_from_sdk(run_id: str, chain: str) -> None:
    if not chain.startswith("run/"):
        raise ValueError(f"run {quoted(run_id)} was made from spans, which hold no call that can be answered")


async def read_from_ledger(ask: Reader, run_id: str) -> RecordedRun:
    runs = [await _read_run(ask, run_id)]
    seen = {runs[0].view.id}
    for run in runs:
        listed = await collect(ask, ListRuns(parent=run.view.id), "runs", MAX_RUNS)
        below = [each.id for each in listed if each.id not in seen and _belongs_below(run.view, each)]
        seen.update(below)
        if len(seen) > MAX_RUNS:
            message = f"run {quoted(run_id)} has over {MAX_RUNS:,} runs below it; rerun one of those"
            raise Refused(Code.TOO_LARGE, message)
        _adopt(run, [await _read_run(ask, each) for each in below])
        runs += run.children
    return runs[0]


async def _read_run(ask: Reader, run_id: str) -> RecordedRun:
    view = await get_run(ask, run_id)
    _check_from_sdk(run_id, view.chain)
    steps = await get_steps(ask, run_id)
    for step in steps:
        for name, item in step["attachments"].items():
            if name not in step and not item.get("erased"):  # too large for its page
                with ignoring(Code.NOT_FOUND, Code.ERASED):
                    step[name] = await get_attachment(ask, item["digest"])
    run = _recorded_run(view, steps, {})
    if any("approval" in call.fields and not call.ran for call in run.calls):
        run.approvals = _refused(await get_approvals(ask, run_id, decided=True))
    return run


def read_from_evidence(evidence: EvidenceFile) -> RecordedRun:
    """Of a file that has been checked."""
    manifest = parse_manifest(evidence.manifest.partition("\n\n")[0])
    _check_from_sdk(manifest.run, manifest.runs[manifest.run])
    disclosed = ((evidence.content or {}) | evidence.attachments).items()
    content = {digest: bytes.fromhex(each.salt) + each.json.encode() for digest, each in disclosed if each}
    chains = defaultdict[str, list[Record[Any]]](list)
    for line in evidence.entries:
        record = read_record(line.encode(), content)
        chains[record.entry.subject].append(record)
    below = defaultdict[str | None, list[RecordedRun]](list)
    for run in _runs_of(chains, content):
        below[None if run.view.id == manifest.run else run.view.parent or ""].append(run)
    for run in (runs := below[None]):
        _adopt(run, (each for each in below[run.view.id] if _belongs_below(run.view, each.view)))
        runs += run.children
    return runs[0]


def _runs_of(chains: Mapping[str, list[Record[Any]]], content: Mapping[str, bytes]) -> Iterator[RecordedRun]:
    for subject, records in chains.items():
        if not subject.startswith("run/"):
            continue
        run, gone = None, {}
        steps: dict[int, StepView] = {}
        for record in records:
            run = evolve_run(run, record)
            show_steps(steps, [record])
            if record.entry.type == "run.step":
                digests = [record.notes.sealed, *(item.digest for item in record.notes.attachments.values())]
                if any(digest and digest not in content for digest in digests):
                    gone[record.notes.step] = _NOT_IN_FILE
        for step in steps.values():
            attached = ((name, content.get(item.digest)) for name, item in attachments_of(step).items())
            step |= {name: Raw(stored[SALT_BYTES:]) for name, stored in attached if stored}
        if run:
            view = replace(run.view(), contract={**run.contract, **(records[0].attached or {})})
            shown = as_python([*steps.values()], list[dict[str, Any]])
            recorded = _recorded_run(as_python(view, RunRecord), shown, gone)
            recorded.approvals = _refused(as_python([*approvals_in(records)], list[ApprovalRecord]))
            yield recorded
