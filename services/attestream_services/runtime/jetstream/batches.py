"""Appends of many chains at once. A single server syncs each message, or a whole atomic batch."""

import asyncio
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple
from uuid import uuid4

from attestream.transport.link import Link, Unreachable
from attestream_contracts.errors import Code, Refused
from attestream_contracts.limits import KIB
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.streams import LOG

MIN_BATCH_COMMITS = 7
"""A batch costs the broker as much as six single commits."""
MAX_BATCHED_BYTES = 64 * KIB
"""Of one commit. The broker writes a batch twice, which for a larger one costs more than its sync."""
REST_S = 1.0
"""After a batch has failed. Where ledgers share chains, the next would too."""


class _Waiting(NamedTuple):
    subject: str
    payload: bytes
    last_position: int
    turn: asyncio.Future[int | None]
    """Its position, or None if it is to be sent alone."""


class Appender:
    """As `Log.append`, for callers that each have at most one commit of a chain under way."""

    def __init__(self, link: Link) -> None:
        self._link, self._log = link, Log(link)
        self._waiting: list[_Waiting] = []
        self._sending: asyncio.Task[None] | None = None
        self._alone, self._rests_until = 0, 0.0

    async def append(self, subject: str, payload: bytes, last_position: int) -> int:
        is_busy = self._sending or self._alone + 1 >= MIN_BATCH_COMMITS
        if is_busy and len(payload) <= MAX_BATCHED_BYTES and monotonic() >= self._rests_until:
            turn = asyncio.get_running_loop().create_future()
            self._waiting.append(_Waiting(subject, payload, last_position, turn))
            self._sending = self._sending or asyncio.create_task(self._send_waiting())
            if position := await turn:
                return int(position)
        self._alone += 1
        try:
            return await self._log.append(subject, payload, last_position)
        finally:
            self._alone -= 1

    async def _send_waiting(self) -> None:
        while commits := self._waiting:
            self._waiting, outcomes = [], partial(_settle, commits)
            try:
                outcomes(await self._store(commits) if len(commits) >= MIN_BATCH_COMMITS else None)
            except Exception as error:
                self._rests_until = monotonic() + REST_S
                outcomes(error)
        self._sending = None

    async def _store(self, commits: Sequence[_Waiting]) -> int | None:
        """Gives the first one's position, or None if certainly none is stored."""
        if monotonic() >= self._rests_until:
            if await api.takes_batches(self._link, LOG) and (
                first := await _store_batch(self._link, commits)
            ):
                return first
            self._rests_until = monotonic() + REST_S
        return None


def _settle(commits: Sequence[_Waiting], outcome: int | Exception | None) -> None:
    for offset, commit in enumerate(commits):
        if commit.turn.done():  # its caller was cancelled
            continue
        if isinstance(outcome, Exception):
            commit.turn.set_exception(outcome)
        else:
            commit.turn.set_result(outcome and outcome + offset)


async def _store_batch(link: Link, commits: Sequence[_Waiting]) -> int | None:
    """None if a guard has failed. The broker then stores none, and does not say whose it was."""
    batch = {"Nats-Batch-Id": uuid4().hex[:16]}
    first, *middle, last = (
        (it.subject, it.payload, api.guard(it.last_position) | batch | {"Nats-Batch-Sequence": str(number)})
        for number, it in enumerate(commits, 1)
    )
    # An empty answer shows that the broker has begun a batch. One that knows of none stores each by itself.
    if (await link.request(*first, api.BROKER_TIMEOUT_S)).payload:
        raise Unreachable("the broker did not begin a batch of commits; try again")
    for message in middle:
        await link.publish(*message)
    last[2]["Nats-Batch-Commit"] = "1"
    try:
        answer = await api.write(link, *last)
    except Refused as refusal:
        if isinstance(refusal, api.BrokerError) and refusal.number in api.WRONG_LAST_SEQUENCE:
            return None
        if refusal.code == Code.STORAGE_FULL:
            raise
        raise Unreachable(refusal.message) from None
    if answer.get("count") != len(commits) or answer["seq"] < len(commits):
        raise Unreachable("the broker did not acknowledge a whole batch of commits; try again")
    return int(answer["seq"]) - len(commits) + 1
