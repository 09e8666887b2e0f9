"""Profiles as they stand or stood, and each change beside the one before it and the runs that saw it."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import unified_diff
from itertools import groupby
from operator import attrgetter
from sqlite3 import Connection
from types import MappingProxyType
from typing import NamedTuple

from msgspec.structs import replace

from attestream_contracts.api import queries
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.profiles import views
from attestream_contracts.profiles.decide import AXES, DEFAULT_PROFILE, check_axis, check_policy
from attestream_contracts.profiles.events import read_field
from attestream_contracts.runs.standing import by_outcome, standing_of
from attestream_contracts.runs.views import RunView
from attestream_contracts.times import parse_time
from attestream_projections.paging import Rows, Serial, read_cursor, take_page
from attestream_projections.profiles.tables import find_run, pin_of

MAX_MATCHED_LINES = 2000
"""Matching lines takes quadratic time at worst, so a longer section is shown as replaced whole."""

_LAST_SEQ = 2**53
_LATEST = "max(printf('%s %016d', happened, seq))"
"""Beside max(), SQLite takes a bare column from the row that holds the maximum."""


Overspent = Mapping[str, tuple[str, ...]]
"""The flags of each run that has overspent, alone or with the runs below it, which this store lacks."""
_NONE: Overspent = MappingProxyType({})
_Tally = tuple[int, str, str, int]
"""A pin, a standing, a claim, and how many runs have them."""


class Reign(NamedTuple):
    """The value that a run saw if its start pinned entry `seq`, or a later one before the next reign's."""

    seq: int
    value: str | None


def _changes(db: Connection, namespace: str, profile: str, kind: str | None, name: str | None = None) -> Rows:
    return Rows(db, "changes", namespace=namespace, profile=profile, kind=kind, name=name)


def _counts(changes: Rows) -> list[tuple[str, int, str]]:
    """Each name, with the number of its changes and the time of the latest."""
    rows = changes.select(f"name, count(*), {_LATEST}, time", "GROUP BY name ORDER BY name")
    return [(name, count, time) for name, count, _, time in rows]


def _held_before(part: Rows, change: views.AxisChange | views.PolicyChange) -> tuple[bool, str | None]:
    """Whether the part has an earlier change, and what that one left in it."""
    earlier = "AND (happened, seq) < (?, ?) ORDER BY happened DESC, seq DESC LIMIT 1"
    row = part.select("held", earlier, parse_time(change.time).key, change.seq).fetchone()
    return (True, row[0]) if row else (False, None)


def list_profiles(db: Connection, namespace: str, query: queries.ListProfiles) -> views.ProfilePage:
    (last,) = read_cursor(query.cursor, tuple[str]) if query.cursor else ("",)
    changes = Rows(db, "changes", namespace=namespace)
    columns = f"profile, count(DISTINCT name) FILTER (WHERE kind = 'axis'), count(*), {_LATEST}, time"
    rows = changes.select(columns, "AND profile > ? GROUP BY profile ORDER BY profile", last)
    shown = (
        (encode(views.ProfileView(name, axes, count, time)), name) for name, axes, count, _, time in rows
    )
    profiles, cursor = take_page(shown, query.limit, views.ProfileView)
    return views.ProfilePage(profiles, changes.first("count(DISTINCT profile)"), cursor)


def list_axes(db: Connection, namespace: str, query: queries.ListAxes) -> views.Axes:
    profile = get_profile(db, namespace, queries.GetProfile(profile=query.profile))
    values = {axis.name: axis.value for axis in profile.axes}
    counted = _counts(_changes(db, namespace, query.profile, "axis"))
    return views.Axes([views.AxisView(name, count, values[name], time) for name, count, time in counted])


def list_policies(db: Connection, namespace: str, query: queries.ListPolicies) -> views.Policies:
    return views.Policies(
        [views.PolicyView(*row) for row in _counts(_changes(db, namespace, query.profile, "policy"))]
    )


