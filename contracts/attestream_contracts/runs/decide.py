"""What the ledger makes of each run event. It refuses only what cannot be true, and flags the rest."""

from collections.abc import Generator, Iterable

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import is_null, text_of, value_of
from attestream_contracts.log.data import NO_NOTES, Data, Flag, NamespaceSettings, Notes, Pin
from attestream_contracts.log.kind import Facts, Found, Need, Submission, check_ids
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs import approval_rules as approvals
from attestream_contracts.runs import contract as contracts
from attestream_contracts.runs import events, reuse
from attestream_contracts.runs import outcome as outcomes
from attestream_contracts.runs.bounds import UNBOUNDED, bounds_of, narrowed, narrowest, overspent
from attestream_contracts.runs.cost import price_call, priced, spent_in, spent_on
from attestream_contracts.runs.failures import error_type_in, error_type_of_stop
from attestream_contracts.runs.fold import NOT_RUN, Run, Step, changes_price, earlier_step, merged_step
from attestream_contracts.runs.usage import recounted
from attestream_contracts.text import smart_truncate

MAX_CANCEL_LEVELS = 64

PRODUCERS_FLAGS = (Flag.NO_CURRENT_RUN, Flag.SETTINGS_UNKNOWN)
"""What only a producer can know. It lists them in an event's `flagged`."""
MAX_UNSETTLED_LEVELS = 64
"""Runs in a line that each started before the one above, through which bounds are still looked for."""

MAX_CARRIED_RUNS = 8
MAX_CARRIED_TASK_CHARS = 320
MAX_CARRIED_SUMMARY_CHARS = 700

_TRUE = msgspec.Raw(b"true")


class Relatives(msgspec.Struct, frozen=True):
    parent: Run | None = None
    unseen_ancestor: str | None = None
    """The first run above this one that has not started. If that is this very run, it closes a cycle."""
    profile: Pin | None = None
    ancestors_cancel: events.CancelRequest | None = None
    imposed: events.Bounds = UNBOUNDED


def check_run_ids(sent: Submission) -> None:
    if isinstance(start := sent.event, events.RunStarted):
        parent = start.parent.run if start.parent else None
        check_ids(sent.type, {"parent.run": parent, "profile": start.profile, "rerun_of": start.rerun_of})
    elif isinstance(sent.event, events.RunApprovalRequested):
        check_ids(sent.type, {"approval_id": sent.event.approval_id})


def repeated_ending(run: Run | None, sent: Submission) -> tuple[str, str] | None:
    """A run stops once and a request is decided once, so an event with another id may still be a repeat."""
    if isinstance(decision := sent.event, events.RunApprovalDecided) and run and run.gate:
        request = run.gate.requests.get(decision.approval_id)
        return request.decided_in if request else None
    if run and run.stop and isinstance(sent.event, events.RunStopped):
        return run.stop.key if reuse.mark_in(sent.id, reuse.RUN) in ("", run.mark) else None
    return None


def decide_run(run: Run | None, sent: Submission, facts: Facts) -> Notes:
    if run and reuse.RUN in sent.id:
        reuse.check_mark(sent.id, reuse.RUN, run.id, run.mark)
    if run and isinstance(sent.event, events.RunAnnotated):
        return NO_NOTES  # it is never late
    notes = _decide(run, sent, facts)
    if "flagged" in sent.inline and isinstance(named := value_of(sent.inline["flagged"]), list):
        return replace(notes, flags=notes.flags + tuple(flag for flag in PRODUCERS_FLAGS if flag in named))
    return notes


