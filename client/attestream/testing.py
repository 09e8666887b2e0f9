"""Ledgers for your own tests: the real rules and outcomes, with no broker, disk or thread."""

import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Generator, Mapping
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

from msgspec import Raw
from msgspec.structs import replace

from attestream.delivery.outbox import log_refusal
from attestream.delivery.recorder import Item, Recorder, Stats, settled
from attestream.delivery.reused_ids import redirected
from attestream.ledger import AsyncLedger, Ledger, Recording
from attestream.transport.reading import Reader, attachments_of, filled
from attestream_contracts.annotations import add_annotations
from attestream_contracts.api.queries import (
    GetProposal,
    GetRates,
    GetRun,
    ListApprovals,
    ListRuns,
    ListSteps,
    Query,
)
from attestream_contracts.api.wire import Receipt, Rejection, Result
from attestream_contracts.chains.chain import Chain, Draft
from attestream_contracts.chains.intake import read_submission
from attestream_contracts.chains.privacy import gather_private, make_private, stated_private
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode, value_of
from attestream_contracts.knowledge.events import KnowledgeDecided, KnowledgeProposed
from attestream_contracts.knowledge.fold import evolve_proposal, no_such_proposal
from attestream_contracts.knowledge.views import FullProposal
from attestream_contracts.log.attachments import SALT_BYTES, attachment_of, digest_of
from attestream_contracts.log.data import Attachment, NamespaceSettings
from attestream_contracts.log.entry import Commit, Record
from attestream_contracts.log.erasure import covers
from attestream_contracts.log.kind import Facts, Found, Need, Submission
from attestream_contracts.log.subjects import ChainName, chain_name, settings_chain
from attestream_contracts.runs.approval_rules import are_same_inputs, entries_to_compare
from attestream_contracts.runs.approvals import EXPIRY, Approval, Approvals, approvals_in
from attestream_contracts.runs.bounds import with_overspending
from attestream_contracts.runs.cost import Spent, rates_for, spent_below, spent_in
from attestream_contracts.runs.failures import FACETS, cause_of, facets_of, kinds_in_verdict, verdict_steps_in
from attestream_contracts.runs.fold import NOT_RUN, Run
from attestream_contracts.runs.labels import Labels, Link
from attestream_contracts.runs.price_table import listed_rates
from attestream_contracts.runs.shown_steps import show_steps
from attestream_contracts.runs.views import ModelRates, RunPage, RunView, StepPage, StepView, UsageTotals
from attestream_contracts.times import format_time, to_datetime

__all__ = ["AsyncRecordingLedger", "RecordingLedger"]

_AnswerT = TypeVar("_AnswerT")
_HAS_PRICE_TABLE = find_spec("genai_prices") is not None
_SALT = bytes(SALT_BYTES)


