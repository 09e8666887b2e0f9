"""Reads as people want them: every page, and attachments back in their fields."""

import logging
from collections.abc import AsyncIterator, Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict, TypeVar, cast

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from attestream.transport.client import Client
from attestream.transport.link import ignoring
from attestream_contracts.api import queries
from attestream_contracts.chains.records import read_disclosed
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode, raw, text_of, value_of
from attestream_contracts.limits import MAX_PAGE_BYTES, MAX_PAGE_ITEMS, MAX_SHOWN_ATTACHMENT_BYTES
from attestream_contracts.log.data import Attachment, Erased
from attestream_contracts.log.entry import Damage, Record, split_lines
from attestream_contracts.namespaces.erasure import in_batches
from attestream_contracts.runs.approvals import Approvals
from attestream_contracts.runs.outcome import Claim, StopReason, TraceStatus, flatten_summary
from attestream_contracts.runs.views import RunPage, RunState, RunView, StepPage, StepView
from attestream_contracts.tracking import views

log = logging.getLogger("attestream")

AnswerT = TypeVar("AnswerT")
WithTextT = TypeVar("WithTextT", views.TrackedItem, views.ObservedMessage)


class Reader(Protocol):
    def __call__(self, query: queries.Query[AnswerT]) -> Awaitable[AnswerT]: ...


class RunRecord(RunView, frozen=True, kw_only=True):  # type: ignore[misc]  # only a fold changes a view
    """One run, with the fields of `GET /runs/{id}`."""

    result: Any = None
    contract: dict[str, Any] = msgspec.field(default_factory=dict)


class RunFilters(TypedDict, total=False):
    state: RunState | Sequence[RunState]
    stop_reason: StopReason | Sequence[StopReason]
    failed: bool
    error: str | Sequence[str]
    claim: Claim | Sequence[Claim]
    trace_status: TraceStatus | Sequence[TraceStatus]
    flag: str | Sequence[str]
    tool: str | Sequence[str]
    failed_tool: str | Sequence[str]
    role: str | Sequence[str]
    model: str | Sequence[str]
    profile: str | Sequence[str]
    label: str | Sequence[str]
    parent: str | Sequence[str]
    since: str
    until: str


class NextLines(queries.Query[tuple[list[bytes], str]], frozen=True, kw_only=True):
    """The first page of `ReadLines` with its cursor, for a reader that has only `read`."""

    name = "replay"

    page: queries.ReadLines


async def read(client: Client, namespace: str, query: queries.Query[AnswerT]) -> AnswerT:
    """Ask, and fetch the attachments that the answer shows. No projection ever holds their content."""
    match query:
        case NextLines():
            page, cursor = await anext(client.pages(namespace, query.page))
            return cast(AnswerT, (split_lines(page) if page else [], cursor))
        case queries.ReadAttachment():
            return cast(AnswerT, (await client.attachment(namespace, query.digest))[1])
    if client.transport.completes:  # in one request, and for a producer, who may not read attachments as such
        return await client.ask(namespace, query, complete=True)
    return await completed(client, namespace, await client.ask(namespace, query))


async def completed(client: Client, namespace: str, answer: AnswerT) -> AnswerT:
    """A projection's answer with the content of its attachments, or with when and why they were erased."""
    fetcher = _Fetcher(client, namespace, MAX_PAGE_BYTES)
    match answer:
        case RunView():
            await fetcher.mark_erased([answer.attachments])
            return cast(AnswerT, filled(answer, await fetcher.fetch(answer.attachments)))
        case RunPage():
            await fetcher.mark_erased([run.attachments for run in answer.runs])
        case StepPage():
            attachments = list(map(attachments_of, answer.steps))
            await fetcher.mark_erased(attachments)
            for step, attached in zip(answer.steps, attachments, strict=True):
                step["attachments"] = raw(attached)
                # A producer's own key never replaces what the ledger says, such as `flags`.
                step |= await fetcher.fetch({name: attached[name] for name in attached if name not in step})
        case Approvals(approvals):
            await fetcher.mark_erased([each.attachments for each in approvals])
            approvals[:] = [replace(each, **await fetcher.fetch(each.attachments)) for each in approvals]
        case views.TrackedItems(items):
            await fetcher.mark_erased([item.attachments for item in items])
            items[:] = [views.displayed(await fetcher.with_text(item)) for item in items]
        case views.ObservedMessages(messages):
            await fetcher.mark_erased([message.attachments for message in messages])
            messages[:] = [await fetcher.with_text(message) for message in messages]
    return answer


def attachments_of(step: StepView) -> dict[str, Attachment]:
    return msgspec.json.decode(step["attachments"], type=dict[str, Attachment])


