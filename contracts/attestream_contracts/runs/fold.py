"""The fold of a run. The ledger decides on it, and every projector and reader shows it."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec import UNSET
from msgspec.structs import astuple, replace
from rpds import HashTrieMap

from attestream_contracts.jsontext import given_text, without_nulls
from attestream_contracts.limits import MAX_INLINE_FIELD_BYTES
from attestream_contracts.log.data import Erased, Extension
from attestream_contracts.log.entry import Head, Record
from attestream_contracts.log.erasure import ContentErased, covers, erasure_of, furthest
from attestream_contracts.log.sealing import without_content
from attestream_contracts.runs import events, reuse
from attestream_contracts.runs.approval_rules import Gate, evolve_gate, pending_after
from attestream_contracts.runs.bounds import UNBOUNDED, narrowed
from attestream_contracts.runs.contract import contract_of
from attestream_contracts.runs.cost import Spent, priced, spent_on
from attestream_contracts.runs.views import (
    NULL,
    Reported,
    RunView,
    UsageTotals,
    to_dollars,
)

MAX_MODELS_OF_A_RUN = 100
"""Further models count in `usage`, and are not told apart."""
MAX_FOLLOWED_FAILURES = 100
"""Of a run's failed steps. With more at once, it has a failed step whatever updates follow."""
NOT_RUN: tuple[events.StepStatus, ...] = ("planned", "skipped")

_NO_USAGE = UsageTotals()
_EMPTY_GATE = Gate()
_OUTLINE = (
    *(
        "id",
        "chain",
        "role",
        "profile",
        "profile_at_start",
        "imported",
        "started_by",
        "rerun_of",
        "went_live",
    ),
    *("state", "started_at", "stopped_at", "updated_at", "last_seq", "alive_seq", "alive_at"),
    *("cancel", "asked", "pending", "stop_reason", "completion_claim", "trace_status", "flags", "unattended"),
    *("has_failed_step", "failing"),
)


