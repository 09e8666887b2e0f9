"""A request of many events: each chain's go in order, and different chains at once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from uuid import uuid4

from attestream_contracts.api.access import (
    Caller,
    check_may_send,
)
from attestream_contracts.api.wire import Rejection, Results
from attestream_contracts.chains.intake import read_submission
from attestream_contracts.errors import Refused
from attestream_contracts.jsontext import split_request
from attestream_contracts.log.erasure import ContentErased
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.namespaces.events import AttachmentErased
from attestream_contracts.runs.events import RunStarted
from attestream_services.ledger.waiting import Sender, WaitingEvent
from attestream_services.ledger.writer import Writer

_READ_BY_OTHERS = ("profile", "settings", "hold")
_ERASURES = (ContentErased, AttachmentErased)
"""Whether one is held can depend on any other chain."""


def read_request(namespace: str, body: bytes, caller: Caller) -> list[WaitingEvent | Rejection]:
    request_id = uuid4().hex
    senders = defaultdict[ChainName, Sender](partial(Sender, caller))
    items: list[WaitingEvent | Rejection] = []
    for number, text in enumerate(split_request(body), 1):
        try:
            sent = read_submission(namespace, text, f"{request_id}-{number}")
            check_may_send(caller, sent.type, sent.source)
        except Refused as refusal:
            items.append(Rejection(refusal.error))
        else:
            items.append(WaitingEvent(sent, senders[sent.chain]))
    return items


async def take_request(writer: Writer, items: list[WaitingEvent | Rejection]) -> Results:
    for wave in waves(item for item in items if isinstance(item, WaitingEvent)):
        for done in [writer.submit(name, events) for name, events in wave.items()]:
            await done
    return Results([item if isinstance(item, Rejection) else item.result for item in items])


def waves(events: Iterable[WaitingEvent]) -> Iterator[dict[ChainName, list[WaitingEvent]]]:
    """Cut a request wherever one chain's decision could depend on another's.

    So a request means what it would mean one event at a time: a parent's stop may be followed by
    its continuation, a run pins the profile change that stands before it, and an axis may be used
    right after it is declared.
    """
    wave: dict[ChainName, list[WaitingEvent]] = {}
    parents: set[ChainName] = set()
    ever_named: set[ChainName] = set()
    read_by_others: str | None = None
    for item in events:
        name, event = item.sent.chain, item.sent.event
        erases = type(event) in _ERASURES
        if name in wave and type(event) is not RunStarted and name not in parents and not erases:
            wave[name].append(item)  # as most events do, it only follows its chain's last
            continue
        parent = (
            name._replace(id=event.parent.run) if isinstance(event, RunStarted) and event.parent else None
        )
        read_as = "erasure" if erases else name.kind if name.kind in _READ_BY_OTHERS else None
        if type(event) is RunStarted and name in ever_named:  # its children's next events inherit from it
            read_as = "late parent"
        if wave and (parent in wave or name in parents or read_by_others != read_as):
            yield wave
            wave, parents = {}, set()
        wave.setdefault(name, []).append(item)
        read_by_others = read_as
        if parent:
            parents.add(parent)
            ever_named.add(parent)
    if wave:
        yield wave
