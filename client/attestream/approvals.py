"""Asking a person before a call, waiting for the decision, and taking up what an earlier process asked."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import msgspec
from msgspec import Raw

from attestream.arguments import texts
from attestream.budgets import Guard
from attestream.delivery.recorder import Item, Recorded, Recorder
from attestream.endings import ApprovalPending, ApprovalRejected, Cancellation, RunCancelled, reason_for
from attestream.transport.link import ignoring
from attestream.transport.reading import Reader, as_python, collect
from attestream_contracts.api.queries import GetRun, ListApprovals
from attestream_contracts.capture import capture
from attestream_contracts.errors import OUTAGES, Code, Refused
from attestream_contracts.jsontext import value_of
from attestream_contracts.runs.approvals import Approval
from attestream_contracts.runs.views import NULL

FIRST_POLL_S, MAX_POLL_S = 0.05, 1.0


class ApprovalRecord(Approval, frozen=True, kw_only=True):
    """One request for approval, with the fields of `GET /approvals`."""

    input: Any = None


async def get_approvals(ask: Reader, run_id: str | None, decided: bool) -> list[ApprovalRecord]:
    found = await collect(ask, ListApprovals(run=run_id, decided=decided), "approvals")
    return as_python(found, list[ApprovalRecord])


@dataclass
class Requests:
    """What this process knows of a run's requests. Whoever changes it holds the recorder's lock."""

    wait_s: float | None = None
    """How long a call waits here. None for as long as it takes."""
    awaited: set[str] = field(default_factory=set)
    """The ids of those for which the run stays open when this process leaves it."""
    unclaimed: dict[str, Approval] = field(default_factory=dict)
    """Those that no call is waiting for, oldest first. The next call with the same arguments takes one."""

    def take_up(self, approvals: Sequence[Approval]) -> None:
        self.awaited = {each.approval_id for each in approvals if each.state == "pending"}
        last_use = max((each.seq for each in approvals if each.step), default=0)
        for each in approvals:  # the agent has been told of a rejection before a call that has run since
            if (
                each.state != "withdrawn"
                and not each.step
                and (each.state != "rejected" or each.seq > last_use)
            ):
                self.unclaimed[each.approval_id] = each

    def claim(self, tool: str, recorded_input: object) -> Approval | None:
        """A rejection is passed over if the same call was asked for again."""
        same = [
            each
            for each in self.unclaimed.values()
            if each.tool == tool and _is_shown(each) and value_of(each.input) == recorded_input
        ]
        while len(same) > 1 and same[0].state == "rejected":
            del self.unclaimed[same.pop(0).approval_id]
        return self.unclaimed.pop(same[0].approval_id) if same else None


def _is_shown(approval: Approval) -> bool:
    return not approval.erased and not (approval.attachments and approval.input == NULL)


class Asker(Protocol):
    """A run, as this module sees it."""

    _id: str
    _subject: str
    _recorder: Recorder
    _guard: Guard
    _cancellation: Cancellation
    _requests: Requests

    def _record(
        self, type: str, data: dict[str, Any], private: Sequence[str] = (), *, wait: bool = False
    ) -> Recorded: ...


def needs_approval(run: Asker, tool: str) -> bool:
    tools = run._guard.terms.tools
    return tools is not None and tool in (tools.approve or ())


def may_need_approval(run: Asker, tool: str) -> bool:
    """A person's decision on what a framework asked holds too, although the contract asks for none."""
    unclaimed = run._requests.unclaimed
    return needs_approval(run, tool) or any(each.tool == tool for each in list(unclaimed.values()))


class _Recorded(msgspec.Struct):
    data: dict[str, Raw]