def _decide(run: Run | None, sent: Submission, facts: Facts) -> events.RunNotes:
    if run and isinstance(sent.event, events.RunStep):
        notes = _priced(run, sent, sent.event, _step(run, sent, sent.event, facts), facts)
        has_failed = (sent.event.status or notes.status) == "failed"
        return replace(notes, error_type=error_type_in(sent.inline)) if has_failed else notes
    named = f"run {quoted(sent.chain.id)}"
    if isinstance(sent.event, events.RunStarted):
        if run:
            raise Refused(Code.RUN_ALREADY_STARTED, f"{named} has already started; give a new run a new id")
        return _start(sent, sent.event, facts.settings, facts.gathered)
    if run is None:
        raise Refused(Code.RUN_NOT_STARTED, f"{named} has not started; send its run.started, then this again")
    match sent.event:
        case events.RunStopped() if run.stop:
            raise Refused(
                Code.RUN_ALREADY_STOPPED,
                f"{named} has already stopped ({run.stop_reason}), and a stop is final; "
                "start a continuation to record more",
            )
        case events.RunStopped() as event:
            notes = _stop(run, event, bool(sent.attachments.keys() & {"summary", "result"}), facts.gathered)
            return replace(notes, error_type=error_type_of_stop(notes.outcome, sent.inline))
        case events.RunLost(seen) if run.stop or run.imported or seen != run.last_seq:
            raise Refused(
                Code.RUN_NOT_LOST, f"{named} is not lost: it has moved on from entry {seen}, or has no lease"
            )
        case events.RunLost() if run.pending:
            raise Refused(Code.RUN_NOT_LOST, f"{named} is not lost: it waits for an approval")
        case events.RunApprovalRequested() | events.RunApprovalDecided() | events.RunApprovalWithdrawn():
            return _on_approval(run, sent.event, facts)
        case events.RunCancelRequested():
            return events.RunNotes(flags=(Flag.LATE,) if run.stop else (), withdraws=run.pending)
        case events.RunGap():
            return events.RunNotes(
                flags=(Flag.LATE, Flag.EVENTS_DROPPED) if run.stop else (Flag.EVENTS_DROPPED,)
            )
    return events.RunNotes(flags=(Flag.LATE,) if run.stop else ())


def _on_approval(run: Run, event: Data, facts: Facts) -> events.RunNotes:
    assert run.gate, "the ledger's fold keeps one"
    notes = events.RunNotes()
    match event:
        case events.RunApprovalRequested():
            is_over = bool(run.stop or run.asked)
            notes = approvals.decide_request(run.gate, event, run.terms.tools, len(run.pending), is_over)
        case events.RunApprovalDecided():
            approvals.check_decision(run.gate, event, run.erased or None, facts.now)
            return notes
        case events.RunApprovalWithdrawn():
            notes = approvals.decide_withdrawal(run.gate, event)
    return replace(notes, flags=(Flag.LATE,)) if run.stop and not notes.withdraws else notes


def _start(
    sent: Submission, event: events.RunStarted, settings: NamespaceSettings, kin: Relatives
) -> events.RunNotes:
    if kin.parent:
        reuse.check_mark(sent.id, reuse.PARENT, kin.parent.id, kin.parent.mark)
    contract = own = contracts.contract_of(sent.inline, sent.attachments, event)
    notes = _descend(sent.chain.id, own, event.parent, kin) if event.parent else events.RunNotes()
    if notes.inherited or notes.attachments:
        contract = contracts.contract_of(sent.inline | notes.inherited, sent.attachments | notes.attachments)
    # An inherited budget must not hand a continuation back the levels that its line has used.
    depth_left = contracts.depth_left_for(event, kin.parent.depth_left if kin.parent else None)
    notes = replace(notes, profile=kin.profile, depth_left=depth_left, private=sent.private)
    if kin.imposed != UNBOUNDED:
        notes = replace(notes, imposed=kin.imposed)
        contract = replace(contract, terms=narrowed(contract.terms, kin.imposed))
    if reuse.is_substitute(sent.chain.id, reuse.mark_in(sent.id, reuse.RUN)):
        notes = replace(notes, flags=(*notes.flags, Flag.ID_REUSED))
    return _flagged(notes, contracts.start_breaches(contract, depth_left, settings), settings)


