"""What a verifier says, in a terminal and in a report alike. It never says more than was proven."""

from collections.abc import Iterator

from attestream_contracts.claims.checking import describe
from attestream_contracts.claims.events import LabelQuery
from attestream_contracts.errors import quoted
from attestream_contracts.log.data import Flag
from attestream_contracts.proof.approvals import describe_approval, describe_unapproved
from attestream_contracts.proof.bundle import OPEN, BundledRun, ProvenBundle
from attestream_contracts.proof.checkpoint import FIRST_EPOCH
from attestream_contracts.proof.summary import ProvenRun
from attestream_contracts.proof.verification import Proven
from attestream_contracts.text import count

Result = Proven | ProvenBundle

_COMPLETENESS = {
    "checked": "Unedited, and nothing is missing as of {time}: checked by a monitor that you trust.",
    "on_record": (
        "Unedited. That nothing is missing as of {time} is on record in a witnessed log; "
        "no monitor has checked it."
    ),
    "asserted": "Unedited. That nothing is missing is asserted by the operator alone.",
}


def moment(time: str) -> str:
    whole, _, fraction = time.removesuffix("Z").replace("T", " ").partition(".")
    return f"{whole}{f'.{fraction}'.rstrip('.0')} UTC"


def subject_of(result: Result) -> str:
    where = f"of the namespace {result.namespace}"
    if result.epoch != FIRST_EPOCH:
        where += f", in its epoch {result.epoch}"
    if isinstance(result, Proven):
        return f"run {quoted(result.run, 300)} {where}"
    labelled = describe(LabelQuery(result.labels)).removeprefix("the runs ")
    subject = f"{count(result.run_count, 'run')} {labelled} {where}, for the period {period_of(result)}"
    return f"{subject} ({result.outside:,} dated outside it)" if result.outside else subject


def period_of(bundle: ProvenBundle) -> str:
    since = f"from {moment(bundle.since)}" if bundle.since else "from the log's beginning"
    return f"{since} until {moment(bundle.until) if bundle.until else 'its checkpoint'}"


def verdict(result: Result) -> str:
    return _COMPLETENESS[result.completeness].format(time=moment(result.witnessed_at or ""))


def headline(result: Result) -> str:
    return f"VERIFIED: {subject_of(result)}. {verdict(result)}"


def describe_run(run: ProvenRun, result: Result) -> str:
    ending = "it had not stopped"
    if outcome := run.outcome:
        ending = f"outcome {outcome.stop_reason} ({outcome.completion_claim}, {outcome.trace_status})"
    flags = f"; flags: {', '.join(run.flags)}" if run.flags else ""
    held = count(run.entries, "entry", "entries") + (" of its trace" if _is_of_spans(run) else "")
    state = "whole and unedited" if result.completeness == "checked" else "unedited"
    rerun = f"; {describe_rerun(run.rerun_of)}" if run.rerun_of else ""
    dated = "; dated outside the period" if isinstance(run, BundledRun) and run.outside else ""
    return f"{run.id}: {held}, {state}; {ending}{flags}{dated}{rerun}"


def describe_rerun(original: str) -> str:
    return f"a rerun of {quoted(original, 300)}, whose record stood in for calls"


def approvals_of(run: ProvenRun) -> Iterator[str]:
    yield from map(describe_approval, run.approvals)
    yield from map(describe_unapproved, run.unapproved)


def _is_of_spans(run: ProvenRun) -> bool:
    return run.subject.startswith("otel/")


def _contents(number: int, result: Result) -> str:
    if isinstance(result, Proven):
        return f"the content of {count(number, 'entry', 'entries')}"
    return count(number, "piece") + " of content"


