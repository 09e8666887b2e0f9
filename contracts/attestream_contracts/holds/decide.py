"""What the ledger asks of a hold. One that is in force cannot be changed, only released."""

import re

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.holds.events import MAX_HOLD_REASON_CHARS, HoldPlaced, HoldReleased
from attestream_contracts.holds.fold import Hold, is_active
from attestream_contracts.log.data import NO_NOTES, Notes
from attestream_contracts.log.kind import Facts, Submission, check_ids

_LINEAGE_LABEL = re.compile("[0-9]+(?:-[0-9]+)*")


def check_hold(sent: Submission) -> None:
    if not isinstance(event := sent.event, HoldPlaced | HoldReleased):
        return
    if not (event.reason or "").strip():
        raise Refused(Code.BLANK_VALUE, f"{sent.type} needs a reason; say why in data.reason")
    if len(event.reason or "") > MAX_HOLD_REASON_CHARS:
        raise Refused(
            Code.INVALID_DATA, f"a hold's reason is limited to {MAX_HOLD_REASON_CHARS:,} characters"
        )
    if isinstance(event, HoldPlaced):
        _check_scope(event)


def _check_scope(hold: HoldPlaced) -> None:
    if (hold.run is None) == (not hold.labels):
        raise Refused(Code.INVALID_DATA, "hold.placed: name either data.run or data.labels")
    check_ids("hold.placed", {"run": hold.run})
    for label in filter(_LINEAGE_LABEL.fullmatch, hold.labels or ()):
        raise Refused(Code.INVALID_DATA, f"{quoted(label)} is a lineage label; hold that run by its id")


def decide_hold(hold: Hold | None, sent: Submission, _: Facts) -> Notes:
    named = f"hold {quoted(sent.chain.id)}"
    if isinstance(sent.event, HoldPlaced) and is_active(hold):
        raise Refused(Code.HOLD_EXISTS, f"{named} is already in force; give a further hold another id")
    if isinstance(sent.event, HoldReleased) and not is_active(hold):
        fate = "has already been released" if hold else "was never placed"
        raise Refused(Code.HOLD_NOT_ACTIVE, f"{named} {fate}; list the holds to find the id")
    return NO_NOTES
