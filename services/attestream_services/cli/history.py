"""`attestream history`: how a profile came to be what it is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

from cyclopts import App, Parameter, validators

from attestream_contracts.api import queries
from attestream_contracts.errors import quoted
from attestream_contracts.profiles import views
from attestream_contracts.profiles.decide import DEFAULT_PROFILE, check_policy
from attestream_contracts.profiles.events import ABSENT, read_field
from attestream_contracts.times import absolute
from attestream_services.cli.common import DEFAULTS, Common, UsageError, Words, as_usage
from attestream_services.cli.printing import Indented, Part, Table, brief, outcome_of, short_time, tallied
from attestream_services.ops.session import Fields, Session, event_of, whoami

ProfileId = Annotated[str, Parameter(help="The profile's id.")]
Listing = Annotated[bool, Parameter(name="--list", help="List those that have history.")]

history = App(name="history")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Change:
    """The options that record a change.

    Args:
        record: Record a change. Needs --from, --to and --reason.
        old: The value or text before.
        new: The value or text after.
        reason: What led to the change, in at least 15 characters.
        evidence_refs: Runs, tickets or anything else that bears it out.
        time: When the change was made, if not now.
    """

    record: bool = False
    old: Annotated[str | None, Parameter(name="--from", allow_leading_hyphen=True)] = None
    new: Annotated[str | None, Parameter(name="--to", allow_leading_hyphen=True)] = None
    reason: str | None = None
    evidence_refs: Words = None
    time: str | None = None

    def event(self, of: str, profile: str, data: Fields, needs: Fields) -> object:
        """`needs` tells, of each flag that this kind of change must have, whether it was given."""
        if not self.record:
            raise UsageError("add --record to record a change")
        if absent := [flag for flag, given in {**needs, "--reason": self.reason}.items() if not given]:
            raise UsageError(f"--record needs {' and '.join(absent)}")
        data = {**data, "reason": self.reason, "recorder": whoami(), "evidence_refs": self.evidence_refs}
        time = self.time and absolute(self.time, datetime.now(UTC))
        return event_of(f"profile.{of}_changed", f"profile/{profile}", data, time=time)


NO_CHANGE = Change()


@history.command
async def axis(
    name: str | None = None,
    /,
    *,
    profile: ProfileId = DEFAULT_PROFILE,
    listing: Listing = False,
    runs_under: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=2**53))] = None,
    change: Change = NO_CHANGE,
    common: Common = DEFAULTS,
) -> None:
    """Show how an axis changed and how the runs under each value ended, or record a change.

    Args:
        name: The axis, such as risk_tolerance.
        runs_under: List the runs that started under the value that this entry set; 0 for those before the
            first.
    """
    if listing:
        axes = await common.read(queries.ListAxes(profile=profile))
        rows = ((each.name, each.changes, short_time(each.changed_at), each.value) for each in axes.axes)
        empty = f"Profile {profile} has no history of axes."
        return common.show(axes, Table(("AXIS", "CHANGES", "LAST (UTC)", "VALUE"), rows, empty))
    if not name:
        raise UsageError("name an axis, or pass --list to see those that have history")
    if change != NO_CHANGE:
        data = {"axis_name": name, "old_value": change.old, "new_value": change.new}
        event = change.event("axis", profile, data, {"--from": change.old, "--to": change.new})
        return await _record(common, event, f"{name}: {change.old} -> {change.new}")
    async with common.connect() as session:
        if runs_under is not None:
            runs = await session.whole(
                queries.ListAxisRuns(profile=profile, axis=name, under=runs_under), "runs"
            )
            return common.show(runs, _runs(runs))
        found = await session.whole(queries.GetTrajectory(profile=profile, axis=name), "changes")
    parts = _trajectory(found) if found.changes else [f"{name} has no history in profile {profile}."]
    return common.show(found, *parts)


@history.command
async def policy(
    name: str | None = None,
    /,
    *,
    profile: ProfileId = DEFAULT_PROFILE,
    section: str | None = None,
    listing: Listing = False,
    change: Change = NO_CHANGE,
    common: Common = DEFAULTS,
) -> None:
    """Show how a policy changed, with a diff for each change, or record one.

    Args:
        name: agent_feedback, cognitive_profile or workflow_policy.
        section: Only the section with exactly this heading. --record needs it.
    """
    if listing:
        policies = await common.read(queries.ListPolicies(profile=profile))
        rows = ((each.file_name, each.changes, short_time(each.changed_at)) for each in policies.policies)
        empty = f"Profile {profile} has no history of policies."
        return common.show(policies, Table(("POLICY", "CHANGES", "LAST (UTC)"), rows, empty))
    if not name:
        raise UsageError("name a policy, or pass --list to see those that have history")
    with as_usage():
        check_policy(name)
    if change != NO_CHANGE:  # an empty --from is a new section, and an empty --to a deletion
        data = {"file_name": name, "section": section, "old_content": change.old, "new_content": change.new}
        needs = {"--section": section, "--from": change.old is not None, "--to": change.new is not None}
        event = change.event("policy", profile, data, needs)
        return await _record(common, event, f"{name}, section {section}")
    query = queries.GetPolicyHistory(profile=profile, policy=name, section=section)
    found = await common.run(Session.whole, query, "changes")
    of = name if section is None else f"{name}, section {section},"
    parts = _diffs(found.changes) if found.changes else [f"{of} has no history in profile {profile}."]
    return common.show(found, *parts)


async def _record(common: Common, event: object, what: str) -> None:
    (receipt,) = await common.run(Session.append_all, [event])
    common.show(receipt, f"Recorded {what} (entry {receipt.seq}).")


def _runs(page: views.AxisRunPage) -> Table:
    rows = ((r.id, short_time(r.started_at), outcome_of(r), brief(r.role or "", 24)) for r in page.runs)
    return Table(("RUN", "STARTED (UTC)", "OUTCOME", "ROLE"), rows, "No run started under that value.")


def _trajectory(trajectory: views.Trajectory) -> Iterator[Part]:
    changes = trajectory.changes
    yield Table(("TIME (UTC)", "FROM", "TO", "REASON", "BY", "EVIDENCE"), map(_change_row, changes))
    if gaps := [_gap(change) for change in changes if change.mismatch]:
        yield from ("", *gaps)
    if any(runs and runs.total for runs in (trajectory.runs_before, *(change.runs for change in changes))):
        table = Table(("ENTRY", "SINCE (UTC)", "VALUE", "RUNS", "OUTCOMES", "CLAIMS"), _run_rows(trajectory))
        yield from ("", table, "To list the runs of a row, add --runs-under ENTRY.")


def _change_row(change: views.AxisChange) -> tuple[str | None, ...]:
    old = change.old_value and (read_field(change.field, change.old_value) or ABSENT)
    new = change.value or ABSENT
    if change.field != "value":
        old, new = old and f"[{change.field}] {old}", f"[{change.field}] {new}"
    time = short_time(change.time) + " !" * change.mismatch
    return time, old, new, change.reason, change.recorder, ", ".join(change.evidence_refs)


def _gap(change: views.AxisChange) -> str:
    reported = read_field(change.field, change.old_value or "") or ABSENT
    return (
        f"! {short_time(change.time)}: the change starts from {quoted(reported)}, "
        f"but the one before it left the {change.field} at {quoted(change.previous or ABSENT)}."
    )


def _run_rows(trajectory: views.Trajectory) -> Iterator[tuple[object, ...]]:
    if trajectory.runs_before and trajectory.runs_before.total:
        yield 0, "", "(not recorded yet)", *_tally(trajectory.runs_before)
    for change in trajectory.changes:
        if change.runs:
            yield change.seq, short_time(change.time), brief(change.value or ABSENT, 40), *_tally(change.runs)


def _tally(runs: views.RunOutcomes) -> tuple[str, str, str]:
    return f"{runs.total:,}", tallied(runs.outcomes), tallied(runs.claims)


def _diffs(changes: Sequence[views.PolicyChange]) -> Iterator[Part]:
    for number, change in enumerate(changes):
        if number:
            yield ""
        by = f" by {change.recorder}" if change.recorder else ""
        yield f"{short_time(change.time)} UTC  {change.section}  (entry {change.seq}{by})"
        yield f"Reason: {change.reason}"
        if change.evidence_refs:
            yield f"Evidence: {', '.join(change.evidence_refs)}"
        if change.mismatch:
            yield "! It starts from another text than the change before it left."
        yield Indented(change.diff or "(the same lines as before)")
