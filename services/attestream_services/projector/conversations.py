"""Pages of messages. No store holds any: they are folded from the runs' steps when they are read."""

from bisect import bisect_left
from collections.abc import AsyncIterator, Mapping
from copy import deepcopy
from itertools import accumulate, islice

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from attestream.transport.client import Client
from attestream.transport.reading import attachment_if_kept, attachments_of, filled
from attestream_contracts.api.queries import GetConversation, GetRun, ListMessages, ListSteps
from attestream_contracts.conversation import MessagePage, Turn, closing, following, opening
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_PAGE_BYTES
from attestream_contracts.log.data import Attachment
from attestream_contracts.messages.transcript import Transcript
from attestream_contracts.runs.views import RunView, StepPage, StepView
from attestream_contracts.spans.logs import with_attached_logs
from attestream_projections.paging import Serial, is_full, read_cursor, write_cursor
from attestream_projections.runs.conversations import Part, parts_of
from attestream_projections.store import Store
from attestream_services.runtime.feed import Feed

BATCH_STEPS = 32
MAX_PAGE_BATCHES = 300
"""So that a page ends in time, however few of a run's steps say anything."""
_SAID = ("input", "task", "output", "result", "summary", "error", "attributes")


class _Place(msgspec.Struct, array_like=True):
    """The start of a batch of steps, with what must be remembered of the messages before it."""

    part: Part
    steps: str | None
    transcript: Transcript
    given: Serial = 0
    """How many of the batch's messages earlier pages had."""


async def read_messages(
    store: Store, feed: Feed, client: Client, namespace: str, query: ListMessages | GetConversation
) -> MessagePage:
    begun = read_cursor(query.cursor, _Place) if query.cursor else None
    await feed.wait_for(query.after)
    with feed.reading():
        parts = parts_of(store.db, namespace, query)
    messages, size, batches = list[Turn](), 0, 0
    async for place, turns in _Reader(feed, client, namespace, query.producer).batches(parts, begun):
        if (batches := batches + 1) > MAX_PAGE_BATCHES:
            return MessagePage(messages, write_cursor(place))
        for given, turn in islice(enumerate(turns), place.given, None):
            if is_full(len(messages), size, query.limit):
                return MessagePage(messages, write_cursor(replace(place, given=given)))
            messages.append(turn)
            size += len(encode(turn))
    return MessagePage(messages, None)


class _Reader:
    """Reads as its asker would, and so sees what is private and not what is erased or another producer's."""

    def __init__(self, feed: Feed, client: Client, namespace: str, producer: str | None) -> None:
        self._feed, self._client, self._namespace, self._producer = feed, client, namespace, producer

    async def batches(
        self, parts: list[Part], begun: _Place | None
    ) -> AsyncIterator[tuple[_Place, list[Turn]]]:
        transcript = begun.transcript if begun else Transcript()
        for part in parts[bisect_left(parts, begun.part) if begun else 0 :]:
            cursor, given = (begun.steps, begun.given) if begun and part == begun.part else (None, 0)
            run = await self._run(part.run)
            while True:
                place = _Place(part, cursor, deepcopy(transcript), given)
                if part.is_ending:
                    yield place, list(closing(transcript, run))
                    break
                page = await self._steps(part.run, cursor, BATCH_STEPS)
                yield place, list((following if cursor else opening)(transcript, run, page.steps))
                if page.next is None:
                    break
                cursor, given = page.next, 0

    async def _run(self, run_id: str) -> RunView:
        run = await self._feed.answer(self._namespace, GetRun(run=run_id, producer=self._producer))
        assert isinstance(run, RunView)
        return filled(run, await self._fetch(run.attachments))

    async def _steps(self, run_id: str, cursor: str | None, limit: int) -> StepPage:
        asked = ListSteps(run=run_id, cursor=cursor, limit=limit, producer=self._producer)
        page = await self._feed.answer(self._namespace, asked)
        assert isinstance(page, StepPage)
        sizes = accumulate(sum(item.size for item in _lacking(step).values()) for step in page.steps)
        if (fitting := max(1, sum(size <= MAX_PAGE_BYTES for size in sizes))) < len(page.steps):
            return await self._steps(run_id, cursor, fitting)
        return replace(
            page, steps=[with_attached_logs(step | await self._fetch(_lacking(step))) for step in page.steps]
        )

    async def _fetch(self, attachments: Mapping[str, Attachment]) -> dict[str, Raw]:
        wanted = {
            name: item.digest
            for name, item in attachments.items()
            if name.partition(".")[0] in _SAID and not item.erased
        }
        found = {
            name: await attachment_if_kept(self._client, self._namespace, wanted[name]) for name in wanted
        }
        return {name: Raw(stored[1]) for name, stored in found.items() if stored}


def _lacking(step: StepView) -> dict[str, Attachment]:
    return {name: item for name, item in attachments_of(step).items() if name not in step}