class Asking:
    """One call's way to an approval. Its waits give the id to run on, or None if it needs none."""

    def __init__(self, run: Asker, step: dict[str, Any], private: Sequence[str]) -> None:
        self._run, self._private, self._requests = run, private, run._requests
        self._request = {"tool": step["name"]} | ({"input": step["input"]} if "input" in step else {})
        self._in_run, self._id, self._seen = run._id, "", list[Approval]()

    def wait(self) -> str | None:
        with self._withdrawn_if_given_up():
            for pause_s in self._pauses():
                time.sleep(pause_s)
                with self._through_outage():
                    if self._look().result():
                        break
        return self._outcome()

    async def wait_async(self) -> str | None:
        with self._withdrawn_if_given_up():
            for pause_s in self._pauses():
                await asyncio.sleep(pause_s)
                with self._through_outage():
                    if await asyncio.wrap_future(self._look()):
                        break
        return self._outcome()

    def _pauses(self) -> Iterator[float]:
        began, pause_s, limit = time.monotonic(), 0.0, self._requests.wait_s
        while True:
            yield pause_s
            if self._run._cancellation.notice():
                raise RunCancelled(self._run._id)
            pause_s = min(MAX_POLL_S, 1.5 * pause_s or FIRST_POLL_S)
            if limit is not None:
                if (left_s := began + limit - time.monotonic()) <= 0:
                    return
                pause_s = min(pause_s, left_s)

    @contextmanager
    def _through_outage(self) -> Iterator[None]:
        """Only once the request is known to be stored, since until then nobody can decide it."""
        try:
            yield
        except Refused as refusal:
            if not (self._seen and refusal.code in OUTAGES):
                raise

    @contextmanager
    def _withdrawn_if_given_up(self) -> Iterator[None]:
        """A process that is shut down leaves its request for the next one."""
        try:
            yield
        except BaseException as error:
            if self._id and (reason_for(error) != "unknown" or self._run._cancellation.explain(error)):
                self._requests.awaited.discard(self._id)
                if self._in_run == self._run._id and not self._run._cancellation.requested:  # as that does
                    why = f"The wait ended with {type(error).__name__}."
                    self._run._record("run.approval_withdrawn", {"approval_id": self._id, "reason": why})
            raise

    def _look(self) -> Future[bool]:
        return self._run._recorder.read(self._is_decided)

    async def _is_decided(self, ask: Reader) -> bool:
        if not (self._id or self._claim() or await self._ask()):
            return True
        self._seen = (
            await ask(ListApprovals(run=self._in_run, approval_id=self._id, decided=True))
        ).approvals
        if self._seen and self._is_of_no_use(self._seen[0]):
            self._requests.awaited.discard(self._id)
            self._id, self._seen = "", []
            return await self._is_decided(ask)
        if not self._seen:
            raise Refused(
                Code.NOT_FOUND, "the request was stored under another id; redact must keep approval_id"
            )
        if self._seen[0].state == "withdrawn" and (cancel := (await ask(GetRun(run=self._run._id))).cancel):
            self._run._cancellation.request(cancel)  # its notice may still be on its way
        return self._seen[0].state != "pending"

    def _is_of_no_use(self, approval: Approval) -> bool:
        is_erased = approval.erased or any(each.erased for each in approval.attachments.values())
        return approval.state == "approved" and bool(
            is_erased or approval.step or approval.run != self._run._id
        )

    def _claim(self) -> bool:
        """Arguments are compared as they would be recorded: masked and redacted."""
        if not self._requests.unclaimed:
            return False
        recorder, data = self._run._recorder, capture(self._request)
        line = recorder.encoder.line(
            Item("run.approval_requested", self._run._subject, data, "", time.time())
        )
        recorded = value_of(msgspec.json.decode(line, type=_Recorded).data.get("input", NULL))
        with recorder.lock:
            if found := self._requests.claim(self._request["tool"], recorded):
                self._in_run, self._id = found.run, found.approval_id
        return found is not None

    async def _ask(self) -> bool:
        if not needs_approval(self._run, self._request["tool"]):
            return False
        self._in_run, self._id = self._run._id, self._run._recorder.next_id()
        self._requests.awaited.add(self._id)
        data = {"approval_id": self._id, **capture(self._request)}
        await self._run._record("run.approval_requested", data, self._private, wait=True)
        self._in_run = self._run._id  # only a stored event makes a run's id certain
        return True

    def _outcome(self) -> str | None:
        if self._run._cancellation.notice():
            raise RunCancelled(self._run._id)
        if not self._seen:
            return None
        approval = self._seen[0]
        with self._run._recorder.lock:
            if approval.state == "pending":
                self._requests.unclaimed[self._id] = approval
                self._requests.awaited.add(self._id)
                raise ApprovalPending(self._run._id, self._id)
            self._requests.awaited.discard(self._id)
        if approval.state == "approved":
            return self._id
        if approval.state == "withdrawn" and not needs_approval(self._run, approval.tool):
            return None
        raise _rejection(as_python(approval, ApprovalRecord))


def _rejection(approval: ApprovalRecord) -> ApprovalRejected:
    decision = approval.decision
    assert decision, "it is no longer pending"
    by = f" by {decision.by}" if decision.by else ""
    why = f": {decision.reason}" if decision.reason else "."
    message = f"The call of {approval.tool} did not run. Its approval was {approval.state}{by}{why}"
    rejection = ApprovalRejected(message, "unapproved_tool", "tool_blocked")
    rejection.approval = approval
    return rejection


class Answer(NamedTuple):
    """What an application told its framework. `approves` is None if that is neither yes nor no."""

    approves: bool | None
    reason: str | None = None


Answers = Callable[[str], Answer | None]
"""By `call_id`."""


def ask_at_pause(run: Asker, tool: str, input: object, call_id: str) -> None:
    """A framework has paused to ask. An approval that the contract needs holds only in this very run."""
    approval_id = run._recorder.next_id()
    if needs_approval(run, tool):
        run._requests.awaited.add(approval_id)
    data = {"approval_id": approval_id, "tool": tool, "input": capture(input), "call_id": call_id}
    run._record("run.approval_requested", data)


async def pass_on(run: Asker, asked_in: str, answers: Answers, ask: Reader) -> None:
    """Record the answers with which a framework is resumed. A decision that came first stands."""
    query = ListApprovals(run=asked_in, decided=True)
    may_decide = not (await ask(ListApprovals(run=asked_in, limit=1))).for_producer
    latest = {each.call_id: each for each in await collect(ask, query, "approvals") if each.call_id}
    for call_id, approval in latest.items():
        if approval.step or (answer := answers(call_id)) is None:
            continue
        with run._recorder.lock:
            run._requests.awaited.discard(approval.approval_id)
            run._requests.unclaimed.pop(approval.approval_id, None)
            if answer.approves:
                run._requests.unclaimed[approval.approval_id] = approval
        needs_operator = answer.approves and not may_decide and needs_approval(run, approval.tool)
        if approval.state == "pending" and not needs_operator:
            type, data = _event_for(answer, may_decide)
            with ignoring(Code.APPROVAL_ALREADY_DECIDED):
                data["approval_id"] = approval.approval_id
                await run._recorder.put(type, f"run/{asked_in}", data, wait=True)


def _event_for(answer: Answer, may_decide: bool) -> tuple[str, dict[str, Any]]:
    if may_decide and answer.approves is not None:
        decision = "approve" if answer.approves else "reject"
        return "run.approval_decided", texts(decision=decision, by="the application", reason=answer.reason)
    said = {True: "approved it", False: "rejected it", None: "gave another answer"}[answer.approves]
    return "run.approval_withdrawn", {"reason": f"The application {said}."}
