"""Reads as people want them: every page, and attachments back in their fields."""

from collections.abc import AsyncIterator, Mapping
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from attestream._client import Client
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import text_of, value_of
from attestream_contracts.limits import MAX_PAGE_BYTES, MAX_SHOWN_ATTACHMENT_BYTES
from attestream_contracts.notes import Attachment
from attestream_contracts.outcome import flatten_summary
from attestream_contracts.queries import Paged, Query
from attestream_contracts.tracking.views import (
    ObservedMessage,
    ObservedMessages,
    TrackedItem,
    TrackedItems,
    displayed,
)
from attestream_contracts.views import RunView, StepPage

AnswerT = TypeVar("AnswerT")
WithTextT = TypeVar("WithTextT", TrackedItem, ObservedMessage)


async def read(client: Client, namespace: str, query: Query[AnswerT]) -> AnswerT:
    """Ask, and fetch the attachments that the answer shows. No projection ever holds their content."""
    answer = await client.ask(namespace, query)
    fetcher = _Fetcher(client, namespace)
    match answer:
        case RunView():
            return cast(AnswerT, _filled(answer, await fetcher.fetch(answer.attachments)))
        case StepPage():
            for step in answer.steps:
                attached = msgspec.json.decode(step["attachments"], type=dict[str, Attachment])
                # A producer's own key never replaces what the ledger says, such as `flags`.
                step |= await fetcher.fetch({name: attached[name] for name in attached if name not in step})
        case TrackedItems(items):
            items[:] = [displayed(await fetcher.with_text(item)) for item in items]
        case ObservedMessages(messages):
            messages[:] = [await fetcher.with_text(message) for message in messages]
    return answer


async def read_pages(client: Client, namespace: str, query: Paged[AnswerT]) -> AsyncIterator[AnswerT]:
    while True:
        page = await read(client, namespace, query)
        yield page
        if (cursor := cast(Any, page).next) is None:
            return
        query = replace(query, cursor=cursor, after=None)


class _Fetcher:
    """Fetches for one answer. What is too large for it stays a digest, to be asked for by itself."""

    def __init__(self, client: Client, namespace: str) -> None:
        self._client = client
        self._namespace = namespace
        self._room = MAX_PAGE_BYTES

    async def fetch(self, attachments: Mapping[str, Attachment]) -> dict[str, Raw]:
        fields = {}
        for name, attachment in attachments.items():
            if attachment.size > min(self._room, MAX_SHOWN_ATTACHMENT_BYTES):
                continue
            try:
                _, content = await self._client.attachment(self._namespace, attachment.digest)
            except Refused as refusal:
                if refusal.code != Code.NOT_FOUND:
                    raise
            else:
                fields[name] = Raw(content)
                self._room -= attachment.size
        return fields

    async def with_text(self, view: WithTextT) -> WithTextT:
        fields = await self.fetch({name: each for name, each in view.attachments.items() if name == "text"})
        return replace(view, text=text_of(fields["text"])) if fields else view


def _filled(run: RunView, fields: dict[str, Raw]) -> RunView:
    if "summary" in fields:
        summary = fields.pop("summary")
        run = replace(run, summary=flatten_summary(value_of(summary)) or text_of(summary))
    return replace(run, result=fields.pop("result", run.result), contract=run.contract | fields)
