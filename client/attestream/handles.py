"""`ledger.tracking(id)` and `ledger.knowledge(id)`, with a researcher's task and how its answer is read."""

import json
import re
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, ClassVar
from uuid import uuid4

from attestream.arguments import captured, names, texts
from attestream.delivery.recorder import Recorded
from attestream.producer import Producer
from attestream.transport.link import ignoring
from attestream.transport.reading import Reader, collect
from attestream.transport.settings import Settings
from attestream.waiting import Awaited, Blocking, waits
from attestream_contracts.api import queries
from attestream_contracts.api.wire import Digest, Period
from attestream_contracts.capture import capture, text
from attestream_contracts.errors import Code
from attestream_contracts.jsontext import encode
from attestream_contracts.knowledge import judging
from attestream_contracts.knowledge.events import Verdict
from attestream_contracts.knowledge.views import FullProposal, KnowledgeItem, Proposal
from attestream_contracts.tracking.views import ItemState, ObservedMessage, TrackedItem

_RESULT_EVENTS = ("result", "final", "research.result")
_OBJECT_BEGINS = re.compile(r"(?:\A\ufeff?|```(?:json)?)\s*+(?=\{)", re.IGNORECASE)
_INSTRUCTIONS = """\
You change nothing yourself: you propose, and someone else decides.
Answer with one JSON object in a fenced block:

```
{{"items": [ITEM], "citations": [{{"url": "...", "quote": "...", "confidence": 0.9}}],
 "proposedWrites": [WRITE], "gaps": ["what you could not establish"], "notes": "..."}}
```

An ITEM is one claim. `confidence` runs from 0 to 1, and TIME is a number of Unix milliseconds:
{{"id": "...", "namespace": {namespace}, "claim": "...", "confidence": 0.9,
 "evidence": [{{"source": "...", "url": "...", "quote": "...", "capturedAt": TIME}}],
 "authoredBy": {{"kind": "agent", "id": "your name"}}}}

Only a WRITE can get an item stored. It is one of:
{{"kind": "insert", "namespace": {namespace}, "item": ITEM}}
{{"kind": "supersede", "namespace": {namespace}, "previousId": "...", "item": ITEM}}
{{"kind": "retract", "namespace": {namespace}, "itemId": "...", "reason": "..."}}

The answer is invalid if it has no items, if an item has no evidence, if anything names another namespace, \
or if there are fewer than {floor:g} citations with a word-for-word quote for each item. \
Prefer independent sources. Never invent a source or a quote: list what you could not find under gaps."""


class _Handle:
    """What the handles of tracking and knowledge share: one chain of one ledger."""

    _kind: ClassVar[str]

    def __init__(self, producer: Producer, id: str) -> None:
        self.id = text(id)
        self._producer, self._read = producer, producer.recorder.read
        self._subject = f"{self._kind}/{self.id}"

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    def _send(self, type: str, data: dict[str, Any]) -> Recorded:
        """For an event that the caller must not believe stored until it is, strict ledger or not."""
        return self._producer.send(type, self._subject, data)

    def _list(self, query: queries.Paged[Any], field: str, limit: int | None = None) -> Future[list[Any]]:
        async def reading(ask: Reader) -> list[Any]:
            with ignoring(Code.NOT_FOUND):
                return await collect(ask, query, field, limit)
            return []  # a chain begins with its first event

        return self._read(reading)


