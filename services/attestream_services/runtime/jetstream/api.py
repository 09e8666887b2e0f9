"""Calls to JetStream's request API."""

import asyncio
from base64 import b64decode
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import msgspec

from attestream.transport import majority
from attestream.transport.link import Link, Unreachable
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.log.entry import Commit

BROKER_TIMEOUT_S = 5.0
LATE_ANSWER_S = 1.0
"""After this long, the broker is asked whether it has dropped a write."""
LEASE_S = 0.5
"""With `MAX_PEER_SILENCE_S`, less than the 4 s after which followers begin to elect another leader."""
NEW_LEADER_WAIT_S = 2.0

NO_MESSAGE = 10037
NO_STREAM = majority.NO_STREAM
_WRONG_STREAM = 10060
WRONG_LAST_SEQUENCE = (10071, 10164)
_FULL = (10023, 10028, 10047, 10077)


class BrokerError(Refused):
    """JetStream said no. To a user that is an outage; `number` tells the services more."""

    def __init__(self, number: int, description: str) -> None:
        self.number, self.description = number, description
        if number in _FULL:
            cause = description.rpartition(": ")[2]  # without the path of its file
            super().__init__(Code.STORAGE_FULL, f"the broker has no room ({cause}); free some space")
        else:
            super().__init__(Code.UNAVAILABLE, f"the broker says: {description}; try again")


async def _exchange(link: Link, subject: str, payload: bytes, headers: dict[str, str] | None) -> Any:
    reply = msgspec.json.decode((await link.request(subject, payload, headers, BROKER_TIMEOUT_S)).payload)
    if error := reply.get("error"):
        raise BrokerError(error.get("err_code", 0), error.get("description", "no reason given"))
    return reply


async def call(link: Link, operation: str, request: object = None) -> Any:
    return await _exchange(link, f"$JS.API.{operation}", b"" if request is None else encode(request), None)


class Frozen(Refused):
    """On 2.15, one failed write makes a stream drop all others in silence until its server restarts."""

    def __init__(self) -> None:
        super().__init__(
            Code.STORAGE_FULL,
            "the broker has no room, or its disk has failed; free some space, "
            "and restart the broker unless `attestream up` runs it",
        )


_frozen: WeakKeyDictionary[Link, tuple[int, list[str]]] = WeakKeyDictionary()
"""Of the last dropped write: the link's count of reconnections, which a restart raises, and its stream."""


def _stream_prefix(subject: str) -> list[str]:
    return subject.split(".")[:2]


def check_writable(link: Link) -> None:
    if link in _frozen and _frozen[link][0] == link.connection.stats["reconnects"]:
        raise Frozen


async def _is_overtaken(link: Link, subject: str) -> bool:
    """Whether a later write, which no stream takes, is refused first. A single server answers in order."""
    with suppress(Refused):
        try:
            await _exchange(link, subject, b"", {"Nats-Expected-Stream": "."})
        except BrokerError as error:
            if error.number == _WRONG_STREAM:
                streams = (await call(link, "STREAM.NAMES", {"subject": subject}))["streams"]
                return not await is_replicated(link, streams[0])
    return False


async def write(link: Link, subject: str, payload: bytes, headers: dict[str, str] | None) -> Any:
    async def give_up_if_dropped() -> None:
        if await _is_overtaken(link, subject):
            dropped.reschedule(0)

    # A timer, since a task for each write would slow those that are answered at once.
    loop, checks = asyncio.get_running_loop(), []
    timer = loop.call_later(LATE_ANSWER_S, lambda: checks.append(loop.create_task(give_up_if_dropped())))
    try:
        async with asyncio.timeout(None) as dropped:
            return await _exchange(link, subject, payload, headers)
    except TimeoutError:
        _frozen[link] = link.connection.stats["reconnects"], _stream_prefix(subject)
        raise Frozen from None
    finally:
        timer.cancel()
        for check in checks:
            check.cancel()