class MemoryLedger:
    """Each event becomes one commit, at the time that `clock` gives for its position.

    It looks for no duplicates, which only a retry makes, and salts with zeros.
    """

    def __init__(self, namespace: str, clock: Callable[[int], str]) -> None:
        self.namespace, self._clock = namespace, clock
        self.chains: dict[ChainName, Chain] = {}
        self.commits: list[Commit] = []
        self.records: dict[str, list[Record[Any]]] = {}
        """By subject."""
        self._attached: dict[str, Raw] = {}
        """The content of attachments, by digest."""

    def append(self, text: bytes) -> Record:
        """Raises `Refused`."""
        position = len(self.commits) + 1
        sent = read_submission(self.namespace, text, f"e{position}")
        sent = self._made_private(sent)
        for name, content in sent.detached.items():
            sent.attachments[name] = attachment_of(_SALT, bytes(content), large=name in sent.large)
        draft = Draft(self._load(sent.chain), self._clock(position), lambda _: _SALT)
        record = draft.admit(sent, self._facts(draft.base, sent), "anonymous")
        assert record, "an empty commit has room for any entry"
        draft.chain.position = position
        self.chains[sent.chain] = draft.chain
        carried = (*draft.contents, *(bytes(sent.detached[name]) for name in sent.large))
        opened = {digest_of(_SALT + content): _SALT + content for content in carried}
        self.commits.append(Commit(position, sent.chain.log_subject, bytes(draft.payload), content=opened))
        self.records.setdefault(sent.chain.subject, []).append(record)
        self._attached |= {sent.attachments[name].digest: content for name, content in sent.detached.items()}
        return record

    def chain(self, subject: str) -> Chain:
        return self._load(chain_name(self.namespace, subject))

    def run(self, run_id: str) -> RunView:
        """Without `label` and `trace_file`: nothing is exported."""
        run: Run | None = self.chain(f"run/{run_id}").state
        if run is None:
            raise Refused(Code.NOT_FOUND, f"this recording ledger has no run {quoted(run_id)}")
        view = replace(run.view(), labels=dict(sorted(Labels(self._link).of(run_id).items())))
        view.tree_usage = self._tree_usage(run)
        add_annotations(view, self.records[view.chain])
        if kinds := kinds_in_verdict(view):
            view.verdict_steps = verdict_steps_in(self.records[view.chain], kinds)
        runs = (chain.state for chain in self.chains.values() if isinstance(chain.state, Run))
        spawned = (spent_in(self._tree_usage(each)) for each in runs if each.spawned_by == run_id)
        view.flags = with_overspending(view, spawned)
        return filled(view, self._contents(run.attachments))

    def _link(self, run_id: str) -> Link | None:
        run: Run | None = self.chain(f"run/{run_id}").state
        return Link(run.parent, run.labels) if run else None

    def _tree_usage(self, run: Run) -> UsageTotals:
        children = defaultdict[str, list[tuple[str, Spent]]](list)
        for chain in self.chains.values():
            if isinstance(other := chain.state, Run) and other.parent is not None:
                children[other.parent].append((other.id, spent_in(other.usage)))
        return spent_in(run.usage).plus(spent_below([run.id], children).get(run.id, Spent())).totals()

    def steps(self, run_id: str) -> list[StepView]:
        steps: dict[int, StepView] = {}
        show_steps(steps, self.records[self.run(run_id).chain])
        return [self._contents(attachments_of(step)) | step for step in steps.values()]

    def _contents(self, attachments: Mapping[str, Attachment]) -> dict[str, Raw]:
        return {name: self._attached[attachment.digest] for name, attachment in attachments.items()}

    def _input_of(self, chain: Chain, seq: int) -> bytes | None:
        record = self.records[chain.subject][seq - 1]
        fields = record.fields() | self._contents(record.notes.attachments)
        return None if covers(chain.erased, seq) else bytes(fields.get("input", b"null"))

    def approvals(self, query: ListApprovals) -> list[Approval]:
        subjects = self.records if query.run is None else [self.run(query.run).chain]
        return [
            replace(each, **({} if each.erased else self._contents(each.attachments)))
            for subject in subjects
            for each in approvals_in(self.records[subject])
            if (query.decided or each.state == "pending") and query.approval_id in (None, each.approval_id)
        ]

    def _load(self, name: ChainName) -> Chain:
        return self.chains.get(name) or Chain(name)

    def facts(self) -> Facts:
        """With list prices where `genai-prices` is installed, as it is beside the services."""
        now = self._clock(len(self.commits) + 1)
        facts = Facts(self._load(settings_chain(self.namespace)).state, now=format_time(to_datetime(now)))
        return replace(facts, listed_rates=partial(listed_rates, now)) if _HAS_PRICE_TABLE else facts

    def _made_private(self, sent: Submission) -> Submission:
        private, above = stated_private(self._load(sent.chain).state, sent)
        if private is None:
            private = self._gather(gather_private(self.namespace, above))
        return make_private(sent, NamespaceSettings(), private)

    def _facts(self, chain: Chain, sent: Submission) -> Facts:
        needs = chain.kind.gather(chain.state, sent)
        facts = replace(self.facts(), gathered=needs and self._gather(needs))
        if isinstance(run := chain.state, Run) and run.gate and (keys := entries_to_compare(run.gate, sent)):
            inputs = [self._input_of(chain, chain.entries[key].seq) for key in keys]
            return replace(facts, same_input=are_same_inputs(sent, inputs))
        return facts

    def _gather(self, needs: Generator[Need, Found, Any]) -> Any:
        try:
            need = next(needs)
            while True:
                other = self._load(need.name)
                need = needs.send(Found(other.head, other.state))
        except StopIteration as done:
            return done.value


