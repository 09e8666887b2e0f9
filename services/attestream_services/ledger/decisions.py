"""Deciding a chain's waiting events into one commit. Nothing is written here."""

import asyncio
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import cast

from msgspec import Raw
from msgspec.structs import replace

from attestream_contracts.api.access import check_may_cancel
from attestream_contracts.api.wire import Receipt, Rejection, Result
from attestream_contracts.chains.chain import Draft, Earlier
from attestream_contracts.chains.privacy import Private, gather_private, stated_private
from attestream_contracts.chains.records import read_in_commit, repeats_clear_part
from attestream_contracts.errors import EARLIER_EVENT_FAILED, OUTAGES, Code, Refused, quoted
from attestream_contracts.limits import MAX_CARRIED_BYTES
from attestream_contracts.log.data import Flag
from attestream_contracts.log.entry import Commit, Damage, Record, split_lines
from attestream_contracts.log.erasure import covers
from attestream_contracts.log.kind import Facts, Submission, repeats
from attestream_contracts.runs.approval_rules import are_same_inputs, entries_to_compare
from attestream_contracts.runs.events import RunCancelRequested
from attestream_contracts.runs.fold import Run
from attestream_services.ledger.chains import Chains, damaged
from attestream_services.ledger.hold_guard import HoldGuard
from attestream_services.ledger.reads import Contents
from attestream_services.ledger.waiting import Sender, WaitingEvent
from attestream_services.runtime.jetstream.log import Log

MAX_COMMIT_ATTACHMENTS = 256
"""A commit takes no further event once it has this many, so that it follows its objects soon."""


def _records(commit: Commit) -> Iterator[Record]:
    for line in split_lines(commit.payload):
        with suppress(Damage):  # it was reported when the chain was loaded
            yield read_in_commit(line, commit)