class _Tracking(_Handle):
    _kind = "tracking"

    def open(
        self, item_id: str, text: str | None = None, *, origin: str | None = None, private: bool = False
    ) -> Recorded:
        """Open an item. `origin` is the message that asked for it, to which replies can lead back."""
        data = texts(item_id=item_id, origin=origin) | captured(text=text)
        return self._producer.emit("tracking.opened", self._subject, data, ["text"] * private)

    def observe(
        self,
        obs_id: str,
        text: str | None = None,
        *,
        sender: str,
        about: Collection[str] = (),
        reply_to: str | None = None,
        time: datetime | str | None = None,
        private: bool = False,
    ) -> Recorded:
        """Record a message as it arrived: the items that it names, or the message that it answers."""
        data = texts(obs_id=obs_id, sender=sender, reply_to=reply_to)
        data |= captured(text=text, about=names(about) or None)
        return self._producer.emit("tracking.observed", self._subject, data, ["text"] * private, time)

    @waits
    def resolve(self, item_id: str, *, evidence: str) -> Recorded:
        """Resolve an item by an observed message. Raises `Refused`, with the reason, if that is no proof."""
        return self._send("tracking.resolved", texts(item_id=item_id) | {"evidence": texts(obs_id=evidence)})

    @waits
    def reopen(self, item_id: str, *, reason: str | None = None) -> Recorded:
        """From here on, only a later message can resolve the item."""
        return self._send("tracking.reopened", texts(item_id=item_id, reason=reason))

    @waits
    def items(self, state: ItemState | None = None) -> Future[list[TrackedItem]]:
        return self._list(queries.GetTracking(tracking=self.id, state=state), "items")

    @waits
    def observations(self, *, limit: int | None = 100) -> Future[list[ObservedMessage]]:
        """Newest first."""
        return self._list(queries.ListObservations(tracking=self.id), "observations", limit)

    @waits
    def digests(self, period: Period = "day", *, limit: int | None = 100) -> Future[list[Digest]]:
        """Newest first."""
        return self._list(queries.ListTrackingDigests(tracking=self.id, period=period), "digests", limit)


class Tracking(_Tracking, Blocking):
    """One tracking chain. `open` and `observe` record in the background; the rest wait for the ledger."""


class AsyncTracking(_Tracking, Awaited):
    """A `Tracking` whose waiting methods are awaited."""


@dataclass(frozen=True)
class Task:
    """What to research. Only `namespace`, `since`, `until` and `citation_density_min` affect the verdict."""

    question: str
    namespace: str | None = field(default=None, kw_only=True)
    """Left out, it is that of the ledger which takes the proposal."""
    scope: str | None = field(default=None, kw_only=True)
    sources: Collection[str] = field(default=(), kw_only=True)
    since: datetime | str | None = field(default=None, kw_only=True)
    until: datetime | str | None = field(default=None, kw_only=True)
    max_items: int | None = field(default=None, kw_only=True)
    min_confidence: float | None = field(default=None, kw_only=True)
    citation_density_min: float | None = field(default=None, kw_only=True)

    @property
    def prompt(self) -> str:
        """The task, the shape of an answer and the rules that it is judged by, for any model."""
        asked = {
            "Question": self.question,
            "Scope": self.scope,
            "Kinds of source": ", ".join(names(self.sources)) or None,
            "Evidence from": self.since,
            "Evidence until": self.until,
            "Most items": self.max_items,
            "Least confidence of an item": self.min_confidence,
        }
        lines = [f"{name}: {value}" for name, value in captured(**asked).items()]
        rules = _INSTRUCTIONS.format(
            namespace=encode(text(self.namespace or Settings().namespace)).decode(),
            floor=self.citation_density_min or judging.CITATION_DENSITY_MIN,
        )
        return "\n".join(["You are a researcher. Support each claim with evidence.", "", *lines, "", rules])


TaskLike = Task | Mapping[str, Any] | str
"""A mapping has the names that `knowledge.proposed` takes, and a string is a question."""


def task_data(task: TaskLike) -> dict[str, Any]:
    if not isinstance(task, Task):
        return captured(question=task) if isinstance(task, str) else dict(capture(task))
    return captured(
        question=task.question,
        knowledgeNamespace=task.namespace,
        scope=task.scope,
        sources=names(task.sources) or None,
        recencyWindow=captured(since=task.since, until=task.until) or None,
        maxItems=task.max_items,
        minConfidence=task.min_confidence,
        citationDensityMin=task.citation_density_min,
    )


def validate(answer: object, task: TaskLike) -> Verdict:
    """Judge an answer by the ledger's rules, without a ledger. Raises `Refused` for a faulty task."""
    data = task_data(task)
    terms = judging.read_terms(data, data.get("knowledgeNamespace") or Settings().namespace)
    return judging.judge(judging.parse_output(read_answer(answer)), terms)


