"""Placing a hold."""

from collections.abc import Sequence

from attestream_contracts.api.queries import SelectRuns
from attestream_contracts.api.wire import Receipt
from attestream_services.ops.session import Session, whoami


async def place_hold(
    session: Session, hold_id: str, run: str | None, labels: Sequence[str], reason: str
) -> tuple[Receipt, int]:
    """Also gives the number of runs that it holds so far. A run must exist; labels may be of future runs."""
    if run is None:
        held = len((await session.read(SelectRuns(label=tuple(labels)))).runs)
    else:
        held = len((await session.read(SelectRuns(runs=(run,)))).runs)
    data = {"run": run, "labels": list(labels) or None, "reason": reason, "by": whoami()}
    return await session.append("hold.placed", f"hold/{hold_id}", data), held
