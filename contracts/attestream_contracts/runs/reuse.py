"""Keeping a run apart from an earlier one whose id it was given.

A producer that does not wait for its start's receipt cannot know whether the id was free. So it draws a
mark for the run, and adds `;run=MARK` to the id of each of the run's events, and `;parent=MARK` to that of
a child's start. The ledger refuses an event whose mark is not that of the run which it names, and the
producer sends it again for `substitute_id`. That takes no memory, so any sender of a spool can do it.
"""

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.limits import MAX_NAME_BYTES

RUN = ";run="
PARENT = ";parent="
MARK_CHARS = 12


def mark_in(event_id: str, whose: str) -> str:
    """The mark of `RUN` or `PARENT`. Empty if there is none."""
    return event_id.partition(whose)[2][:MARK_CHARS]


def substitute_id(run_id: str, mark: str) -> str:
    kept = run_id.encode()[: MAX_NAME_BYTES - len(mark) - 1].decode(errors="ignore")
    return f"{kept}-{mark}"


def is_substitute(run_id: str, mark: str) -> bool:
    return bool(mark) and run_id.endswith(f"-{mark}")


def check_mark(event_id: str, whose: str, run_id: str, mark_of_run: str) -> None:
    if (mark := mark_in(event_id, whose)) and mark != mark_of_run:
        code = Code.RUN_ALREADY_STARTED if whose == RUN else Code.ID_CONFLICT
        raise Refused(code, f"another run {quoted(run_id)} has already started; give a new run a new id")