def proven(result: Result) -> Iterator[str]:
    """All but the runs."""
    if isinstance(result, Proven):
        for pin in result.pinned:
            yield f"{pin.subject}: entry {pin.seq} is the one that was pinned"
        if result.attachments:
            yield f"the content of {count(len(result.attachments), 'attachment')} is unedited"
    elif result.run_count:
        outcomes = ", ".join(f"{number:,} {name}" for name, number in result.outcomes.items())
        yield f"{count(result.entries, 'entry', 'entries')}, unedited; the runs' outcomes: {outcomes}"
    if result.content.disclosed:
        yield f"{_contents(result.content.disclosed, result)}: in the file, and unedited"
    if result.content.erased:
        yield f"{_contents(result.content.erased, result)}: erased, as the log itself records"


def vouchers(result: Result) -> Iterator[str]:
    yield f"as of the checkpoint {result.origin}, size {result.size}, root {result.root}"
    yield f"signed by {result.key}"
    if result.witnessed_at:
        yield f"that checkpoint was the newest that the witnesses had seen at {moment(result.witnessed_at)}"
    if result.witnesses:
        yield f"the claim that nothing is missing was witnessed by {', '.join(result.witnesses)}"
    if result.monitors:
        yield f"that claim was recomputed from the log by {', '.join(result.monitors)}"
    if isinstance(result, ProvenBundle) and result.completeness != "asserted":
        opened = moment(result.opened_at) if result.opened_at else "the log's beginning"
        closed = moment(result.closed_at or result.witnessed_at or "")
        yield f"by the witnesses' clocks, it covers the runs that were logged between {opened} and {closed}"


def not_proven(result: Result) -> Iterator[str]:
    if result.completeness == "asserted":
        yield "that nothing is missing: whoever holds the key could have left out a run, or the end of one"
        yield "when this checkpoint was signed, or that the key's holder signed no other history"
    elif result.completeness == "on_record":
        yield "that nothing is missing, though a lie would stay in the log for any monitor to find"
    yield "that the producer told the truth, or recorded all that it did"
    yield "anything after this checkpoint"
    if result.epoch != FIRST_EPOCH:
        yield f"that nothing was lost or changed before epoch {result.epoch}, which an operator began"
    yield from _gaps_of_runs(result) if isinstance(result, Proven) else _gaps_of_bundle(result)
    if result.content.withheld:
        yield f"{_contents(result.content.withheld, result)}, withheld from the file"
    if result.content.lost:
        yield f"{_contents(result.content.lost, result)}, erased or lost by the file's own word"


def _gaps_of_runs(result: Proven) -> Iterator[str]:
    for run in result.runs:
        if Flag.EVENTS_DROPPED in run.flags:
            yield f"what {run.id} did in the events that it says it dropped"
    if any(map(_is_of_spans, result.runs)):
        yield "that a trace had ended: the outcome follows from its spans so far, and more can come"
    if not result.tree:
        yield "the rest of its ancestors and descendants, if it has any"
    if left_out := len(result.attachments_left_out):
        yield f"the content of {count(left_out, 'attachment')}, left out of the file"
    if erased := len(result.attachments_erased):
        yield f"the content of {count(erased, 'attachment')}, erased or lost"


def _gaps_of_bundle(result: ProvenBundle) -> Iterator[str]:
    yield "anything of runs that were recorded without these labels, or in another namespace"
    if result.completeness == "asserted":
        yield "when any run began: no witness dates the period"
    if result.late:
        yield f"the time of {count(result.late, 'run')}, which entered the log only after the period"
    if result.outside:
        yield (
            f"that the {count(result.outside, 'run')} dated outside the period began in it: the file has "
            "every run below one of the period, and every run that the witnesses cannot place outside it"
        )
    if result.shared:
        shared = count(result.shared, "run")
        yield f"others' spans in the traces of {shared}, whose outcomes follow from their own spans alone"
    if still_open := result.outcomes.get(OPEN):
        yield f"how {count(still_open, 'run')} ended that had not stopped by then"
    if dropped := result.flags.get(Flag.EVENTS_DROPPED):
        yield f"what {count(dropped, 'run')} did in events that they say they dropped"
