"""The runs that a query finds.

Beside the index of words, each run has a short text in which any part of a word is found: its names, and the
beginning of its input, task and summary.
"""

from collections.abc import Iterator
from sqlite3 import Connection
from typing import Any

from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_SCANNED_CHARS
from attestream_contracts.runs.views import RunView
from attestream_contracts.spans.decide import span_run_id
from attestream_projections.search import index, large
from attestream_projections.search.passages import texts_in
from attestream_projections.search.words import folded, terms_of, unescaped

SCHEMA = f"""
CREATE TABLE texts (run INTEGER PRIMARY KEY, names TEXT NOT NULL, opening TEXT NOT NULL);
{index.SCHEMA}
{large.SCHEMA}
"""

_OWNERS = """
SELECT DISTINCT traces.id, owner FROM json_each(?) AS hit
CROSS JOIN spans ON (trace, spans.id) = (json_extract(hit.value, '$[0]'), json_extract(hit.value, '$[1]'))
CROSS JOIN traces ON traces.key = trace WHERE namespace = ?
"""
_KEYS = "SELECT runs.key FROM json_each(?) AS named CROSS JOIN runs ON (namespace, runs.id) = (?, value)"


def describe(db: Connection, key: int, run: RunView) -> None:
    labels = " ".join(f"{name}={value}" for name, value in run.labels.items())
    given = (
        "\n".join(texts_in(run.contract[name], "user")) for name in ("input", "task") if name in run.contract
    )
    row = key, _scanned(run.id, run.role, run.model, labels), _scanned(run.summary, *given)
    db.execute("REPLACE INTO texts VALUES (?, ?, ?)", row)


def _scanned(*parts: str | None) -> str:
    return folded("\n".join(unescaped(part[:MAX_SCANNED_CHARS]) for part in parts if part)).replace("\0", " ")


def forget(db: Connection, key: int) -> None:
    db.execute("DELETE FROM texts WHERE run = ?", (key,))


def conditions(db: Connection, namespace: str, query: str) -> Iterator[tuple[Any, ...]]:
    """For each term, a condition on `facets` and then its values."""
    for term in terms_of(query):
        scanned = "names" if term.quoted and term.match else "names || char(10) || opening"
        in_text = f"instr((SELECT {scanned} FROM texts WHERE texts.run = facets.run), ?)"
        keys = encode(_holding(db, namespace, term.match) if term.match else []).decode()
        yield f"(run IN (SELECT value FROM json_each(?)) OR {in_text})", keys, term.text


def _holding(db: Connection, namespace: str, match: str) -> list[int]:
    keys, spans = index.matching(db, match)
    ids = [span_run_id(*run) for run in db.execute(_OWNERS, (encode(spans).decode(), namespace))]
    return [*keys, *(key for (key,) in db.execute(_KEYS, (encode(ids).decode(), namespace)))]