async def erasures_of(client: Client, namespace: str, digests: Iterable[str]) -> dict[str, Erased]:
    erased: dict[str, Erased] = {}
    for batch in in_batches(digests):
        erased |= (await client.ask(namespace, queries.GetErasures(digests=batch))).erased
    return erased


def readable(line: bytes) -> Record | None:
    """A stored line, with its content if that is disclosed."""
    try:
        return read_disclosed(line)
    except Damage as damage:
        log.warning("passed over a stored line: %s; run `attestream chain verify`", damage)
        return None


async def records_of(
    client: Client, namespace: str, subject: str, *, content: bool = True
) -> AsyncIterator[Record]:
    """Every entry of one chain."""
    found = False
    async for page, _ in client.pages(namespace, queries.ReadLines(subject=subject, disclosed=content)):
        for record in filter(None, map(readable, split_lines(page) if page else ())):
            found = True
            yield record
    if not found:
        raise Refused(Code.NOT_FOUND, f"namespace {namespace!r} has no chain {quoted(subject)}")


async def read_pages(client: Client, namespace: str, query: queries.Paged[AnswerT]) -> AsyncIterator[AnswerT]:
    while True:
        page = await read(client, namespace, query)
        yield page
        if (cursor := cast(Any, page).next) is None:
            return
        query = replace(query, cursor=cursor, after=None)


async def attachment_if_kept(client: Client, namespace: str, digest: str) -> tuple[bytes, bytes] | None:
    """Its salt and JSON, or None if the ledger no longer has it."""
    with ignoring(Code.NOT_FOUND, Code.ERASED):
        return await client.attachment(namespace, digest)
    return None


@dataclass
class _Fetcher:
    """Fetches for one answer. What is too large for it stays a digest, to be asked for by itself."""

    client: Client
    namespace: str
    room: int

    async def mark_erased(self, groups: Sequence[dict[str, Attachment]]) -> None:
        digests = {item.digest for group in groups for item in group.values()}
        erased = await erasures_of(self.client, self.namespace, digests)
        for group in groups:
            group |= {name: replace(item, erased=erased.get(item.digest)) for name, item in group.items()}

    async def fetch(self, attachments: Mapping[str, Attachment]) -> dict[str, Raw]:
        fields = {}
        for name, attachment in attachments.items():
            if attachment.erased or attachment.size > min(self.room, MAX_SHOWN_ATTACHMENT_BYTES):
                continue
            if stored := await attachment_if_kept(self.client, self.namespace, attachment.digest):
                fields[name] = Raw(stored[1])
                self.room -= attachment.size
        return fields

    async def with_text(self, view: WithTextT) -> WithTextT:
        fields = await self.fetch({name: each for name, each in view.attachments.items() if name == "text"})
        return replace(view, text=text_of(fields["text"])) if fields else view


def filled(run: RunView, fields: dict[str, Raw]) -> RunView:
    if "summary" in fields:
        summary = fields.pop("summary")
        run = replace(run, summary=flatten_summary(value_of(summary)) or text_of(summary))
    return replace(run, result=fields.pop("result", run.result), contract=run.contract | fields)


def as_python(view: object, shape: type[AnswerT]) -> AnswerT:
    return msgspec.json.Decoder(shape, float_hook=float).decode(encode(view))


async def collect(ask: Reader, query: queries.Paged[Any], field: str, limit: int | None = None) -> list[Any]:
    items: list[Any] = []
    while limit is None or len(items) < limit:
        size = MAX_PAGE_ITEMS if limit is None else min(MAX_PAGE_ITEMS, limit - len(items))
        page = await ask(replace(query, limit=size))
        items += getattr(page, field)
        if page.next is None:
            break
        query = replace(query, cursor=page.next)
    return items


async def get_run(ask: Reader, run_id: str) -> RunRecord:
    return as_python(await ask(queries.GetRun(run=run_id)), RunRecord)


async def get_steps(ask: Reader, run_id: str) -> list[dict[str, Any]]:
    return as_python(await collect(ask, queries.ListSteps(run=run_id), "steps"), list[dict[str, Any]])


async def get_runs(ask: Reader, limit: int | None, filters: RunFilters) -> list[RunRecord]:
    label = filters.get("label", ())
    given: dict[str, Any] = {**filters, "label": (label,) if isinstance(label, str) else tuple(label)}
    return as_python(await collect(ask, queries.ListRuns(**given), "runs", limit), list[RunRecord])


async def get_trace(ask: Reader, run_id: str) -> str:
    return (await ask(queries.GetTrace(run=run_id))).markdown


async def get_attachment(ask: Reader, digest: str) -> Any:
    return as_python(Raw(await ask(queries.ReadAttachment(digest=digest))), object)
