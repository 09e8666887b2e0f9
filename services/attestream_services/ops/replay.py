"""Playing stored entries into sinks: a file, a NATS subject, or a run as it stood."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import nats.errors
from msgspec.structs import replace

from attestream.transport.client import Client
from attestream.transport.link import Unreachable
from attestream.transport.reading import collect, completed
from attestream.transport.replay import Entry, Replay
from attestream_contracts.api.queries import GetRun, ListSteps, Query
from attestream_contracts.chains.records import opened_line, read_record
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.log.attachments import digest_of
from attestream_contracts.log.entry import Commit
from attestream_contracts.log.sealing import Contents
from attestream_contracts.log.subjects import chain_name
from attestream_contracts.runs.views import RunView, StepView
from attestream_contracts.spans.decide import trace_of_run
from attestream_projections.places import LogReader
from attestream_projections.projection import apply_erasure
from attestream_projections.runs.lineage import LineageProjection
from attestream_projections.store import Store
from attestream_services.ops.session import Session
from attestream_services.runtime.jetstream.api import call, store

Sink = Callable[[Entry], Awaitable[None]]


def _content_of(entry: Entry) -> Contents:
    return {digest_of(entry.content): entry.content} if entry.content else {}


def line_of(entry: Entry, *, content: bool) -> bytes:
    return (
        opened_line(read_record(entry.line, _content_of(entry))) if content and entry.content else entry.line
    )


async def play(
    session: Session, replay: Replay, sinks: Iterable[AbstractAsyncContextManager[Sink]]
) -> tuple[int, str | None]:
    """How many entries were played, and the position of the last."""
    entries = replay.play_async(partial(replay.advance, session.read))
    entry = await anext(entries, None)  # before a file is emptied for a run that is not there
    played, position = 0, None
    async with AsyncExitStack() as stack:
        opened = [await stack.enter_async_context(sink) for sink in sinks]
        while entry is not None:
            for sink in opened:
                await sink(entry)
            played, position, entry = played + 1, entry.position, await anext(entries, None)
    return played, position


@asynccontextmanager
async def to_file(path: Path, *, content: bool) -> AsyncIterator[Sink]:
    async def write(entry: Entry) -> None:
        file.write(line_of(entry, content=content) + b"\n")
        file.flush()

    with path.open("wb") as file:
        yield write


@asynccontextmanager
async def to_subject(client: Client, subject: str, *, content: bool) -> AsyncIterator[Sink]:
    """Where a stream takes the subject, each line waits until that has stored it."""
    link = await client.link()
    is_stored = bool((await call(link, "STREAM.NAMES", {"subject": subject}))["streams"])

    async def publish(entry: Entry) -> None:
        line = line_of(entry, content=content)
        await (store(link, subject, line) if is_stored else link.publish(subject, line))

    yield publish
    try:
        await link.connection.flush()
    except nats.errors.Error as error:
        raise Unreachable(f"the broker may not have the last entries ({error}); replay again") from error


class Past:
    """A run as the lineage projector held it after the entries taken, made by the very same fold."""

    def __init__(self, session: Session, stack: AsyncExitStack) -> None:
        self._session = session
        path = Path(stack.enter_context(TemporaryDirectory())) / "past.sqlite3"
        self._store = stack.enter_context(closing(Store(LineageProjection(LogReader(self._fetch)), path)))
        self._commits: list[Commit] = []

    async def _fetch(self, positions: Sequence[int]) -> list[Commit]:
        return [self._commits[position - 1] for position in positions]

    async def take(self, entry: Entry) -> None:
        subject = chain_name(self._session.namespace, entry.subject).log_subject
        self._commits.append(Commit(len(self._commits) + 1, subject, entry.line, content=_content_of(entry)))
        self._store.fold(self._commits[-1:])

    async def run(self, run_id: str) -> tuple[RunView, list[StepView]]:
        client, namespace, _ = self._session
        # A label depends on other runs, and is dealt once, at the start.
        now = await client.ask(namespace, GetRun(run=run_id))
        if now.erased:  # a line of format 1 still holds its content
            with self._store.db as db:
                apply_erasure(self._store.projection, db, chain_name(namespace, now.chain), now.erased)
        try:
            then = cast(RunView, await self._store.answer(namespace, GetRun(run=run_id)))
        except Refused:
            absent = "had not yet sent its own span" if trace_of_run(run_id) else "had not started by then"
            raise Refused(Code.NOT_FOUND, f"run {quoted(run_id)} {absent}; give a later --until") from None
        then = await completed(client, namespace, replace(then, label=now.label, trace_file=now.trace_file))
        return then, await collect(self._read, ListSteps(run=run_id), "steps")

    async def _read(self, query: Query[Any]) -> Any:
        client, namespace, _ = self._session
        return await completed(client, namespace, await self._store.answer(namespace, query))
