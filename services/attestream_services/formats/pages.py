"""What an export reads from the ledger, a page at a time."""

from collections.abc import AsyncIterator, Callable, Container
from typing import TypeVar

from msgspec.structs import replace

from attestream.transport.client import Client
from attestream.transport.reading import read_pages
from attestream_contracts.api.queries import (
    LATEST,
    GetKnowledge,
    ListKnowledge,
    ListRuns,
    ListSteps,
    Paged,
    ReadLines,
)
from attestream_contracts.chains.records import read_disclosed
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.knowledge.views import KnowledgeChains, KnowledgePage
from attestream_contracts.log import entry
from attestream_contracts.log.subjects import chain_name
from attestream_contracts.runs.views import RunPage, RunView, StepPage, StepView

PAGE_ITEMS = 1000
MAX_CHAINS_READ_ALONE = 100
"""Each such read makes the broker search its log, so more chains are picked out in one pass over it."""

PageT = TypeVar("PageT", RunPage, StepPage, KnowledgeChains, KnowledgePage)


async def pages(client: Client, namespace: str, query: Paged[PageT]) -> AsyncIterator[PageT]:
    """Unlike `read_pages`, it fetches no attachment, so nothing private is read."""
    while True:
        yield (page := await client.ask(namespace, query))
        if page.next is None:
            return
        query = replace(query, cursor=page.next)


async def chains_proposed_to(client: Client, namespace: str, runs: Container[str]) -> list[str]:
    """The knowledge chains on which one of the runs has made a proposal."""
    found = []
    async for listed in pages(client, namespace, ListKnowledge(limit=PAGE_ITEMS, after=LATEST)):
        for chain in listed.chains:
            query = GetKnowledge(knowledge=chain.id, only="proposals", limit=PAGE_ITEMS, after=LATEST)
            async for page in pages(client, namespace, query):
                if any(each.run and each.run in runs for each in page.proposals):
                    found.append(f"knowledge/{chain.id}")
                    break
    return found


class Reader:
    def __init__(self, client: Client, namespace: str, warn: Callable[[str], None]) -> None:
        self._client, self.namespace, self._warn = client, namespace, warn

    async def runs(self, query: ListRuns) -> AsyncIterator[RunView]:
        query = replace(query, limit=PAGE_ITEMS, after=LATEST)
        async for page in read_pages(self._client, self.namespace, query):
            for run in page.runs:
                yield run

    async def steps(self, run: RunView) -> AsyncIterator[StepView]:
        if run.step_count:
            async for page in pages(self._client, self.namespace, ListSteps(run=run.id, limit=PAGE_ITEMS)):
                for step in page.steps:
                    yield step

    async def stored(self, subject: str | None = None, *, disclosed: bool = False) -> AsyncIterator[bytes]:
        """Whole lines of one chain, or of the namespace, byte for byte."""
        async for page, _ in self._client.pages(
            self.namespace, ReadLines(subject=subject, disclosed=disclosed)
        ):
            if page:
                yield page

    async def stored_for(self, query: ListRuns) -> AsyncIterator[bytes]:
        """The chains that hold the runs, each whole and once."""
        subjects = dict.fromkeys([run.chain async for run in self.runs(query)])
        if len(subjects) > MAX_CHAINS_READ_ALONE:
            async for page in self.stored():
                wanted = (line for line in entry.split_lines(page) if self._subject_of(line) in subjects)
                yield b"".join(line + b"\n" for line in wanted)
        else:
            for subject in reversed(subjects):
                async for page in self.stored(subject):
                    yield page

    async def records(self, subject: str) -> AsyncIterator[entry.Record]:
        """Checked, because a format that hashes them anew must not make a damaged chain look whole."""
        name, head = chain_name(self.namespace, subject), entry.Head()
        async for page in self.stored(subject, disclosed=True):
            for line in entry.split_lines(page):
                try:
                    record = read_disclosed(line)
                    entry.check_link(name, head, record.entry)
                except (
                    entry.NotAnEntry
                ) as stray:  # as the ledger does; the next link shows if an entry is missing
                    self.leave_out(stray)
                except entry.Damage as damage:
                    message = f"{quoted(subject)} is damaged: {damage}; run `attestream chain verify`"
                    raise Refused(Code.CHAIN_DAMAGED, message) from None
                else:
                    head = record.head
                    yield record

    def _subject_of(self, line: bytes) -> str | None:
        try:
            return entry.read_entry(line).subject
        except entry.Damage as damage:
            self.leave_out(damage)
            return None

    def leave_out(self, damage: entry.Damage) -> None:
        self._warn(f"left out a stored line: {damage}; run `attestream chain verify`")