def guard(last_sequence: int) -> dict[str, str]:
    """Headers with which a message is stored only if its subject's last one is there (0: it has none)."""
    return {"Nats-Expected-Last-Subject-Sequence": str(last_sequence)}


async def store(link: Link, subject: str, payload: bytes, headers: dict[str, str] | None = None) -> int:
    """Publish to a stream, and give the sequence at which the broker stored the message."""
    sequence: int = (await write(link, subject, payload, headers)).get("seq", 0)
    if sequence < 1:  # a cluster can acknowledge with 0 what it has not stored
        raise Unreachable("the broker acknowledged a write without storing it; try again")
    if link in _frozen and _frozen[link][1] == _stream_prefix(subject):
        del _frozen[link]
    return sequence


class _Lease(NamedTuple):
    until: float
    reconnects: int
    """Another connection may lead to the other side of a partition."""
    replicated: bool
    atomic: bool


_leases: WeakKeyDictionary[Link, dict[str, _Lease]] = WeakKeyDictionary()


_old_leaders: WeakKeyDictionary[Link, dict[str, tuple[str, float]]] = WeakKeyDictionary()
"""Each stream's leader on nats-server 2.10, and from when it is believed."""


def _time_to_apply(link: Link, stream: str, info: Any) -> float:
    """Before 2.11, a new leader answers before it has applied all that the last one acknowledged.

    It learns that those writes are committed once a majority is `current` with it, and then applies them.
    """
    config = info["config"]
    if config.get("num_replicas", 1) == 1 or "_nats.ver" in config.get("metadata", {}):  # set since 2.11
        return 0
    leaders, leader = _old_leaders.setdefault(link, {}), info["cluster"]["leader"]
    if 1 + sum(peer["current"] for peer in info["cluster"]["replicas"]) <= config["num_replicas"] / 2:
        leaders.pop(stream, None)
        raise Unreachable(f"stream {stream} has a new leader, which its servers do not follow yet; try again")
    if stream not in leaders or leaders[stream][0] != leader:
        leaders[stream] = leader, monotonic() + NEW_LEADER_WAIT_S
    return leaders[stream][1] - monotonic()


async def leader_info(link: Link, stream: str) -> Any:
    """Without a leader any replica answers, and a leader that is cut off goes on answering for a while."""
    asked = monotonic()
    info = await call(link, f"STREAM.INFO.{stream}")
    if not majority.has_majority(info):
        raise Unreachable(f"stream {stream} has no leader with a majority of its servers; try again")
    if (wait_s := _time_to_apply(link, stream, info)) > 0:
        await asyncio.sleep(wait_s)
        return await leader_info(link, stream)
    replicated = info["config"].get("num_replicas", 1) > 1
    atomic = info["config"].get("allow_atomic", False)
    lease = _Lease(asked + LEASE_S, link.connection.stats["reconnects"], replicated, atomic)
    _leases.setdefault(link, {})[stream] = lease
    return info


async def _lease(link: Link, stream: str) -> _Lease:
    lease = _leases.get(link, {}).get(stream)
    if not lease or monotonic() > lease.until or lease.reconnects != link.connection.stats["reconnects"]:
        await leader_info(link, stream)
    return _leases[link][stream]


async def is_replicated(link: Link, stream: str) -> bool:
    return (await _lease(link, stream)).replicated


async def takes_batches(link: Link, stream: str) -> bool:
    """A cluster shares its syncs by itself, and a replica that is not yet upgraded could not read a batch."""
    lease = await _lease(link, stream)
    return lease.atomic and not lease.replicated


async def get_message(link: Link, stream: str, **selector: str | int) -> Commit | None:
    """One message, from the stream's leader: by `seq`, `last_by_subj`, or `seq` and `next_by_subj`."""
    await _lease(link, stream)
    try:
        message = (await call(link, f"STREAM.MSG.GET.{stream}", selector))["message"]
    except BrokerError as error:
        if error.number == NO_MESSAGE:
            return None
        raise
    read = Commit.stored if stream == majority.LOG else Commit
    return read(message["seq"], message["subject"], b64decode(message.get("data", "")))