def _descend(run_id: str, own: contracts.Contract, link: events.Parent, kin: Relatives) -> events.RunNotes:
    if kin.unseen_ancestor == run_id:
        raise Refused(
            Code.PARENT_CYCLE,
            f"run {quoted(run_id)} would be its own ancestor through {quoted(link.run)}; name another parent",
        )
    parent = kin.parent
    notes = events.RunNotes(unseen_ancestor=kin.unseen_ancestor)
    if own.imported and parent is None:
        return replace(notes, flags=(Flag.PARENT_ABSENT,))
    if link.relation == "spawned":
        return notes
    if parent is None or parent.stop is None:
        if own.imported:
            return notes
        raise Refused(
            Code.PARENT_NOT_STOPPED,
            f"run {quoted(link.run)} has not {'stopped' if parent else 'started'}, so it cannot continue; "
            "send this again after its stop, or set parent.relation to 'spawned'",
        )
    if not own.imported:
        offered = contracts.Contract(parent.contract, parent.attachments, parent.terms)
        notes = replace(contracts.inherit(own, offered, parent.model_that_ran), carried=_carried_from(parent))
    return replace(
        notes, parent=Pin(f"run/{link.run}", *parent.stop.head), unseen_ancestor=kin.unseen_ancestor
    )


def _carried_from(parent: Run) -> tuple[events.Carried, ...]:
    """What a continuation is told: what its parent was told, and how the parent ended."""
    assert parent.stop_reason
    assert parent.completion_claim
    task = parent.contract.get("task")
    ending = events.Carried(
        parent.id,
        parent.stop_reason,
        parent.completion_claim,
        None if task is None else smart_truncate(text_of(task), MAX_CARRIED_TASK_CHARS),
        parent.summary and smart_truncate(parent.summary, MAX_CARRIED_SUMMARY_CHARS),
    )
    return (*parent.carried, ending)[-MAX_CARRIED_RUNS:]


def _step(run: Run, sent: Submission, event: events.RunStep, facts: Facts) -> events.RunNotes:
    earlier, terms, settings = earlier_step(run, event), run.terms, facts.settings
    notes = events.RunNotes(flags=(Flag.LATE,) if run.stop else (), step=run.step_count + 1)
    if earlier:
        # An update that is silent about the status must not turn a failure into a success.
        status = earlier.status if not event.status and earlier.status in ("failed", "skipped") else None
        notes = replace(notes, step=earlier.number, kind=None if event.kind else earlier.kind, status=status)
    if run.rerun_of and ((earlier and earlier.replayed) or sent.inline.get("replayed") == _TRUE):
        notes = replace(notes, replayed=True)
    if kin := facts.gathered:
        terms = narrowed(terms, kin.imposed)
        notes = notes if kin.unseen_ancestor else replace(notes, imposed=kin.imposed)
    if not (
        contracts.has_bounds(terms, settings) or event.approval is not UNSET or (run.gate and run.gate.steps)
    ):
        return notes
    before = earlier or Step(run.step_count + 1)
    step = merged_step(before, event, notes)
    if run.gate and not step.replayed:
        move = approvals.Move(step.kind == "tool", before.status, step.status)
        use = approvals.judge_step(run.gate, sent, event, move, terms.tools, facts.same_input)
        if use and use.fault and event.only_if_approved:
            message = (
                f"tool {quoted(event.name)} must not run ({use.fault}); request an approval of this call"
            )
            raise Refused(Code.NOT_APPROVED, message)
        notes = _with_use(run, notes, use) if use else notes
    if step.status in NOT_RUN:
        return notes
    call = contracts.Call(event.name, step.kind, step.model, step.mutates, run.steps_run, run.tool_calls_run)
    # A step meets each budget once, when it is first counted against it.
    counted = {Flag.OVER_MAX_STEPS: before.ran, Flag.OVER_MAX_TOOL_CALLS: before.called}
    breaches = contracts.step_breaches(terms, call, settings)
    return _flagged(notes, (breach for breach in breaches if not counted.get(breach.flag)), settings)


def _with_use(run: Run, notes: events.RunNotes, use: events.ApprovalUse) -> events.RunNotes:
    """Holding a step back until after the stop does not save the verdict."""
    notes = replace(
        notes, approval=use, flags=(*notes.flags, Flag.UNAPPROVED_TOOL) if use.fault else notes.flags
    )
    if not (use.fault and run.stop_reason and run.completion_claim):
        return notes
    evidence = outcomes.Evidence(tool_unapproved=True)
    claim = outcomes.reconcile(run.completion_claim, run.stop_reason, evidence)
    lowered = () if claim == run.completion_claim else (Flag.CLAIM_LOWERED,)
    outcome = events.Outcome(run.stop_reason, claim, outcomes.trace_status(claim, run.stop_reason, evidence))
    return replace(notes, outcome=outcome, flags=notes.flags + lowered)


