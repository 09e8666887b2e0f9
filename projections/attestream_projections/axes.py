"""The axes projection: each profile's changes, in the order in which they happened."""

from collections.abc import Sequence
from sqlite3 import Connection

import msgspec

from attestream_contracts.entry import Record
from attestream_contracts.events import AxisChanged
from attestream_contracts.jsontext import encode
from attestream_contracts.profile import check_axis
from attestream_contracts.queries import GetTrajectory, ListAxes, ListProfiles
from attestream_contracts.subjects import ChainName
from attestream_contracts.times import parse_time
from attestream_contracts.views import Axes, AxisChange, AxisView, ProfilePage, ProfileView, Trajectory
from attestream_projections.paging import Serial, read_cursor, take_page
from attestream_projections.projection import Projection

# Beside max(), SQLite takes a bare column from the row that holds the maximum.
_LATEST = "max(printf('%s %016d', happened, seq))"


def change_of(record: Record, event: AxisChanged) -> AxisChange:
    return AxisChange(
        axis_name=event.axis_name,
        old_value=event.old_value and event.old_value.strip(),
        new_value=event.new_value.strip(),
        reason=event.reason.strip(),
        recorder=event.recorder,
        evidence_refs=event.evidence_refs or [],
        time=record.entry.time,
        recordedtime=record.entry.recordedtime,
        seq=record.entry.seq,
        hash=record.hash,
    )


def list_profiles(db: Connection, namespace: str, query: ListProfiles) -> ProfilePage:
    (last,) = read_cursor(query.cursor, tuple[str]) if query.cursor else ("",)
    rows = db.execute(
        f"SELECT profile, count(DISTINCT axis), count(*), {_LATEST}, time FROM changes"
        " WHERE namespace = ? AND profile > ? GROUP BY profile ORDER BY profile",
        (namespace, last),
    )
    views = ((encode(ProfileView(name, axes, count, time)), name) for name, axes, count, _, time in rows)
    profiles, cursor = take_page(views, query.limit, ProfileView)
    total = db.execute("SELECT count(DISTINCT profile) FROM changes WHERE namespace = ?", (namespace,))
    return ProfilePage(profiles, total.fetchone()[0], cursor)


def list_axes(db: Connection, namespace: str, query: ListAxes) -> Axes:
    rows = db.execute(
        f"SELECT count(*), {_LATEST}, view FROM changes"
        " WHERE namespace = ? AND profile = ? GROUP BY axis ORDER BY axis",
        (namespace, query.profile),
    )
    latest = ((count, msgspec.json.decode(view, type=AxisChange)) for count, _, view in rows)
    return Axes([AxisView(last.axis_name, count, last.new_value, last.time) for count, last in latest])


def get_trajectory(db: Connection, namespace: str, query: GetTrajectory) -> Trajectory:
    matching, values = "FROM changes WHERE namespace = ? AND profile = ?", [namespace, query.profile]
    if query.axis is not None:
        check_axis(query.axis)
        matching += " AND axis = ?"
        values.append(query.axis)
    last = read_cursor(query.cursor, tuple[str, Serial]) if query.cursor else ("", 0)
    rows = db.execute(
        f"SELECT view, happened, seq {matching} AND (happened, seq) > (?, ?) ORDER BY happened, seq",
        (*values, *last),
    )
    changes, cursor = take_page(rows, query.limit, AxisChange)
    return Trajectory(changes, db.execute(f"SELECT count(*) {matching}", values).fetchone()[0], cursor)


class AxesProjection(Projection):
    name = "axes"
    layout = 1
    kinds = frozenset({"profile"})
    schema = """
        CREATE TABLE changes (
            namespace TEXT NOT NULL, profile TEXT NOT NULL, axis TEXT NOT NULL,
            happened TEXT NOT NULL, seq INTEGER NOT NULL, time TEXT NOT NULL, view BLOB NOT NULL
        );
        CREATE INDEX trajectories ON changes (namespace, profile, axis, happened, seq);
    """

    def __init__(self) -> None:
        self.answerers = {ListProfiles: list_profiles, ListAxes: list_axes, GetTrajectory: get_trajectory}

    def apply(self, db: Connection, chain: ChainName, records: Sequence[Record]) -> None:
        for record in records:
            if isinstance(record.event, AxisChanged):
                change = change_of(record, record.event)
                place = (change.axis_name, parse_time(change.time).key, change.seq, change.time)
                db.execute(
                    "INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?, ?)",
                    (chain.namespace, chain.id, *place, encode(change)),
                )