def read_answer(answer: object) -> dict[str, Any]:
    """The output in an answer: an object, text with JSON in it, or a list of a harness's events.

    An answer that holds none gives three empty lists, which are judged invalid.
    """
    if isinstance(answer, Iterator | AsyncIterator):
        raise TypeError("the answer is a stream; collect its events in a list, or join its text")
    given = capture(answer)
    found = _in_events(given) if isinstance(given, list) else _as_object(given)
    return found or {name: [] for name in judging.LISTS}


def _as_object(value: object) -> dict[str, Any] | None:
    if isinstance(value, dict):
        return value
    # The decoder finds the end, because a quotation inside the object can hold a fence of its own.
    for opening in _OBJECT_BEGINS.finditer(value) if isinstance(value, str) else ():
        with suppress(ValueError, RecursionError):
            return dict(capture(json.JSONDecoder(strict=False).raw_decode(opening.string, opening.end())[0]))
    return None


def _in_events(events: list[Any]) -> dict[str, Any] | None:
    newest_first = [
        (event.get("type"), event["data"])
        for event in reversed(events)
        if isinstance(event, dict) and isinstance(event.get("data"), dict)
    ]
    results = (_result(data) for kind, data in newest_first if kind in _RESULT_EVENTS)
    texts = (_as_object(data["text"]) for _, data in newest_first if isinstance(data.get("text"), str))
    return next(filter(None, results), None) or next(filter(None, texts), None)


def _result(data: dict[str, Any]) -> dict[str, Any] | None:
    output = _as_object(next((data[key] for key in ("result", "output") if data.get(key) is not None), data))
    return output if output and any(map(output.get, judging.LISTS)) else _as_object(data.get("finalText"))


class _Knowledge(_Handle):
    _kind = "knowledge"

    @waits
    def propose(
        self, answer: object, *, task: TaskLike | None = None, id: str | None = None
    ) -> Future[FullProposal]:
        """Record a researcher's answer as the current run's, and give the verdict. No item changes."""
        return self._propose(answer, task, id)

    @waits
    def apply(
        self, proposal: Proposal | str, *, by: str | None = None, reason: str | None = None
    ) -> Recorded:
        """Make all of a valid proposal's writes, or none."""
        return self._decide(proposal, decision="apply", by=by, reason=reason)

    @waits
    def reject(
        self, proposal: Proposal | str, *, by: str | None = None, reason: str | None = None
    ) -> Recorded:
        return self._decide(proposal, decision="reject", by=by, reason=reason)

    @waits
    def items(self, *, history: bool = False) -> Future[list[KnowledgeItem]]:
        """The live items, oldest first. `history` adds those that were superseded or retracted."""
        return self._list(queries.GetKnowledge(knowledge=self.id, only="items", history=history), "items")

    @waits
    def proposals(self, *, pending: bool = False) -> Future[list[Proposal]]:
        """Oldest first. `pending` keeps those that are valid and await a decision."""
        return self._list(
            queries.GetKnowledge(knowledge=self.id, only="proposals", pending=pending), "proposals"
        )

    @waits
    def proposal(self, id: str) -> Future[FullProposal]:
        return self._read(lambda ask: ask(queries.GetProposal(knowledge=self.id, proposal=text(id))))

    def _propose(self, answer: object, task: TaskLike | None, id: str | None) -> Future[FullProposal]:
        query = queries.GetProposal(knowledge=self.id, proposal=uuid4().hex if id is None else text(id))
        run = self._producer.enclosing()
        data = texts(proposal_id=query.proposal, run=run.id if run else None)
        data |= {"output": read_answer(answer)} | ({} if task is None else {"task": task_data(task)})
        recorded = self._send("knowledge.proposed", data)

        async def once_stored(ask: Reader) -> FullProposal:
            await recorded
            return await ask(query)

        return self._read(once_stored)

    def _decide(self, proposal: Proposal | str, **fields: str | None) -> Recorded:
        named = proposal.id if isinstance(proposal, Proposal) else proposal
        return self._send("knowledge.decided", texts(proposal_id=named, **fields))


class Knowledge(_Knowledge, Blocking):
    """One knowledge chain. Every method waits for the ledger, and raises `Refused` or `Unreachable`."""


class AsyncKnowledge(_Knowledge, Awaited):
    """A `Knowledge` whose methods are awaited."""