class Decisions:
    """Answers for the first few waiting events. They hold only if the draft's commit passes the guard."""

    def __init__(self, draft: Draft, chains: Chains, log: Log, contents: Contents, holds: HoldGuard) -> None:
        self.draft = draft
        self.admitted: list[tuple[WaitingEvent, Record]] = []
        self.attachments = self.large_bytes = 0
        self._answers: list[Result | Record] = []
        self.chains, self._log, self._contents, self._holds = chains, log, contents, holds
        self._passed_down: dict[str, Private] = {}
        self._stored: dict[int, tuple[Record, int]] = {}

    async def take(self, events: Iterable[WaitingEvent], facts: Facts) -> None:
        blocked: set[Sender] = set()
        for event in events:
            if event.sender.blocked or event.sender in blocked:
                self._answers.append(Rejection(EARLIER_EVENT_FAILED))
                continue
            try:
                answer: Result | Record | None = await self._decide(event, facts)
            except Refused as refusal:
                if refusal.code in OUTAGES:
                    raise
                if refusal.retryable:
                    blocked.add(event.sender)
                answer = Rejection(refusal.error)
            if answer is None:
                return
            self._answers.append(answer)

    def results(self, position: int) -> list[Result]:
        receipt = self._receipts(position)
        return [receipt(item) if isinstance(item, Record) else item for item in self._answers]

    async def _decide(self, event: WaitingEvent, facts: Facts) -> Receipt | Record | None:
        """None leaves the event, and those after it, for the next commit."""
        sent, chain = event.sent, self.draft.chain
        if earlier := chain.earlier(sent):
            if earlier.seq > self.draft.base.head.seq:
                return None
            await self._detach(event, facts)
            if receipt := await self._as_repeat(event, earlier):
                return receipt
        if isinstance(sent.event, RunCancelRequested):
            check_may_cancel(event.sender.caller, sent.event, chain.state)
        if event.turn:
            await self._holds.check(sent)
        if needs := chain.kind.gather(chain.state, sent):
            facts = replace(facts, gathered=await self.chains.gather(needs))
        if type(chain.state) is Run and chain.state.gate and chain.state.gate.approved_tools:
            compared = list(filter(None, map(chain.entries.get, entries_to_compare(chain.state.gate, sent))))
            if any(each.seq > self.draft.base.head.seq for each in compared):
                return None
            if inputs := [await self._input_of(each) for each in compared]:
                facts = replace(facts, same_input=await asyncio.to_thread(are_same_inputs, sent, inputs))
        # After the gathering, so that no parent which the entry counts as started is missed here.
        sent = await self._detach(event, facts)
        large_bytes = self.large_bytes + sum(len(sent.detached[field]) for field in sent.large)
        if self.attachments >= MAX_COMMIT_ATTACHMENTS or (self.admitted and large_bytes > MAX_CARRIED_BYTES):
            return None
        if record := self.draft.admit(sent, facts, event.sender.caller.authid):
            self.attachments, self.large_bytes = self.attachments + len(sent.attachments), large_bytes
            self.admitted.append((event, record))
        return record

    async def _detach(self, event: WaitingEvent, facts: Facts) -> Submission:
        private, above = stated_private(self.draft.chain.state, event.sent)
        if private is None and above:
            if above not in self._passed_down:  # for a run that has not started, each look is a request
                needs = gather_private(event.sent.chain.namespace, above)
                self._passed_down[above] = cast(Private, await self.chains.gather(needs))
            private = self._passed_down[above]
        if event.sent.detached or facts.settings.private_fields or private is not None:
            event.salt_attachments(facts.settings, private)
        return event.sent

    async def _as_repeat(self, event: WaitingEvent, earlier: Earlier) -> Receipt | None:
        record, position = await self._read(earlier)
        sent, receipt = event.sent, self._receipts(position)(record)
        if record.hash in event.unconfirmed:  # our own commit, which landed although its answer did not
            return receipt
        if await self._same_content(sent, record):
            return replace(receipt, duplicate=True)
        if (record.entry.source, record.entry.id) == (sent.source, sent.id):
            raise Refused(
                Code.ID_CONFLICT,
                f"entry {earlier.seq} of {quoted(sent.chain.subject)} has the id {quoted(sent.id)} from "
                f"{quoted(sent.source)}, with other content; give a new event a new id",
            )
        return None

    async def _same_content(self, sent: Submission, record: Record) -> bool:
        if self.draft.base.kind.read_anew(sent, record):
            return True
        if covers(self.draft.base.erased, record.entry.seq) or Flag.CONTENT_LOST in record.notes.flags:
            return repeats_clear_part(sent, record)
        stored: dict[str, bytes | Raw | None] = {**record.fields(), **(record.attached or {})}
        for name, attachment in record.notes.attachments.items():
            if not (attachment.inherited or name in stored):
                offered = (sent.inline | sent.detached).get(name)
                stored[name] = await self._contents.to_compare(
                    sent.chain.namespace, attachment.digest, offered
                )
        if sent.detached:  # comparing large values can take seconds
            return await asyncio.to_thread(repeats, sent, record.entry.type, stored)
        return repeats(sent, record.entry.type, stored)

    async def _input_of(self, earlier: Earlier) -> bytes | None:
        """None if it is gone."""
        record, _ = await self._read(earlier)
        if covers(self.draft.base.erased, earlier.seq) or Flag.CONTENT_LOST in record.notes.flags:
            return None
        fields = {**record.fields(), **(record.attached or {})}
        if "input" not in fields and (attachment := record.notes.attachments.get("input")):
            return await self._contents.to_compare(self.draft.base.name.namespace, attachment.digest, None)
        return bytes(fields.get("input", b"null"))

    async def _read(self, earlier: Earlier) -> tuple[Record, int]:
        name, after = self.draft.base.name, earlier.after
        while earlier.seq not in self._stored:  # more than once only where a stray message lies before it
            commit = await self._log.next(name.log_subject, after, seen=True)
            if commit is None:
                raise damaged(name, f"the broker no longer has its entry {earlier.seq}")
            records = _records(await self.chains.opener.open(commit))
            self._stored = {record.entry.seq: (record, commit.position) for record in records}
            after = commit.position
        return self._stored[earlier.seq]

    def _receipts(self, position: int) -> Callable[[Record], Receipt]:
        chain, at = self.draft.chain, str(position)
        asked = bool(chain.state and chain.state.asked) if chain.name.kind == "run" else None
        return lambda it: Receipt(it.entry.subject, it.entry.seq, it.hash, at, False, asked, it.notes.flags)
