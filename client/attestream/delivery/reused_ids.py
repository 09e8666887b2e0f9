"""Sending a run's events again under another id, when the ledger says that its own was taken."""

import logging

from attestream.delivery.recorder import Item
from attestream.delivery.spool import Spooled
from attestream_contracts.errors import Code, Error, quoted
from attestream_contracts.jsontext import decode_fields, encode, raw, text_of
from attestream_contracts.runs.reuse import PARENT, RUN, is_substitute, mark_in, substitute_id

log = logging.getLogger("attestream")


def redirected(event: Item | Spooled, line: bytes, error: Error) -> bytes | None:
    """The line that the ledger will take, or None if its refusal has another cause."""
    if error.code == Code.RUN_ALREADY_STARTED:
        is_told = event.type == "run.started" and isinstance(event, Item) and event.waiter
        return None if is_told else _with_substitute(event.type, line)
    if error.code == Code.ID_CONFLICT and event.type == "run.started":
        return _with_substitute_parent(line)
    return None


def _with_substitute(event_type: str, line: bytes) -> bytes | None:
    fields = decode_fields(line)
    run_id = text_of(fields["subject"]).removeprefix("run/")
    if substitute := _substitute(run_id, mark_in(text_of(fields["id"]), RUN)):
        if event_type == "run.started":
            message = "there already is a run %s, so this one is recorded as %s; give each run a new id"
            log.warning(message, quoted(run_id), quoted(substitute))
        return encode(fields | {"subject": raw(f"run/{substitute}")})
    return None


def _with_substitute_parent(line: bytes) -> bytes | None:
    fields = decode_fields(line)
    data = decode_fields(fields["data"])
    parent = decode_fields(data["parent"]) if "parent" in data else None
    if parent and (substitute := _substitute(text_of(parent["run"]), mark_in(text_of(fields["id"]), PARENT))):
        return encode({**fields, "data": {**data, "parent": parent | {"run": raw(substitute)}}})
    return None


def _substitute(run_id: str, mark: str) -> str | None:
    return substitute_id(run_id, mark) if mark and not is_substitute(run_id, mark) else None
