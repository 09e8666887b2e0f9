"""The runs that a query finds: by the index of words, or by a part of a word in their opening."""

from collections.abc import Iterator
from sqlite3 import Connection
from typing import Any

from attestream_contracts.jsontext import encode
from attestream_contracts.spans.decide import span_run_id
from attestream_projections.search import index, large, openings
from attestream_projections.search.words import terms_of

SCHEMA = f"""
{openings.SCHEMA}
{index.SCHEMA}
{large.SCHEMA}
"""

_OWNERS = """
SELECT DISTINCT traces.id, owner FROM json_each(?) AS hit
CROSS JOIN spans ON (trace, spans.id) = (json_extract(hit.value, '$[0]'), json_extract(hit.value, '$[1]'))
CROSS JOIN traces ON traces.key = trace WHERE namespace = ?
"""
_AMONG = "run IN (SELECT value FROM json_each(?))"
_KEYS = "SELECT runs.key FROM json_each(?) AS named CROSS JOIN runs ON (namespace, runs.id) = (?, value)"


def conditions(db: Connection, namespace: str, query: str) -> Iterator[tuple[Any, ...]]:
    """For each term, a condition on `facets` and then its values."""
    for term in terms_of(query):
        keys = _holding(db, namespace, term.match) if term.match else []
        if len(term.text) >= openings.INDEXED_CHARS:
            yield _AMONG, encode(keys + openings.holding(db, term)).decode()
        else:
            in_text = f"SELECT {openings.holds(term)} FROM texts WHERE texts.run = facets.run"
            yield f"({_AMONG} OR ({in_text}))", encode(keys).decode(), term.text


def _holding(db: Connection, namespace: str, match: str) -> list[int]:
    keys, spans = index.matching(db, match)
    ids = [span_run_id(*run) for run in db.execute(_OWNERS, (encode(spans).decode(), namespace))]
    return [*keys, *(key for (key,) in db.execute(_KEYS, (encode(ids).decode(), namespace)))]