class Step(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What an update of a step must know of it. Its content stays in the log."""

    number: int
    kind: events.StepKind = "note"
    status: events.StepStatus = "planned"
    ran: bool = False
    """It has had a status other than planned or skipped, so it counts against the budget."""
    called: bool = False
    """It has run as a tool, so it counts as a tool call too."""
    model: str | None = None
    mutates: bool = False
    usage: events.Usage | None = None
    provider: str | None = None
    price: events.Price | None = None
    replayed: bool = False


if TYPE_CHECKING:
    Steps = HashTrieMap[str, Step]
else:
    Steps = Any  # the class takes no subscript at run time


class Stop(NamedTuple):
    head: Head
    key: tuple[str, str]
    """Its `source` and `id`."""


class Run(RunView, kw_only=True, omit_defaults=True):
    """What readers see of a run, and all else that the fold and the decisions must remember."""

    terms: events.RunStarted = events.RunStarted()
    """`contract`, typed, without its input, task and context, and narrowed by `imposed`."""
    imported: bool = False
    started_by: str = ""
    """The `authid` of its start."""
    mark: str = ""
    """What tells it from a later run that was given the same id."""
    foreign: tuple[str, ...] = ()
    """The content that it inherited or was told from runs that others started. A projection sets it."""
    private: tuple[str, ...] | None = None
    private_from: str | None = None
    """While `private` is None: the nearest run above whose private fields its start could not note."""
    unseen_ancestor: str | None = None
    awaits_bounds: bool = False
    """A run above it had not started, so `imposed` may not be all."""
    last_seq: int = 0
    alive_seq: int = 0
    """Its last sign of life. A cancel request, or an event of a user's own, is none."""
    alive_at: str = ""
    lost_at: str = ""
    """When it was marked lost, unless it has shown life since."""
    asked: events.CancelRequest | None = None
    """The first request on its own chain. `cancel` can also be an ancestor's, which its stop named."""
    stop: Stop | None = None
    stop_seq: int = 0
    never_came: tuple[events.Missing, ...] = ()
    """The part of `missing` that is the ledger's, and so is no content."""
    awaited: tuple[events.Missing, ...] = ()
    steps_run: int = 0
    tool_calls_run: int = 0
    failing: tuple[int, ...] = ()
    """The numbers of its steps that stand as failed, or only 0 once they have been too many."""
    model_that_ran: str | None = None
    costs: dict[str, int] = {}
    """In cost units, by model, and under "" for the whole run."""
    tally: dict[str, int] = {}
    """How many steps have each kind and status, such as `tool failed`."""
    steps: Steps = None  # type: ignore[assignment]
    """By `step_id`: at least those that the next entries update. With None, steps are not counted."""
    pending: tuple[str, ...] = ()
    """The ids of its requests for approval that await a decision."""
    gate: Gate | None = None
    """Only the ledger keeps one."""

    @property
    def spawned_by(self) -> str | None:
        link = self.terms.parent
        return link.run if link and link.relation == "spawned" else None

    def view(self) -> RunView:
        return RunView(**{name: getattr(self, name) for name in RunView.__struct_fields__})


def evolve_run(run: Run | None, record: Record[events.RunNotes]) -> Run | None:
    """The run after one more entry of its chain. A run that is given is changed in place."""
    event, entry = record.event, record.entry
    if run is None:
        return _started(record, event) if isinstance(event, events.RunStarted) else None
    run.last_seq = entry.seq
    match event:
        case events.RunStep():
            _step(run, record, event)
        case events.RunApprovalRequested() | events.RunApprovalWithdrawn():
            _show_life(run, record)
            _follow_approvals(run, record)
        case events.RunApprovalDecided():
            _follow_approvals(run, record)
            return run
        case events.RunAlive():
            _show_life(run, record)
        case events.RunGap():
            _show_life(run, record)
            run.events_dropped += event.count
        case events.RunCancelRequested():
            run.asked = run.asked or cancel_request(record, event)
            run.cancel = run.cancel or run.asked
            run.state = "cancelling" if run.state in ("running", "waiting") else run.state
            _follow_approvals(run, record)
        case events.RunStopped() if record.notes.outcome and not run.stopped_at:
            _stop(run, record, event, record.notes.outcome)
            _follow_approvals(run, record)
        case events.RunLost() if not run.stopped_at:
            run.state, run.updated_at, run.unattended = "lost", run.alive_at, UNSET
            run.lost_at = run.lost_at or entry.time
            return run
        case ContentErased() if erased := erasure_of(record):
            erase_run(run, erased)
            return run
        case _:
            return run
    run.updated_at = run.alive_at if run.state == "lost" or run.stop_reason == "lost" else entry.time
    run.labels = _with_trace(run.labels, record.notes)
    if record.notes.flags:
        run.flags = union(run.flags, record.notes.flags)
    return run


def evolve_outline(run: Run | None, records: Iterable[Record[Any]]) -> Run | None:
    """For a reader that follows only how runs begin and end: the run without its content and its steps."""
    for record in records:
        run = evolve_run(run, record)
        if run and type(record.event) in (events.RunStarted, events.RunStopped):
            terms = events.RunStarted(parent=run.terms.parent, lease_s=run.terms.lease_s)
            run = Run(terms=terms, **{name: getattr(run, name) for name in _OUTLINE})
    return run


def check_decided(run: Run | None, record: Record[events.RunNotes]) -> None:
    """Raise `ValueError` for an entry that the ledger would have refused, or that lacks its verdict."""
    match record.event:
        case events.RunStep() if run:
            if (record.notes.step or 0) < 1:
                raise ValueError("the step has no number")
        case None | Extension() | ContentErased():
            pass
        case events.RunStarted():
            if run:
                raise ValueError("the run has already started")
        case _ if run is None:
            raise ValueError("the run has not started")
        case events.RunStopped() if record.notes.outcome is None or run.stopped_at:
            raise ValueError("the stop has no outcome, or is not the first")


def cancel_request(record: Record, event: events.RunCancelRequested) -> events.CancelRequest:
    return events.CancelRequest(
        record.entry.seq, record.entry.time, event.by, event.via, event.reason, event.origin
    )


def _with_trace(labels: dict[str, str], notes: events.RunNotes) -> dict[str, str]:
    return labels | {"trace_id": notes.trace_id} if notes.trace_id and "trace_id" not in labels else labels


def union(flags: tuple[str, ...], more: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(flags + more))


def _started(record: Record[events.RunNotes], event: events.RunStarted) -> Run:
    entry, notes = record.entry, record.notes
    fields = record.fields() | notes.inherited
    contract = contract_of(fields, notes.attachments, None if notes.inherited else event)
    terms, awaited = narrowed(contract.terms, notes.imposed), list[events.Missing]()
    if expects := terms.expects:
        awaited += (
            events.Missing(name, "step", "expected, and never recorded") for name in expects.steps or ()
        )
        awaited += (
            events.Missing(name, "tool", "expected, and never called") for name in expects.tools or ()
        )
    inherited = notes.inherited.keys() | {name for name, item in notes.attachments.items() if item.inherited}
    relation = (terms.parent.relation or "continues") if terms.parent else None
    return Run(
        id=entry.subject.partition("/")[2],
        chain=entry.subject,
        state="open" if contract.imported else "running",
        started_at=entry.time,
        updated_at=entry.time,
        role=terms.role,
        model=terms.model,
        profile=terms.profile,
        labels=_with_trace(terms.labels or {}, notes),
        parent=terms.parent.run if terms.parent else None,
        relation=relation,
        unattended=(relation == "continues" and not contract.imported) or UNSET,
        rerun_of=None if entry.format == 1 else terms.rerun_of,
        contract=contract.fields,
        inherited=tuple(sorted(inherited.difference(notes.overridden))),
        overridden=tuple(sorted(notes.overridden)),
        carried=notes.carried,
        depth_left=notes.depth_left,
        imposed=notes.imposed,
        profile_at_start=notes.profile,
        attachments=contract.attachments,
        flags=notes.flags,
        terms=replace(terms, input=UNSET, task=UNSET, context=UNSET, labels=None),
        imported=contract.imported,
        started_by=entry.authid,
        mark=reuse.mark_in(entry.id, reuse.RUN),
        private=_private_in_format_1(notes) if entry.format == 1 else notes.private,
        private_from=terms.parent.run if entry.format == 1 and terms.parent else notes.unseen_ancestor,
        unseen_ancestor=notes.unseen_ancestor,
        awaits_bounds=notes.unseen_ancestor is not None and not contract.imported,
        last_seq=entry.seq,
        alive_seq=entry.seq,
        alive_at=entry.time,
        awaited=tuple(dict.fromkeys(awaited)),
        steps=HashTrieMap(),
        gate=_EMPTY_GATE,
    )


def _private_in_format_1(notes: events.RunNotes) -> tuple[str, ...] | None:
    """That format does not list them, but a small field was attached for no other reason."""
    small = (name for name, item in notes.attachments.items() if item.size <= MAX_INLINE_FIELD_BYTES)
    return tuple(small) or None


def _show_life(run: Run, record: Record[events.RunNotes]) -> None:
    run.alive_seq, run.alive_at, run.unattended = run.last_seq, record.entry.time, UNSET
    if run.state == "lost":
        run.state, run.lost_at = "cancelling" if run.cancel else "running", ""


def _step(run: Run, record: Record[events.RunNotes], event: events.RunStep) -> None:
    _show_life(run, record)
    if run.awaits_bounds and (imposed := record.notes.imposed):
        run.awaits_bounds, run.terms = False, narrowed(run.terms, imposed)
        run.imposed = None if imposed == UNBOUNDED else imposed
    if run.rerun_of and not record.notes.replayed:
        kind, status = kind_and_status(event, record.notes)
        run.went_live |= kind != "note" and status not in NOT_RUN
    if (failed := (event.status or record.notes.status) == "failed") or run.failing:
        _follow_failure(run, record.notes.step or 0, failed)
    if run.steps is not None:
        _count_step(run, event, record.notes)
    if record.notes.approval:
        _follow_approvals(run, record)


def _follow_failure(run: Run, number: int, failed: bool) -> None:
    """It needs no steps, so an outline can tell as well."""
    if failed == (number in run.failing) or 0 in run.failing:
        return
    if failed:
        run.failing = (*run.failing, number) if len(run.failing) < MAX_FOLLOWED_FAILURES else (0,)
    else:
        run.failing = tuple(each for each in run.failing if each != number)
    run.has_failed_step = bool(run.failing) or UNSET


def _follow_approvals(run: Run, record: Record[events.RunNotes]) -> None:
    run.gate, run.pending = run.gate and evolve_gate(run.gate, record), pending_after(run.pending, record)
    if run.state in ("running", "waiting"):
        run.state = "waiting" if run.pending else "running"
    if lowered := record.notes.outcome:
        run.stop_reason, run.completion_claim, run.trace_status = astuple(lowered)


def _stop(
    run: Run, record: Record[events.RunNotes], event: events.RunStopped, outcome: events.Outcome
) -> None:
    entry, notes = record.entry, record.notes
    run.stop, run.unattended = Stop(record.head, (entry.source, entry.id)), UNSET
    run.state, run.stopped_at, run.profile_at_stop = "stopped", entry.time, notes.profile
    run.stop_reason, run.completion_claim, run.trace_status = astuple(outcome)
    run.error_type, said = notes.error_type, notes.summary
    if said is None and (summary := given_text(event.summary)) is not None:
        said = summary.strip()
    if outcome.stop_reason == "lost":  # someone else has closed it, and the run has reported nothing
        run.closing_note = said
    else:
        run.reported, run.summary = Reported(event.reason, event.claim), said
    run.result = NULL if event.result is UNSET else event.result.copy()
    run.missing, run.never_came, run.stop_seq = _missing(event, notes.missing), notes.missing, entry.seq
    run.cancel = run.cancel or notes.cancel
    run.attachments = run.attachments | {
        name: item for name, item in notes.attachments.items() if name in ("summary", "result")
    }


def erase_run(run: Run, erased: Erased) -> None:
    """The result is the same whether or not the fold had the content."""
    run.erased, bare = furthest(run.erased or None, erased), without_content(run)
    run.contract, run.carried = without_nulls(bare.contract), bare.carried
    if run.stop_seq and covers(erased, run.stop_seq):
        run.reported, run.summary, run.result, run.missing = bare.reported, None, NULL, run.never_came
        run.closing_note = None
    if run.asked and covers(erased, run.asked.seq):
        run.asked = bare.asked
    if run.cancel and (run.cancel.origin or covers(erased, run.cancel.seq)):  # an ancestor's seq is not ours
        run.cancel = bare.cancel


def _missing(event: events.RunStopped, never_came: tuple[events.Missing, ...]) -> tuple[events.Missing, ...]:
    """What the producer listed, then what else the ledger missed."""
    listed = (events.Missing(item) if isinstance(item, str) else item for item in event.missing or ())
    reported = [replace(item, kind="tool") if item.kind == "toolCall" else item for item in listed]
    named = {(item.kind, item.label) for item in reported}
    return (*reported, *(item for item in never_came if (item.kind, item.label) not in named))


def earlier_step(run: Run, event: events.RunStep) -> Step | None:
    return run.steps.get(event.step_id) if event.step_id else None


def kind_and_status(
    event: events.RunStep, notes: events.RunNotes
) -> tuple[events.StepKind, events.StepStatus]:
    return event.kind or notes.kind or "note", event.status or notes.status or "completed"


def changes_price(event: events.RunStep) -> bool:
    return bool(event.usage or event.model or event.provider)


def merged_step(before: Step, event: events.RunStep, notes: events.RunNotes) -> Step:
    """The step with this entry applied. What an update leaves out still holds."""
    kind, status = kind_and_status(event, notes)
    runs = status not in NOT_RUN
    put_off = status == "planned" and before.status == "attempted"  # as by a pause for input
    return Step(
        notes.step or before.number,
        kind,
        status,
        (before.ran and not put_off) or runs,
        (before.called and not put_off) or (runs and kind == "tool"),
        event.model or before.model,
        before.mutates if event.mutates is None else event.mutates,
        before.usage if event.usage is None else notes.usage or event.usage,
        event.provider or before.provider,
        notes.price if changes_price(event) else before.price,
        notes.replayed,
    )


def _count_step(run: Run, event: events.RunStep, notes: events.RunNotes) -> None:
    """A step counts once: what it reports now takes the place of what it reported before."""
    earlier = earlier_step(run, event)
    before = earlier or Step(run.step_count + 1)
    step = merged_step(before, event, notes)
    if earlier:
        _add_up(run, earlier, -1)
    _add_up(run, step, 1)
    if event.step_id:
        run.steps = run.steps.insert(event.step_id, step)
    if step.number > run.step_count:
        run.step_count = step.number
    run.steps_run += step.ran - before.ran
    run.tool_calls_run += step.called - before.called
    if step.ran and step.model and not run.stopped_at:
        run.model_that_ran = step.model
    if step.ran and run.awaited:
        met = (event.name, "step"), (event.name, step.kind)
        run.awaited = tuple(item for item in run.awaited if (item.label, item.kind) not in met)


def _add_up(run: Run, step: Step, sign: int) -> None:
    counted = f"{step.kind} {step.status}"
    run.tally = {**run.tally, counted: run.tally.get(counted, 0) + sign}
    runs, spent = step.status not in NOT_RUN and not step.replayed, None
    if (is_call := runs and step.kind == "model") or step.usage:
        spent = spent_on(priced(step.usage, step.price), is_call)
        run.usage = _plus(run, "", run.usage, spent, sign)
    if runs and (model := step.model):
        run.model = run.model or model  # where the contract names none, the first that really ran
        by_model = run.usage_by_model
        if model in by_model or len(by_model) < MAX_MODELS_OF_A_RUN:
            used = _plus(run, model, by_model.get(model, _NO_USAGE), spent, sign)
            run.usage_by_model = {**by_model, model: used}


def _plus(run: Run, model: str, totals: UsageTotals, spent: Spent | None, sign: int) -> UsageTotals:
    if spent is None:
        return totals
    cost = totals.cost_usd
    if spent.cost_units:
        run.costs = {**run.costs, model: run.costs.get(model, 0) + sign * spent.cost_units}
        cost = to_dollars(run.costs[model])
    return UsageTotals(
        totals.input_tokens + sign * spent.input_tokens,
        totals.output_tokens + sign * spent.output_tokens,
        totals.cached_tokens + sign * spent.cached_tokens,
        totals.reasoning_tokens + sign * spent.reasoning_tokens,
        cost,
        totals.unpriced_calls + sign * spent.unpriced_calls,
    )
