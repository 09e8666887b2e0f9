"""Where the log records of each span are, and the endings that wait for their span to be placed."""

from sqlite3 import Connection
from typing import Any

from attestream_contracts.log.entry import Record
from attestream_contracts.spans.events import Ending, OtelLog
from attestream_contracts.spans.logs import log_order, worst_ending
from attestream_contracts.spans.views import content_of_log
from attestream_projections.places import Place, place_of
from attestream_projections.runs import span_contents

SCHEMA = """
CREATE TABLE span_logs (
    trace INTEGER, span TEXT, place TEXT, position INTEGER NOT NULL, seq INTEGER NOT NULL, hash BLOB NOT NULL,
    PRIMARY KEY (trace, span, place)
) WITHOUT ROWID;
-- What records have said that no run shows yet. An empty ending stands for content alone.
CREATE TABLE unjoined_logs (
    trace INTEGER, span TEXT, ending TEXT, PRIMARY KEY (trace, span, ending)
) WITHOUT ROWID;
"""


def add(db: Connection, trace: int, position: int, record: Record[Any], log: OtelLog) -> None:
    place, order = place_of(position, [record]), log_order(record)
    row = trace, log.span_id, order, position, place.seq, place.hash
    db.execute("INSERT INTO span_logs VALUES (?, ?, ?, ?, ?, ?)", row)
    db.execute("REPLACE INTO unjoined_logs VALUES (?, ?, ?)", (trace, log.span_id, log.ending or ""))
    span_contents.keep(db, trace, f"{log.span_id} {order}", place.seq, content_of_log(record, log))


def take_joinable(db: Connection, trace: int) -> dict[str, Ending | None]:
    """The spans that have come and have new log records, each with the ending that those show."""
    endings: dict[str, Ending | None] = {}
    for span, ending in db.execute(
        "DELETE FROM unjoined_logs WHERE trace = ?1"
        " AND EXISTS (SELECT 1 FROM spans WHERE trace = ?1 AND id = span) RETURNING span, ending",
        (trace,),
    ).fetchall():
        endings[span] = worst_ending((endings.get(span), ending))
    return endings


def places(db: Connection, trace: int, span_id: str) -> list[Place]:
    select = "SELECT position, seq, 1, hash FROM span_logs WHERE (trace, span) = (?, ?) ORDER BY place"
    return [Place(*row) for row in db.execute(select, (trace, span_id))]
