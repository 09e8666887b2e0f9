"""Reading two runs, within limits, to compare them."""

import asyncio
from typing import Annotated
from weakref import WeakKeyDictionary

from msgspec import Meta, Raw

from attestream.transport.client import Client
from attestream.transport.link import ignoring
from attestream.transport.reading import attachment_if_kept, attachments_of, filled, read, read_pages
from attestream_contracts.api.queries import GetProfile, GetRun, ListRuns, ListSteps, Paged
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.limits import MAX_COMPARED_BYTES, MAX_COMPARED_RUNS, MAX_COMPARED_STEPS
from attestream_contracts.log.data import Attachment
from attestream_contracts.runs.behaviour import unread_of
from attestream_contracts.runs.comparison import Recording, RunDiff, Window, compare
from attestream_contracts.runs.views import RunView, StepView

MAX_IGNORED = 20
MAX_COMPARISONS = 2
"""Under way at once for one client, since each holds both its runs in memory."""
_PAGE_STEPS = 2000
_turns = WeakKeyDictionary[Client, asyncio.Semaphore]()


class GetDiff(Paged[RunDiff], frozen=True, kw_only=True):
    """Two runs' steps side by side, and what differs in their contracts, axes and outcomes."""

    # No service answers this on NATS: whoever asks reads both runs and compares them.
    name, service, answer = "diff", "lineage", RunDiff

    run: str
    other: str
    ignore: Annotated[tuple[str, ...], Meta(max_length=MAX_IGNORED)] = ()
    """Names of keys, or paths such as `input.*.now`, whose values may differ."""
    changes_only: bool = False


async def read_diff(client: Client, namespace: str, query: GetDiff) -> RunDiff:
    cursor = query.cursor or "0"
    if not (cursor.isdecimal() and len(cursor) < 10):
        raise Refused(Code.INVALID_REQUEST, f"{quoted(cursor)} is no cursor of this list; pass its `next`")
    window = Window(int(cursor), query.limit, query.changes_only)
    async with _turns.setdefault(client, asyncio.Semaphore(MAX_COMPARISONS)):
        a = await _Reader(client, namespace, query.after).recording(query.run)
        b = await _Reader(client, namespace, query.after).recording(query.other)
        return await asyncio.to_thread(compare, a, b, window, query.ignore)


class _Reader:
    def __init__(self, client: Client, namespace: str, after: str | None) -> None:
        self._client, self._namespace, self._after = client, namespace, after
        self._steps_left, self._bytes_left = MAX_COMPARED_STEPS, MAX_COMPARED_BYTES
        self._cut_short = False

    async def recording(self, run_id: str) -> Recording:
        runs: list[tuple[RunView, list[StepView]]] = []
        waiting = [run_id]
        while waiting and self._has_room() and len(runs) < MAX_COMPARED_RUNS:
            run = await self._run(waiting.pop())
            runs.append((run, await self._steps(run)))
            waiting += reversed(await self._below(run, continuations=len(runs) > 1))
        return Recording(runs, await self._axes(runs[0][0]), self._cut_short or bool(waiting))

    def _has_room(self) -> bool:
        return self._steps_left > 0 and self._bytes_left > 0

    async def _run(self, run_id: str) -> RunView:
        run = await read(self._client, self._namespace, GetRun(run=run_id, after=self._after))
        self._bytes_left -= len(run.result) + sum(map(len, run.contract.values()))
        unread = unread_of(run)
        return filled(
            run, await self._fetch({name: each for name, each in run.attachments.items() if name in unread})
        )

    async def _steps(self, run: RunView) -> list[StepView]:
        steps: list[StepView] = []
        async for page in read_pages(self._client, self._namespace, ListSteps(run=run.id, limit=_PAGE_STEPS)):
            for step in page.steps:
                if not self._has_room():
                    self._cut_short = True
                    return steps
                self._steps_left -= 1
                self._bytes_left -= sum(map(len, step.values()))
                left_out = {name: each for name, each in attachments_of(step).items() if name not in step}
                steps.append(step | await self._fetch(left_out))
        return steps

    async def _fetch(self, attachments: dict[str, Attachment]) -> dict[str, Raw]:
        """Those that were too large for a view."""
        fields = {}
        for name, each in attachments.items():
            if each.erased or each.size > self._bytes_left:
                continue
            if stored := await attachment_if_kept(self._client, self._namespace, each.digest):
                fields[name] = Raw(stored[1])
                self._bytes_left -= each.size
        return fields

    async def _below(self, parent: RunView, *, continuations: bool) -> list[str]:
        """By role and input, since which of several parallel runs starts first is chance.

        A spawned run's continuations are part of the work; those of the compared run came after it.
        """
        page = await self._client.ask(self._namespace, ListRuns(parent=parent.id, limit=MAX_COMPARED_RUNS))
        self._cut_short |= page.next is not None
        below = [run for run in reversed(page.runs) if continuations or run.relation == "spawned"]
        below.sort(
            key=lambda run: (run.relation != "spawned", run.role or "", bytes(run.contract.get("input", b"")))
        )
        return [run.id for run in below]

    async def _axes(self, run: RunView) -> dict[str, str | None]:
        if run.profile_at_start:
            with ignoring(Code.NOT_FOUND):
                query = GetProfile(run=run.id, after=self._after)
                return {
                    axis.name: axis.value for axis in (await self._client.ask(self._namespace, query)).axes
                }
        return {}
