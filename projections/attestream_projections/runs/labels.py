"""Dealing lineage labels (`01`, `01-01`, `01-02-01`). Stream order decides, so a rebuild deals the same."""

from sqlite3 import Connection

from attestream_projections.runs.naming import is_label

SCHEMA = """
CREATE TABLE lineage_labels (
    folder TEXT NOT NULL, label TEXT NOT NULL, PRIMARY KEY (folder, label)
) WITHOUT ROWID;
CREATE TABLE highest_labels (
    folder TEXT NOT NULL, above TEXT NOT NULL, highest INTEGER NOT NULL, PRIMARY KEY (folder, above)
) WITHOUT ROWID;
"""
_ROOTS = ""


def deal_label(db: Connection, folder: str, wanted: str | None, parents_label: str | None) -> str:
    """The label that the run asks for if it is free, else the next below its parent, else the next root."""
    folder = folder.casefold()  # folders that differ only in case are one folder on some file systems
    if wanted and is_label(wanted) and not _is_taken(db, folder, wanted):
        label = wanted
    else:
        label = _next(db, folder, parents_label or _ROOTS)
        if not is_label(label):
            label = _next(db, folder, _ROOTS)
    db.execute("INSERT INTO lineage_labels VALUES (?, ?)", (folder, label))
    above, _, last = label.rpartition("-")
    db.executemany(
        "INSERT INTO highest_labels VALUES (?, ?, ?)"
        " ON CONFLICT DO UPDATE SET highest = max(highest, excluded.highest)",
        [(folder, above, int(last)), (folder, _ROOTS, int(label.partition("-")[0]))],
    )
    return label


def _is_taken(db: Connection, folder: str, label: str) -> bool:
    found = db.execute("SELECT 1 FROM lineage_labels WHERE folder = ? AND label = ?", (folder, label))
    return found.fetchone() is not None


def _next(db: Connection, folder: str, above: str) -> str:
    found = db.execute("SELECT highest FROM highest_labels WHERE folder = ? AND above = ?", (folder, above))
    (highest,) = found.fetchone() or (0,)
    return f"{above}-{highest + 1:02}".removeprefix("-")
