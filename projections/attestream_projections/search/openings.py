"""Each run's short text, in which any part of a word is found.

It has the run's names, and the beginning of its input, task and summary. An index of every three characters
in a row says which texts are worth reading. The newest wait outside it until there are enough: most change
again at their run's stop, and FTS5 writes a segment for each batch.
"""

from sqlite3 import Connection

from attestream_contracts.limits import MAX_SCANNED_CHARS
from attestream_contracts.runs.views import RunView
from attestream_projections.paging import first
from attestream_projections.search.passages import texts_in
from attestream_projections.search.words import Term, folded, unescaped

MAX_WAITING_TEXTS = 300
INDEXED_CHARS = 3

SCHEMA = """
CREATE TABLE texts (run INTEGER PRIMARY KEY, names TEXT NOT NULL, opening TEXT NOT NULL);
CREATE TABLE texts_waiting (run INTEGER PRIMARY KEY);
CREATE VIRTUAL TABLE trigrams USING fts5(
    names, opening, content='', detail=none, tokenize='trigram case_sensitive 1'
);
"""
_INDEX = "INSERT INTO trigrams (rowid, names, opening) SELECT * FROM texts WHERE run IN texts_waiting"
_UNINDEX = "INSERT INTO trigrams (trigrams, rowid, names, opening) VALUES ('delete', ?, ?, ?)"


def describe(db: Connection, key: int, run: RunView) -> None:
    labels = " ".join(f"{name}={value}" for name, value in run.labels.items())
    given = (
        "\n".join(texts_in(run.contract[name], "user")) for name in ("input", "task") if name in run.contract
    )
    row = key, _scanned(run.id, run.role, run.model, labels), _scanned(run.summary, *given)
    forget(db, key)
    db.execute("INSERT INTO texts VALUES (?, ?, ?)", row)
    db.execute("INSERT INTO texts_waiting VALUES (?)", (key,))


def _scanned(*parts: str | None) -> str:
    return folded("\n".join(unescaped(part[:MAX_SCANNED_CHARS]) for part in parts if part)).replace("\0", " ")


def forget(db: Connection, key: int) -> None:
    if row := db.execute("SELECT * FROM texts WHERE run = ?", (key,)).fetchone():
        db.execute("DELETE FROM texts WHERE run = ?", (key,))
        if not db.execute("DELETE FROM texts_waiting WHERE run = ?", (key,)).rowcount:
            db.execute(_UNINDEX, row)


def index_if_enough(db: Connection) -> None:
    if first(db, "SELECT count(*) FROM texts_waiting") > MAX_WAITING_TEXTS:
        db.execute(_INDEX)
        db.execute("DELETE FROM texts_waiting")


def purge(db: Connection) -> None:
    """FTS5 only marks what it is told to delete, until it merges all that it has."""
    db.execute("INSERT INTO trigrams (trigrams) VALUES ('optimize')")


def holds(term: Term) -> str:
    """A condition on a row of `texts`, whose one value is the term's text."""
    return f"instr({'names' if term.quoted and term.match else 'names || char(10) || opening'}, ?)"


def holding(db: Connection, term: Term) -> list[int]:
    """The runs whose text holds a term of at least `INDEXED_CHARS`."""
    starts = range(len(term.text) - INDEXED_CHARS + 1)
    parts = " ".join({f'"{term.text[at : at + INDEXED_CHARS]}"' for at in starts})
    likely = "SELECT rowid FROM trigrams(?) UNION ALL SELECT run FROM texts_waiting"
    found = db.execute(f"SELECT run FROM texts WHERE run IN ({likely}) AND {holds(term)}", (parts, term.text))
    return [key for (key,) in found]