def get_profile(db: Connection, namespace: str, query: queries.GetProfile) -> views.ProfileState:
    profile, seq = _pin(db, namespace, query)
    at = None if query.at is None else parse_time(query.at)
    by_then = "AND seq <= ? AND happened <= ? GROUP BY kind, name, part ORDER BY kind, name, part"
    columns = f"kind, name, {_LATEST}, time, seq, part, held"
    latest = _changes(db, namespace, profile, None).select(columns, by_then, seq, at.key if at else "~")
    state = views.ProfileState(id=profile, seq=seq, at=at.text if at else None, axes=[], policies=[])
    for (kind, name), group in groupby(latest, lambda row: row[:2]):
        parts = [row[2:] for row in group]
        if kind == "axis":
            _, time, number, _, _ = max(parts)
            fields = {field: held for *_, field, held in parts}
            state.axes.append(views.AxisState(name=name, changed_at=time, seq=number, **fields))
        else:
            state.policies.extend(
                views.PolicySection(
                    file_name=name, section=section, content=held, changed_at=time, seq=number
                )
                for _, time, number, section, held in parts
            )
    return state


def _pin(db: Connection, namespace: str, query: queries.GetProfile) -> tuple[str, int]:
    if query.run is None:
        profile = DEFAULT_PROFILE if query.profile is None else query.profile
        return profile, _changes(db, namespace, profile, None).first("max(seq)") or 0
    if query.at is not None:
        raise Refused(Code.INVALID_REQUEST, "a time and a run each say which state to give; pass only one")
    if (run := find_run(db, namespace, query.run)) is None:
        cause = f"namespace {namespace!r} has no run {quoted(query.run)} that names a profile"
        raise Refused(Code.NOT_FOUND, f"{cause}; check the id, and give runs a profile when they start")
    profile, seq = pin_of(run)
    if query.profile not in (None, profile):
        message = f"run {quoted(query.run)} has the profile {quoted(profile)}; ask for that one"
        raise Refused(Code.NOT_FOUND, message)
    return profile, seq


def get_policy_history(
    db: Connection, namespace: str, query: queries.GetPolicyHistory
) -> views.PolicyHistory:
    if query.policy is not None:
        check_policy(query.policy)
    changes = _changes(db, namespace, query.profile, "policy", query.policy).where(part=query.section)

    def placed(change: views.PolicyChange) -> views.PolicyChange:
        follows, previous = _held_before(changes.where(name=change.file_name, part=change.section), change)
        old = previous or "" if change.old_content is None else change.old_content
        mismatch = follows and old.strip() != (previous or "").strip()
        return replace(change, previous=previous, mismatch=mismatch, diff=diff(old, change.new_content))

    found, total, cursor = changes.page(query, views.PolicyChange, happened=str, seq=Serial)
    return views.PolicyHistory(list(map(placed, found)), total, cursor)


def diff(old: str, new: str) -> str:
    before, after = _lines(old), _lines(new)
    if max(len(before), len(after)) <= MAX_MATCHED_LINES:
        lines = list(unified_diff(before, after, lineterm=""))[2:]
    elif before == after:
        lines = []
    else:
        header = f"@@ -{min(1, len(before))},{len(before)} +{min(1, len(after))},{len(after)} @@"
        lines = [header, *(f"-{line}" for line in before), *(f"+{line}" for line in after)]
    return "".join(f"{line}\n" for line in lines)


def _lines(content: str) -> list[str]:
    return content.replace("\r\n", "\n").removesuffix("\n").split("\n") if content else []


def get_trajectory(
    db: Connection, namespace: str, query: queries.GetTrajectory, overspent: Overspent = _NONE
) -> views.Trajectory:
    changes = _of_axis(db, namespace, query)
    found, total, cursor = changes.page(query, views.AxisChange, happened=str, seq=Serial)
    names = {change.axis_name for change in found} if query.axis is None else {query.axis}
    stored = Rows(db, "outcomes", "runs > 0", namespace=namespace, profile=query.profile)
    tallies = [*stored.select("pin, standing, claim, runs"), *_recounts(db, namespace, overspent)]
    runs = {name: _outcomes(tallies, _reigns(changes.where(name=name))) for name in names}

    def placed(change: views.AxisChange) -> views.AxisChange:
        follows, previous = _held_before(changes.where(name=change.axis_name, part=change.field), change)
        reported = previous if change.old_value is None else read_field(change.field, change.old_value)
        under = runs[change.axis_name][change.seq] if change.field == "value" else None
        return replace(change, previous=previous, mismatch=follows and reported != previous, runs=under)

    before = None if query.axis is None else runs[query.axis][0]
    return views.Trajectory(list(map(placed, found)), total, cursor, before)


