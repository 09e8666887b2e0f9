"""Placing and releasing holds, and asking what they cover."""

from collections.abc import Iterable, Sequence

from attestream_contracts.api.queries import GetCovers, ListRuns
from attestream_contracts.api.wire import Receipt
from attestream_contracts.holds.cover import MAX_COVERED_CHAINS, held_refusal
from attestream_contracts.namespaces.erasure import in_batches
from attestream_services.ops.selection import select_runs
from attestream_services.ops.session import Session, whoami


async def place_hold(
    session: Session, hold_id: str, run: str | None, labels: Sequence[str], reason: str
) -> tuple[Receipt, int]:
    """Also gives the number of runs that it holds so far. A run must exist; labels may be of future runs."""
    if run is None:
        held = (await session.read(ListRuns(label=tuple(labels), limit=1))).total
    else:
        selected = (await select_runs(session, runs=[run])).runs
        held = len(selected)
    data = {"run": run, "labels": list(labels) or None, "reason": reason, "by": whoami()}
    return await session.append("hold.placed", f"hold/{hold_id}", data), held


async def check_not_held(session: Session, subjects: Iterable[str]) -> None:
    """So that an erasure is refused whole, before it begins. The ledger still checks each of its events."""
    covered: dict[str, list[str]] = {}
    for batch in in_batches(subjects, MAX_COVERED_CHAINS):
        covered |= (await session.read(GetCovers(subjects=batch))).covered
    if covered:
        raise held_refusal(covered)