def _priced(
    run: Run, sent: Submission, event: events.RunStep, notes: events.RunNotes, facts: Facts
) -> events.RunNotes:
    """An update that brings the usage, the model or the provider prices the step anew."""
    if not changes_price(event):
        return notes
    if event.usage and (counted := recounted(event.usage, sent.inline["usage"])):
        notes = replace(notes, usage=counted)
    step = merged_step(before := earlier_step(run, event) or Step(0), event, notes)
    model = step.model or (run.terms.model if step.kind == "model" else None)
    price = price_call(step.usage, [model], step.provider, sent.time, facts)
    notes = replace(notes, price=price) if price else notes
    imposed = notes.imposed or run.imposed
    if event.usage and (run.terms.budget or imposed):
        # Only this chain can be counted here. Readers are shown the flag of a tree that overspends together.
        used = spent_in(run.usage).plus(spent_on(priced(before.usage, before.price), False), -1)
        used = used.plus(spent_on(priced(step.usage, price), False))
        return _flagged(
            notes, overspent(narrowest(bounds_of(run.terms), imposed), used.totals()), facts.settings
        )
    return notes


def _flagged(
    notes: events.RunNotes, breaches: Iterable[contracts.Breach], settings: NamespaceSettings
) -> events.RunNotes:
    flags = tuple(dict.fromkeys(breach.flag for breach in breaches))
    if not flags:
        return notes
    rests_on_settings = Flag.MODEL_BLOCKED in flags and settings.blocked_models
    used = NamespaceSettings(blocked_models=settings.blocked_models) if rests_on_settings else None
    return replace(notes, flags=notes.flags + flags, settings=used)


def _stop(run: Run, event: events.RunStopped, report_attached: bool, kin: Relatives) -> events.RunNotes:
    reason, claim = outcomes.normalise_reason(event.reason), outcomes.normalise_claim(event.claim)
    evidence = _evidence(run, event, report_attached)
    status = outcomes.worse_status(outcomes.trace_status(claim, reason, evidence), event.trace_status)
    outcome = events.Outcome(reason, outcomes.reconcile(claim, reason, evidence), status)
    summary = None if event.summary is UNSET else value_of(event.summary)
    return events.RunNotes(
        flags=() if outcome.completion_claim == claim else (Flag.CLAIM_LOWERED,),
        profile=kin.profile,
        outcome=outcome,
        summary=outcomes.flatten_summary(summary) if isinstance(summary, list | dict) else None,
        missing=run.awaited,
        cancel=run.asked or kin.ancestors_cancel,
        withdraws=() if reason == "awaiting_input" else run.pending,
    )


def _evidence(run: Run, event: events.RunStopped, report_attached: bool) -> outcomes.Evidence:
    steps = [counted.split() for counted, count in run.tally.items() if count]
    statuses = {status for _, status in steps}
    notes, tools = ({status for kind, status in steps if kind == wanted} for wanted in ("note", "tool"))
    missing = (*run.awaited, *(item for item in event.missing or () if isinstance(item, events.Missing)))
    reported = (value is not UNSET and not is_null(value) for value in (event.summary, event.result))
    return outcomes.Evidence(
        work_unfinished=any(group and "completed" not in group for group in (statuses, notes)),
        tool_failed="failed" in tools,
        tool_not_run=not tools.isdisjoint(NOT_RUN),
        tool_unfinished="attempted" in tools,
        tool_missing=any(item.kind != "step" for item in missing),
        tool_unapproved=Flag.UNAPPROVED_TOOL in run.flags,
        events_dropped=run.events_dropped > 0,
        reported_nothing=event.claim is None and not report_attached and not any(reported),
    )