def list_axis_runs(
    db: Connection, namespace: str, query: queries.ListAxisRuns, overspent: Overspent = _NONE
) -> views.AxisRunPage:
    changes = _of_axis(db, namespace, query)
    if query.under and not changes.where(part="value", seq=query.under).count():
        raise Refused(
            Code.NOT_FOUND,
            f"entry {query.under} of profile {quoted(query.profile)} does not change the value of "
            f"{quoted(query.axis)}; name an entry that does, or 0 for the runs before the first",
        )
    reigns = _reigns(changes)
    pinned, values = _pinned(reigns, query.under), {"namespace": namespace, "profile": query.profile}
    total = Rows(db, "outcomes", pinned, **values).first("sum(runs)") or 0
    rows = Rows(db, "runs", pinned, **values).after(query.cursor, back=True, started=str, key=Serial)
    runs, cursor = take_page(rows, query.limit, RunView)
    shown = [_axis_run(_with_tree(run, overspent), _seen(reigns, pin_of(run)[1])) for run in runs]
    return views.AxisRunPage(shown, total, cursor)


def _with_tree(run: RunView, overspent: Overspent) -> RunView:
    return replace(run, flags=tuple(dict.fromkeys((*run.flags, *overspent.get(run.id, ())))))


def _recounts(db: Connection, namespace: str, overspent: Overspent) -> Iterator[_Tally]:
    """Each takes a run from the standing that it has alone to the one that it has with its tree."""
    for run_id in overspent:
        if (run := find_run(db, namespace, run_id)) and not run.is_dry:
            _, pin = pin_of(run)
            yield pin, standing_of(run), "", -1
            yield pin, standing_of(_with_tree(run, overspent)), "", 1


def _of_axis(db: Connection, namespace: str, query: queries.GetTrajectory | queries.ListAxisRuns) -> Rows:
    """Refuse a misspelt axis, which would else look unchanged. One that has history need not be declared."""
    changes = _changes(db, namespace, query.profile, "axis", query.axis)
    if query.axis is not None and query.axis not in AXES and not changes.first("1"):
        own = Rows(db, "own_axes", namespace=namespace).select("name", "ORDER BY rowid")
        check_axis(query.axis, [name for (name,) in own])
    return changes


def _reigns(changes: Rows) -> list[Reign]:
    """A change that was backfilled behind another never held the axis, so no run can have seen it."""
    reigns, latest = [Reign(0, None)], ""
    for seq, happened, value in changes.where(part="value").select("seq, happened, held", "ORDER BY seq"):
        if happened >= latest:
            reigns.append(Reign(seq, value))
            latest = happened
    return reigns


def _seen(reigns: Sequence[Reign], pin: int) -> Reign:
    return reigns[bisect_right(reigns, pin, lo=1, key=attrgetter("seq")) - 1]


def _pinned(reigns: Sequence[Reign], under: int | None) -> str:
    """The condition on the pins of the runs under a change."""
    if under is None:
        return "TRUE"
    if _seen(reigns, under).seq != under:
        return "FALSE"
    last = next((reign.seq - 1 for reign in reigns if reign.seq > under), _LAST_SEQ)
    return f"pin BETWEEN {under:d} AND {last:d}"


def _outcomes(tallies: Iterable[_Tally], reigns: Sequence[Reign]) -> defaultdict[int, views.RunOutcomes]:
    """By the `seq` of the change that the runs saw."""
    standings, claims = defaultdict[int, Counter[str]](Counter), defaultdict[int, Counter[str]](Counter)
    for pin, standing, claim, runs in tallies:
        seq = _seen(reigns, pin).seq
        standings[seq][standing] += runs
        if claim:
            claims[seq][claim] += runs
    by_seq = {
        seq: views.RunOutcomes(
            counted.total(),
            *(dict(each.most_common()) for each in (by_outcome(+counted), claims[seq], +counted)),
        )
        for seq, counted in standings.items()
    }
    return defaultdict(views.RunOutcomes, by_seq)


def _axis_run(run: RunView, reign: Reign) -> views.AxisRun:
    shared = {
        name: getattr(run, name) for name in views.AxisRun.__struct_fields__ if name in run.__struct_fields__
    }
    return views.AxisRun(under=reign.seq, value=reign.value, **shared)
