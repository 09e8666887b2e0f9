"""`attestream history`: how a profile came to be what it is."""

from typing import Annotated

from cyclopts import App, Parameter

from attestream_contracts.limits import MAX_PAGE_ITEMS
from attestream_contracts.profile import check_axis
from attestream_contracts.queries import GetTrajectory, ListAxes
from attestream_contracts.views import Trajectory
from attestream_services.cli.common import (
    DEFAULTS,
    Common,
    Session,
    UsageError,
    connect,
    print_json,
    print_table,
    say,
    short_time,
    whoami,
)
from attestream_services.cli.write import append_one

history = App(name="history", help="Read and record a profile's history.")


@history.command
async def axis(
    name: str | None = None,
    /,
    *,
    profile: str = "default",
    list_axes: Annotated[bool, Parameter(name="--list")] = False,
    record: bool = False,
    old: Annotated[str | None, Parameter(name="--from", allow_leading_hyphen=True)] = None,
    new: Annotated[str | None, Parameter(name="--to", allow_leading_hyphen=True)] = None,
    reason: str | None = None,
    evidence_refs: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    time: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Show how an axis changed, oldest first, or record a change.

    Parameters
    ----------
    name
        The axis, such as risk_tolerance.
    profile
        The profile's id.
    list_axes
        List the axes that have history.
    record
        Record a change. Needs --from, --to and --reason.
    old
        The value before.
    new
        The value after.
    reason
        What led to the change, in at least 15 characters.
    evidence_refs
        Runs, tickets or anything else that bears it out.
    time
        When the change was made, if not now.
    """
    async with connect(common) as session:
        if list_axes:
            return await _list(session, profile, common.json)
        if not name:
            raise UsageError("name an axis, or pass --list to see those that have history")
        if not record:
            if any(flag is not None for flag in (old, new, reason, evidence_refs, time)):
                raise UsageError("add --record to record a change")
            return await _show(session, profile, name, common.json)
        if absent := [
            flag for flag, value in (("--from", old), ("--to", new), ("--reason", reason)) if not value
        ]:
            raise UsageError(f"--record needs {' and '.join(absent)}")
        change: dict[str, object] = {"axis_name": name, "old_value": old, "new_value": new, "reason": reason}
        change |= {"recorder": whoami(), "evidence_refs": evidence_refs}
        receipt = await append_one(session, "profile.axis_changed", f"profile/{profile}", change, time=time)
    return (
        print_json(receipt) if common.json else say(f"Recorded {name}: {old} -> {new} (entry {receipt.seq}).")
    )


async def _list(session: Session, profile: str, as_json: bool) -> None:
    answer = await session.read(ListAxes(profile=profile))
    if as_json:
        print_json(answer)
    elif answer.axes:
        rows = ((each.name, each.changes, short_time(each.changed_at), each.value) for each in answer.axes)
        print_table(("AXIS", "CHANGES", "LAST (UTC)", "TO"), rows)
    else:
        say(f"Profile {profile} has no history.")


async def _show(session: Session, profile: str, name: str, as_json: bool) -> None:
    check_axis(name)
    query = GetTrajectory(profile=profile, axis=name, limit=MAX_PAGE_ITEMS)
    changes = [change async for page in session.pages(query) for change in page.changes]
    if as_json:
        print_json(Trajectory(changes, len(changes), None))
    elif changes:
        rows = (
            (
                short_time(each.time),
                each.old_value,
                each.new_value,
                each.reason,
                each.recorder,
                ", ".join(each.evidence_refs),
            )
            for each in changes
        )
        print_table(("TIME (UTC)", "FROM", "TO", "REASON", "BY", "EVIDENCE"), rows)
    else:
        say(f"{name} has no history in profile {profile}.")
