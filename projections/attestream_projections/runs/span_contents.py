"""The prompts, answers and errors of spans. A later span can make any of them the one that a run shows."""

from hashlib import blake2b
from sqlite3 import Connection

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from attestream_contracts.jsontext import encode
from attestream_contracts.runs.views import NULL
from attestream_contracts.spans.views import Content, with_logged

SCHEMA = """
CREATE TABLE span_contents (
    trace INTEGER, span TEXT, seq INTEGER NOT NULL, prompt BLOB, rest BLOB NOT NULL, UNIQUE (trace, span)
);
-- Each call of a run repeats its prompt, so that is kept once for a trace.
CREATE TABLE span_prompts (trace INTEGER, digest BLOB, prompt BLOB NOT NULL, UNIQUE (trace, digest));
"""

_NOTHING = Content()
_decode = msgspec.json.Decoder(Content).decode


def keep(db: Connection, trace: int, span_id: str, seq: int, content: Content) -> None:
    if content == _NOTHING:
        return
    prompt, digest = bytes(content.prompt), None
    if content.prompt != NULL:
        digest = blake2b(prompt, digest_size=16).digest()
        db.execute("INSERT OR IGNORE INTO span_prompts VALUES (?, ?, ?)", (trace, digest, prompt))
    row = (trace, span_id, seq, digest, encode(replace(content, prompt=NULL)))
    db.execute("REPLACE INTO span_contents VALUES (?, ?, ?, ?, ?)", row)


def find(db: Connection, trace: int, span_id: str) -> Content:
    """With that of its log records, each of which is kept under the span's id followed by its order."""
    rows = db.execute(
        "SELECT span, rest,"
        " (SELECT prompt FROM span_prompts WHERE (trace, digest) = (kept.trace, kept.prompt))"
        " FROM span_contents AS kept WHERE trace = ?1 AND span BETWEEN ?2 AND ?2 || '~' ORDER BY span",
        (trace, span_id),
    )
    found = {
        key: replace(_decode(rest), prompt=Raw(prompt) if prompt else NULL) for key, rest, prompt in rows
    }
    own = found.pop(span_id, _NOTHING)
    return with_logged(own, list(found.values())) if found else own


def forget(db: Connection, trace: int, through: int) -> None:
    """Up to this `seq`. What stands for an attachment stays, as it does in the entry."""
    db.execute(
        "UPDATE span_contents SET prompt = NULL,"
        " rest = CAST(json_remove(CAST(rest AS TEXT), '$.answer', '$.error') AS BLOB)"
        " WHERE trace = ? AND seq <= ?",
        (trace, through),
    )
    db.execute(
        "DELETE FROM span_prompts WHERE trace = :trace AND digest NOT IN"
        " (SELECT prompt FROM span_contents WHERE trace = :trace AND prompt IS NOT NULL)",
        {"trace": trace},
    )