def gather_relatives(run: Run | None, sent: Submission) -> Generator[Need, Found, Relatives] | None:
    match sent.event:
        case events.RunStep() as step if run and run.awaits_bounds:
            is_call = step.kind in ("tool", "model") or step.model or step.mutates or step.usage
            return _from_above(sent.chain, run.terms.parent) if is_call else None
        case events.RunStarted() as start if run is None:
            return _of_start(sent, start)
        case events.RunStopped() as stop if run:
            return _of_stop(sent.chain, run, stop)
    return None


def _has_started(run: Run | None) -> bool:
    return run is not None


def _was_cancelled(run: Run | None) -> bool:
    return run is not None and run.asked is not None


def _of_start(sent: Submission, start: events.RunStarted) -> Generator[Need, Found, Relatives]:
    parent, unseen, profile, imposed = None, None, start.profile, UNBOUNDED
    if start.parent:
        parent, unseen = yield from _look_up(sent.chain, start.parent)
        imported = contracts.is_import(sent.inline, sent.detached)
        if parent and profile is None and start.parent.relation != "spawned" and not imported:
            profile = parent.profile
        if parent and not imported:
            imposed = (yield from _from_above(sent.chain, start.parent)).imposed
    pin = yield from _pin_profile(sent.chain.namespace, profile)
    return Relatives(parent, unseen, pin, imposed=imposed)


def _from_above(name: ChainName, link: events.Parent | None) -> Generator[Need, Found, Relatives]:
    """A spawned run is held to its parent's bounds, and a continuation to what its parent was held to."""
    imposed = UNBOUNDED
    for _ in range(MAX_UNSETTLED_LEVELS):
        if link is None:
            break
        above: Run | None = (yield Need(name._replace(id=link.run), _has_started)).state
        if above is None:
            return Relatives(unseen_ancestor=link.run, imposed=imposed)
        imposed = narrowest(imposed, above.imposed)
        if link.relation == "spawned":
            imposed = narrowest(imposed, bounds_of(above.terms))
        link = above.terms.parent if above.awaits_bounds else None
    return Relatives(imposed=imposed)


def _of_stop(name: ChainName, run: Run, stop: events.RunStopped) -> Generator[Need, Found, Relatives]:
    pin = yield from _pin_profile(name.namespace, run.profile)
    if run.asked or outcomes.normalise_reason(stop.reason) != "user_cancelled":
        return Relatives(profile=pin)
    return Relatives(profile=pin, ancestors_cancel=(yield from _ancestors_cancel(name, run)))


def _look_up(child: ChainName, link: events.Parent) -> Generator[Need, Found, tuple[Run | None, str | None]]:
    """The parent, and the first ancestor that has not started.

    Each run remembers the latter as it was at its own start, so the walk leaps over all that was
    known then: a line of 10,000 continuations costs one lookup for each.
    """
    # A continuation copies content, which an erasure may have taken since any copy of its parent was made.
    settled = _has_started if link.relation == "spawned" else None
    parent = ancestor = (yield Need(child._replace(id=link.run), settled)).state
    above, visited = link.run, {link.run}
    while ancestor is not None:
        if ancestor.unseen_ancestor is None or ancestor.unseen_ancestor in visited:
            return parent, None  # a root, or a cycle that a race stored further up
        above = ancestor.unseen_ancestor
        visited.add(above)
        ancestor = (yield Need(child._replace(id=above), _has_started)).state
    return parent, above


def _ancestors_cancel(name: ChainName, start: Run) -> Generator[Need, Found, events.CancelRequest | None]:
    """A child can stop with its parent before the request has been passed down to its own chain."""
    run: Run | None = start
    for _ in range(MAX_CANCEL_LEVELS):
        if run is None or run.spawned_by is None:
            break
        run = (yield Need(name._replace(id=run.spawned_by), _was_cancelled)).state
        if run and run.asked:
            return passed_down(run.asked, run.id)
    return None


def passed_down(request: events.CancelRequest, run_id: str) -> events.CancelRequest:
    """A run's request, as it reaches the runs below."""
    return replace(request, origin=request.origin or run_id)


def _pin_profile(namespace: str, profile: str | None) -> Generator[Need, Found, Pin | None]:
    if profile is None:
        return None
    name = ChainName(namespace, "profile", profile)
    return Pin(name.subject, *(yield Need(name)).head)
