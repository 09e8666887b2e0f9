"""`attestream erase`."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout

from attestream_contracts.limits import CLUSTER_ERASURE_S
from attestream_contracts.log.erasure import MAX_ERASURE_REASON_CHARS
from attestream_contracts.text import count
from attestream_services.cli.common import DEFAULTS, Common, Repeated, UsageError
from attestream_services.cli.printing import EXIT_REFUSED, Part, Table, complain, confirmed, say
from attestream_services.formats.erasing import Plan, Scope
from attestream_services.ops.erase import carry_out, plan_erasure

MAX_LISTED_ROWS = 50
_ON_A_CLUSTER = (
    f"Each running server drops the keys from its replication log within {CLUSTER_ERASURE_S / 60:g} minutes."
)


def erase(
    run: str | None = None,
    /,
    *,
    reason: str,
    label: Repeated = (),
    chain: str | None = None,
    alone: bool = False,
    whole_traces: bool = False,
    yes: bool = False,
    dry_run: bool = False,
    common: Common = DEFAULTS,
) -> int:
    """Erase the content of a run and all below it, of every run with a label, or of any chain.

    It cannot be undone. It exits 0 only once all that was asked for is gone.

    Args:
        run: The run's id.
        reason: Why. It is recorded for ever, so leave personal data out of it.
        label: KEY=VALUE, or a key alone. Of several, a run must have all.
        chain: A chain of any kind, such as profile/default.
        alone: Erase only the named run, and not its children and continuations.
        whole_traces: Also erase an OpenTelemetry trace that holds another customer's spans as well.
        yes: Do not ask.
        dry_run: Only show what would be erased.
    """
    if (run is not None) + bool(label) + (chain is not None) != 1:
        raise UsageError("name one of a run, --label or --chain")
    if alone and run is None:
        raise UsageError("--alone goes with a run's id")
    if not reason.strip() or len(reason) > MAX_ERASURE_REASON_CHARS:
        raise UsageError(f"--reason must say why, in up to {MAX_ERASURE_REASON_CHARS:,} characters")
    # The question is asked outside any event loop, which would hold back Ctrl-C until the answer.
    settings, scope = common.settings(), Scope(run, label, chain, alone, whole_traces)
    plan = asyncio.run(common.run(plan_erasure, settings, scope))
    asks = plan.has_work and not (yes or dry_run)
    if asks or not common.json:
        with redirect_stdout(sys.stderr if common.json else sys.stdout):
            say(*_preview(plan))
    if asks and not confirmed(f"Erase {_amount(plan)}? This cannot be undone."):
        print("Nothing was erased. Answer yes, or pass --yes.", file=sys.stderr)
        return EXIT_REFUSED
    if dry_run:
        common.show(plan)
        return 0
    asyncio.run(common.run(carry_out, settings, scope, plan, reason))
    unsent = f"Dropped {count(plan.unsent, 'event')} from the home's spool." if plan.unsent else None
    common.show(
        plan,
        f"Erased {_amount(plan)}." if plan.recorded else None,
        unsent,
        _ON_A_CLUSTER if plan.replicated else None,
    )
    left = list(_what_stays(plan, alone))
    for remainder in left:
        complain(remainder)
    return EXIT_REFUSED if left else 0


def _amount(plan: Plan) -> str:
    entries = count(sum(plan.entries.values()), "entry", "entries")
    attachments = f", with {count(len(plan.attachments), 'attachment')}" if plan.attachments else ""
    return f"the content of {entries} on {count(len(plan.entries), 'chain')}{attachments}"


def _preview(plan: Plan) -> Iterator[Part]:
    spared = {
        " without --whole-traces, since they also hold others' content": plan.mixed,
        ", since they hold more than these runs' proposals": plan.shared_knowledge,
        ", since only an annotation gives them the label": plan.annotated,
    }
    if plan.has_work:
        yield f"To erase: {_amount(plan)}."
        listed = list(plan.entries.items())[:MAX_LISTED_ROWS]
        yield Table(("CHAIN", "ENTRIES"), ((subject, f"{number:,}") for subject, number in listed))
        if more := len(plan.entries) - len(listed):
            yield f"… and {more:,} more, which --dry-run --json lists."
    elif not any(spared.values()):
        yield "There is no content left to erase."
    yield from (f"Not erased{why}: {_some(names)}." for why, names in spared.items() if names)
    if plan.already_erased:
        yield f"Already erased: {count(len(plan.already_erased), 'attachment')}."
    if plan.also_held_by:
        yield f"Attachments are shared by inheritance, and so erased there too: {_some(plan.also_held_by)}."
    if plan.same_trace and plan.has_work:
        yield f"Of the same OpenTelemetry trace, and so erased too: {_some(plan.same_trace)}."
    if plan.with_copies:
        yield f"Not erased, and so keeping what they were told of these runs: {_some(plan.with_copies)}."
    if plan.still_running:
        yield f"Still running, and what is recorded from now on stays: {_some(plan.still_running)}."
    if plan.inline:
        yield from ("", "Inline in entries of format 1. It leaves every view and file, and STAYS in the log:")
        yield Table((), ((name, ", ".join(fields)) for name, fields in plan.inline.items()))
    yield ""


def _what_stays(plan: Plan, alone: bool) -> Iterator[str]:
    if plan.mixed:
        cause = "a trace is erased only as a whole, and there it also holds content that you did not name"
        yield f"content stays in {_some(plan.mixed)}: {cause}; pass --whole-traces to erase that too"
    if plan.shared_knowledge:
        cause = "a chain is erased only as a whole, and there it also holds content that you did not name"
        yield f"these runs' proposals stay in {_some(plan.shared_knowledge)}: {cause}; erase it with --chain"
    if plan.inline:
        fields = "; ".join(f"{name}: {', '.join(fields)}" for name, fields in plan.inline.items())
        yield f"content of format 1 is part of its entries' hashes, and stays in the log ({fields})"
    if plan.annotated:
        cause = "only an annotation gives them the label"
        yield f"content stays in {_some(plan.annotated)}: {cause}; erase those by their ids"
    if plan.damaged_spool:
        yield f"content may stay in {plan.damaged_spool}, a spool that cannot be read; delete that file"
    if plan.with_copies and not alone:
        copies = f"copies of a task, context, summary or cancel reason may stay in {_some(plan.with_copies)}"
        yield f"{copies}, which the label does not select; erase those by their ids"


def _some(names: list[str]) -> str:
    more = len(names) - MAX_LISTED_ROWS
    return ", ".join(names[:MAX_LISTED_ROWS]) + (f" and {more:,} more" if more > 0 else "")
