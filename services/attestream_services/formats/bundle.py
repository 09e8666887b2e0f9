"""Writing a bundle while it is gathered. Memory holds its list of chains, a page, and one chain's lines."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import closing

from attestream.transport.link import ignoring
from attestream_contracts.api.queries import GetBundleManifest, GetRun
from attestream_contracts.claims.checking import describe
from attestream_contracts.claims.events import LabelQuery
from attestream_contracts.errors import Code
from attestream_contracts.jsontext import encode
from attestream_contracts.log.entry import Record
from attestream_contracts.proof.bundle import BundleChecks, ProvenBundle
from attestream_contracts.proof.checkpoint import stated_in
from attestream_contracts.proof.evidence import (
    BUNDLE_FORMAT,
    BundleHead,
    ChainLine,
    EntryLine,
    Excerpt,
    Included,
    Selected,
)
from attestream_contracts.proof.summary import carries
from attestream_contracts.runs.events import RunNotes
from attestream_services.formats import disclosure
from attestream_services.formats.vouching import Vouching


class BundleWriter:
    """Every run with some labels. What would not verify is refused here, and not in an auditor's hands."""

    proven: ProvenBundle

    def __init__(self, vouching: Vouching, query: LabelQuery, *, content: bool) -> None:
        self._vouching, self._query, self.content = vouching, query, content
        self._client, self._namespace = vouching.client, vouching.namespace

    def pieces(self) -> AsyncGenerator[bytes, None]:
        """The file, cut between characters. Raises `Refused`."""
        return self._vouching.pieces(self._texts(), describe(self._query))

    async def _texts(self) -> AsyncIterator[bytes]:
        asked = GetBundleManifest(of=await self._vouching.bounded(self._query))
        self._selected, claim = await self._vouching.attested(asked)
        head = BundleHead(BUNDLE_FORMAT, self._selected.checkpoint, self._selected.manifest, claim)
        self._checks = checks = BundleChecks(head, await self._vouching.trust(), lambda run: None)
        yield encode(head) + b"\n"
        entries, erased = self._entries(self._selected), dict[str, int]()
        with closing(
            disclosure.SealedContent(self._client, self._namespace, self._selected.chains, erased)
        ) as sealed:
            for subject, extent in self._selected.chains.items():
                checks.chain(chain := ChainLine(subject, extent))
                yield encode(chain) + b"\n"
                records = []
                for _ in range(extent.length):
                    if (each := await anext(entries, None)) is None:
                        break
                    record = checks.entry(line := EntryLine(each.index, each.hashes, each.entry))
                    if self.content:
                        records.append(record)
                        disclosure.note_erasure(erased, record)
                    else:
                        disclosure.check_can_be_withheld(record)
                    yield encode(line) + b"\n"
                if records:
                    async for text in self._content(subject, await self._disclosed(records), sealed):
                        yield text
        self.proven = checks.end()

    async def _entries(self, selected: Selected) -> AsyncIterator[Included]:
        async for page in self._vouching.pages(_excerpts(selected), stated_in(selected.checkpoint).size):
            for each in page:
                yield each

    async def _disclosed(self, records: list[Record]) -> list[Record]:
        """Those whose content is not another's, even in part."""
        subject = records[0].entry.subject
        if subject in self._selected.parts:
            own = {getattr(each.event, "span_id", None) for each in records if each.entry.type == "otel.span"}
            return [each for each in records if getattr(each.event, "span_id", None) in own]
        if subject.startswith("otel/"):
            return disclosure.of_runs(records, lambda run, trace: carries(run, trace, self._query.labels))
        return [each for each in records if not await self._quotes_another(each)]

    async def _quotes_another(self, record: Record) -> bool:
        """A continuation's start holds copies from the runs before it, and a stop may hold an ancestor's."""
        if not isinstance(notes := record.notes, RunNotes):
            return False
        quoted = [each.run for each in notes.carried]
        quoted += [notes.cancel.origin] if notes.cancel and notes.cancel.origin else []
        for run in quoted:
            if f"run/{run}" not in self._selected.chains:
                with ignoring(Code.NOT_FOUND):
                    labels = (await self._client.ask(self._namespace, GetRun(run=run, after="latest"))).labels
                    if any(labels.get(key, value) != value for key, value in self._query.labels.items()):
                        return True
        return False

    async def _content(
        self, subject: str, records: list[Record], sealed: disclosure.SealedContent
    ) -> AsyncIterator[bytes]:
        wanted = [(each.entry.seq, each.notes.sealed) for each in records if each.notes.sealed]
        async for digest, stored in sealed.of(subject, wanted):
            async for text in self._content_line(digest, disclosure.as_pages(stored)):
                yield text
        named = {each.digest: each for record in records for each in record.notes.attachments.values()}
        async for digest, pages in disclosure.attached(self._client, self._namespace, named.values()):
            async for text in self._content_line(digest, pages):
                yield text

    async def _content_line(self, digest: str, pages: disclosure.Pages | None) -> AsyncIterator[bytes]:
        yield b'{"is":"content","digest":%b,"content":' % encode(digest)
        async for text in disclosure.content_json(digest, pages):
            yield text
        yield b"}\n"
        self._checks.summary.has_content[digest] = pages is not None


def _excerpts(selected: Selected) -> Iterator[Excerpt]:
    for subject in selected.chains:
        yield from ((subject, seq) for seq in selected.parts.get(subject, [None]))