class _MemoryRecorder(Recorder):
    start_wait_s = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._ledger = MemoryLedger(self.settings.namespace, lambda _: format_time(datetime.now(UTC)))
        self.learn_settings(self.namespace_settings)
        self.lines: list[bytes] = []
        self.refusals: list[Refused] = []

    def _take(self, item: Item) -> None:
        with self.lock:
            item.answer(self._store(item, self.encoder.line(item)))

    def _store(self, item: Item, line: bytes) -> Result:
        try:
            record = self._ledger.append(line)
        except Refused as refusal:
            if again := redirected(item, line, refusal.error):
                return self._store(item, again)
            self.refusals.append(refusal)
            log_refusal(item.type, item.subject, refusal.error)
            return Rejection(refusal.error)
        self.lines.append(line)
        chain = self._ledger.chain(subject := record.entry.subject)
        self.note_stored(subject.removeprefix("run/"))
        if item.type == "namespace.configured":
            self.namespace_settings = chain.state
        if isinstance(run := chain.state, Run) and run.asked:
            self.cancel(run.id, run.asked)
        return Receipt(subject, *record.head, str(chain.position), False)

    def read(self, reading: Callable[[Reader], Awaitable[_AnswerT]]) -> Future[_AnswerT]:
        answer: Future[_AnswerT] = Future()
        try:
            with self.lock:
                next(reading(self._ask).__await__())  # nothing in memory has to wait, so this runs it all
        except StopIteration as done:
            answer.set_result(done.value)
        except Exception as error:
            answer.set_exception(error)
        return answer

    async def _ask(self, query: Query[Any]) -> Any:
        match query:
            case GetRun():
                return self._ledger.run(query.run)
            case ListSteps():
                steps = self._ledger.steps(query.run)
                return StepPage(steps, len(steps), None)
            case ListRuns(label=(), since=None, until=None):
                return self._list(query)
            case ListApprovals():
                self._expire_approvals(query)
                approvals = self._ledger.approvals(query)
                return Approvals(approvals, len(approvals), None)
            case GetRates():
                return ModelRates(*rates_for([query.model], query.provider, None, self._ledger.facts()) or ())
            case GetProposal():
                return self._proposal(query)
        raise NotImplementedError(
            "a recording ledger answers get_run, steps, and runs without label, since and until; "
            f"for {query.name!r} as asked, look at its events, or use a real Ledger"
        )

    def _expire_approvals(self, query: ListApprovals) -> None:
        """As the supervisor would have."""
        for each in self._ledger.approvals(replace(query, decided=False)):
            if each.expires_at <= self._ledger.facts().now:
                data = {"approval_id": each.approval_id, **EXPIRY}
                self._ledger.append(
                    encode({"type": "run.approval_decided", "subject": f"run/{each.run}", "data": data})
                )

    def _proposal(self, query: GetProposal) -> FullProposal:
        proposal = None
        for record in self._ledger.records.get(f"knowledge/{query.knowledge}", ()):
            match event := record.event:
                case KnowledgeProposed() | KnowledgeDecided() if event.proposal_id == query.proposal:
                    proposal = evolve_proposal(proposal, record, event)
        if proposal is None:
            raise no_such_proposal(query.knowledge, query.proposal)
        return proposal

    def _list(self, query: ListRuns) -> RunPage:
        states = (chain.state for chain in reversed(self._ledger.chains.values()))
        views = (self._ledger.run(state.id) for state in states if isinstance(state, Run))
        runs = [run for run in views if self._matches(run, query)]
        start = int(query.cursor or 0)
        end = start + query.limit
        return RunPage(runs[start:end], len(runs), str(end) if end < len(runs) else None)

    def _matches(self, run: RunView, query: ListRuns) -> bool:
        if query.failed and not cause_of(run):
            return False
        has = {name: {value} for name, value in zip(FACETS, facets_of(run), strict=True)}
        tools = (it for it in self._ledger.steps(run.id) if value_of(it["kind"]) == "tool")
        calls = [(str(value_of(it["name"])), value_of(it["status"])) for it in tools]
        has["tool"] = {name for name, status in calls if status not in NOT_RUN}
        has["failed_tool"] = {name for name, status in calls if status == "failed"}
        has["flag"] = set(run.flags)
        return all(has[name].intersection(wanted) for name in has if (wanted := query.wanted(name)))

    def flush(self, timeout_s: float) -> Future[bool]:
        return settled(self._none_lost())

    def stats(self) -> Stats:
        return Stats(len(self.lines) + len(self.refusals), 0, len(self.refusals), 0)


class _InMemory(Recording):
    _recorder_type = _MemoryRecorder
    _recorder: _MemoryRecorder

    def events(self, type: str | None = None, *, run: str | None = None) -> list[dict[str, Any]]:
        """The accepted events, in order, as they would have left the process: masked and redacted."""
        events = map(json.loads, list(self._recorder.lines))
        of_type = (event for event in events if type in (None, event["type"]))
        return [event for event in of_type if run is None or event["subject"] == f"run/{run}"]

    @property
    def refusals(self) -> list[Refused]:
        """Why each of the other events was refused."""
        return list(self._recorder.refusals)


class RecordingLedger(_InMemory, Ledger):
    """A `Ledger` that keeps its events in memory. `cancel` takes effect before it returns."""


class AsyncRecordingLedger(_InMemory, AsyncLedger):
    """The same for an `AsyncLedger`."""

    async def close(self) -> None:
        """There is nothing to send, and no thread to end."""
