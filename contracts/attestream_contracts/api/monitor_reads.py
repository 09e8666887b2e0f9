"""What the role `monitor` may read: the log's hashes and clear fields, and no content.

What it may ask is listed, so that a new query or option is closed to it until it is added here.
"""

from typing import Any

import msgspec

from attestream_contracts.api import queries
from attestream_contracts.api.access import Caller
from attestream_contracts.errors import Code, Refused
from attestream_contracts.log.entry import UNREADABLE

MONITORS_QUERIES = {
    query.name
    for query in (
        *(queries.ReadLines, queries.GetCheckpoint, queries.GetKeys, queries.GetConsistency),
        *(queries.GetCosigned, queries.GetWitnesses, queries.GetOffer, queries.AddCosignature),
    )
}
_PAGING = ("after", "subject", "cursor", "until", "last")
_FIRST_SEALED_FORMAT = 2


def check_proof_query(caller: Caller | None, query: queries.Query[Any]) -> None:
    role = caller.role if caller else None
    if role == "reader" and isinstance(query, queries.AddCosignature):
        raise Refused(Code.FORBIDDEN, "a reader hands over no cosignature; use the role monitor")
    if role == "monitor" and (query.name not in MONITORS_QUERIES or _asks_for_content(query)):
        raise Refused(Code.FORBIDDEN, "the role monitor sees no content; this needs the role reader")


def _asks_for_content(query: queries.Query[Any]) -> bool:
    if not isinstance(query, queries.ReadLines):
        return False
    return query != queries.ReadLines(**{name: getattr(query, name) for name in _PAGING})


class _Versioned(msgspec.Struct, gc=False):
    format: int


_VERSIONED = msgspec.json.Decoder(_Versioned)


def shown_lines(caller: Caller | None, page: bytes) -> bytes:
    """A line of format 1 holds its content, and its hash can be checked only with all of it."""
    if caller and caller.role == "monitor" and not _is_sealed(page):
        raise Refused(
            Code.FORBIDDEN,
            "this part of the log has lines of format 1, or damaged ones, which hold content that the role "
            "monitor may not see; use a reader's token until the monitor is past them",
        )
    return page


def _is_sealed(page: bytes) -> bool:
    try:
        return all(line.format >= _FIRST_SEALED_FORMAT for line in _VERSIONED.decode_lines(page))
    except UNREADABLE:
        return False
