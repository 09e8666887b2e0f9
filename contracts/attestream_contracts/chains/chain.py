"""A chain of any kind as the ledger holds it, and the draft of its next commit."""

from collections.abc import Callable
from copy import copy
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace
from rpds import HashTrieMap

from attestream_contracts.chains.kinds import kind_of
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import KIB, MAX_MESSAGE_BYTES
from attestream_contracts.log.attachments import digest_of
from attestream_contracts.log.data import NO_NOTES, Erased, Extension, Flag, Notes
from attestream_contracts.log.entry import FORMAT, Entry, Head, Record, entry_hash
from attestream_contracts.log.erasure import ContentErased, check_erasure, erasure_of, furthest
from attestream_contracts.log.kind import Facts, Submission
from attestream_contracts.log.sealing import data_of, joined, split
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.spans.decide import trace_named_in


class Earlier(msgspec.Struct, frozen=True, gc=False):
    """A stored entry. It is in the chain's first commit after stream position `after`."""

    seq: int
    after: int


class Chain:
    def __init__(self, name: ChainName) -> None:
        self.name, self.kind, self.subject = name, kind_of(name), name.subject
        self.head = Head()
        self.position = 0
        """The stream sequence of its last commit, which guards the next one."""
        self.state: Any = self.kind.initial
        self.entries: HashTrieMap[tuple[str, str], Earlier] = HashTrieMap()
        """By `source` and `id`."""
        self.erased: Erased | None = None
        self.erased_at = 0
        """The `seq` of its last erasure. A key that sealed anything before it is never used again."""

    def fork(self) -> "Chain":
        """A copy to go on with, at a fixed cost. A commit that loses its race then leaves nothing to undo."""
        forked = Chain(self.name)
        forked.head, forked.position, forked.entries = self.head, self.position, self.entries
        forked.erased, forked.erased_at, forked.state = self.erased, self.erased_at, copy(self.state)
        return forked

    def evolve(self, record: Record) -> None:
        entry = record.entry
        self.head = Head(entry.seq, record.hash)
        self.entries = self.entries.insert((entry.source, entry.id), Earlier(entry.seq, self.position))
        self.state = self.kind.evolve(self.state, record)
        if erased := erasure_of(record):
            self.erased, self.erased_at = furthest(self.erased, erased), entry.seq

    def earlier(self, sent: Submission) -> Earlier | None:
        """The entry that `sent` may be a repeat of."""
        if found := self.entries.get((sent.source, sent.id)):
            return found
        key = self.kind.repeated(self.state, sent)
        return self.entries.get(key) if key else None


class Draft:
    """The next commit of a chain. It holds only if the chain still ends where `base` does."""

    def __init__(self, base: Chain, now: str, salt_of: Callable[[int], bytes]) -> None:
        """`salt_of` gives the salt of the commit's first content, of its second, and so on."""
        self.base, self.chain, self.now, self._salt_of = base, base.fork(), now, salt_of
        self.payload = bytearray()
        self.contents: list[bytes] = []
        self._size = 0

    def admit(self, sent: Submission, facts: Facts, authid: str) -> Record | None:
        """Add the event's entry, unless it must wait for the next commit. Raises `Refused`."""
        chain = self.chain
        # An erasure has a commit to itself, so that no key seals both what it erases and what follows.
        if self.payload and (type(sent.event) is ContentErased or chain.erased_at > self.base.head.seq):
            return None
        notes = self._decide(sent, facts)
        fields, clear_notes, content = split(sent.inline, sent.event, notes)
        if content:
            digest, is_clear = digest_of(self._salt_of(len(self.contents)) + content), clear_notes is notes
            notes = replace(notes, sealed=digest)
            clear_notes = notes if is_clear else replace(clear_notes, sealed=digest)
        entry = self._entry(sent, authid, data_of(encode(fields), clear_notes))
        line = encode(entry)
        if (size := len(line) + len(content or b"")) >= MAX_MESSAGE_BYTES:
            raise Refused(
                Code.TOO_LARGE,
                f"with what the ledger adds, the entry passes {MAX_MESSAGE_BYTES // KIB} KiB; "
                "send fewer fields, or name the long ones in private",
            )
        if self._size + size >= MAX_MESSAGE_BYTES:
            return None
        if content:
            self.contents.append(content)
            entry = replace(entry, data=joined(entry.data, content))
        record = Record(entry, entry_hash(line), sent.event, notes)
        self.payload += line + b"\n"
        self._size += size + 1
        chain.evolve(record)
        return record

    def _entry(self, sent: Submission, authid: str, data: Raw) -> Entry:
        chain = self.chain
        return Entry(
            "1.0",
            FORMAT,
            chain.name.namespace,
            chain.subject,
            seq=chain.head.seq + 1,
            prev=chain.head.hash,
            id=sent.id,
            source=sent.source,
            authid=authid,
            type=sent.type,
            time=sent.time.text if sent.time else self.now,
            recordedtime=self.now,
            data=data,
        )

    def _decide(self, sent: Submission, facts: Facts) -> Notes:
        chain, notes = self.chain, NO_NOTES
        if isinstance(sent.event, ContentErased):
            check_erasure(chain.name, chain.head, sent.event)
        elif not isinstance(sent.event, Extension):
            notes = chain.kind.decide(chain.state, sent, facts)
        if sent.attachments:
            notes = replace(notes, attachments=sent.attachments | notes.attachments)
        if sent.cloudevent:
            notes = replace(notes, cloudevent=sent.cloudevent, trace_id=trace_named_in(sent.cloudevent))
        if sent.time and sent.time.zone_assumed:
            notes = replace(notes, flags=(*notes.flags, Flag.TIME_ZONE_ASSUMED))
        return notes
