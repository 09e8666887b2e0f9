"""A run's steps and calls, each checked against its bounds and its cancellation."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NoReturn, Protocol, Self

from attestream import arguments
from attestream.approvals import Asking, Requests, may_need_approval, needs_approval
from attestream.arguments import Private, private_fields, private_names, step_data, texts, usage_data
from attestream.budgets import Guard
from attestream.context import CallMarker, model_call
from attestream.delivery.recorder import TAKEN, Recorded, Recorder
from attestream.endings import (
    ApprovalRejected,
    BoundExceeded,
    Cancellation,
    RunCancelled,
    is_clean_exit,
    is_pause,
    type_of,
)
from attestream.rerunning.answers import Answer, Diverged
from attestream.rerunning.current import rerunning
from attestream.rerunning.overlaps import Overlaps
from attestream.rerunning.script import Following, Meeting
from attestream.transport.link import is_refusal
from attestream_contracts.capture import capture, describe_error
from attestream_contracts.errors import Code, Refused
from attestream_contracts.log.data import Flag
from attestream_contracts.runs.events import StepKind, StepStatus
from attestream_contracts.runs.fold import NOT_RUN

_NOTHING_SUPPRESSED = nullcontext()


def unless_failing(error: BaseException | None) -> AbstractContextManager[None]:
    """A refusal is logged, and never takes the place of the code's own exception."""
    return _NOTHING_SUPPRESSED if error is None else suppress(Refused)


class Call:
    """Recorded as `attempted` before its body, so that a crash leaves a trace, and updated after it."""

    output: object = None
    usage: object = None
    """A `Usage`, or any provider's usage object or response, as it is."""

    _marker: CallMarker | None = None
    _is_put_off = False
    _is_a_frameworks = False
    _is_skippable = False
    """Whoever enters it will give a rerun's `_answer`, and not run its body."""
    _answer: Answer | None = None
    _meeting: Meeting | None = None
    _same_step: dict[str, Any]

    def __init__(self, run: "Steps", data: dict[str, Any], private: list[str]) -> None:
        self._run, self._data, self._private = run, data, private
        self._failure: str | None = None
        self._left_early = False

    def fail(self, message: str) -> None:
        """Record the call as failed although its body raised nothing."""
        self._failure = message

    def __enter__(self) -> Self:
        if "model" in self._data or self._data["kind"] == "model":
            self._run._recorder.wait_for_settings()
        if question := self._run._guard.question(self._data):
            question.wait()
        if self._run._following or rerunning.get():
            self._follow()
        if self._run._guard.terms.tools or self._run._requests.unclaimed:
            self._get_approval()
        with self._entering() as recorded:
            recorded._wait()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with unless_failing(error):
            self._close(error)._wait()

    async def __aenter__(self) -> Self:
        if "model" in self._data or self._data["kind"] == "model":
            await self._run._recorder.await_settings()
        if question := self._run._guard.question(self._data):
            await question.wait_async()
        if self._run._following or rerunning.get():
            self._follow()
        if self._run._guard.terms.tools or self._run._requests.unclaimed:
            await self._get_approval_async()
        with self._entering() as recorded:
            await recorded
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        with unless_failing(error):
            await self._close(error)

    def _follow(self) -> None:
        """Today's bounds come first, so that a call which they refused then is refused again."""
        run, data = self._run, self._data
        with run._recorder.lock:
            if run._cancellation.notice():
                run._skip(data, self._private, RunCancelled(run._id))
            if refusal := run._exhausted(data):
                run._skip(data, self._private, refusal)
            if not run._guard.allows(data):
                run._admit(data | {"status": "attempted"}, self._private)
        self._meeting = run._meet(data, self._private, skippable=self._is_skippable)
        if self._meeting and (answer := self._meeting.answer):
            self._answer = answer
            self._data = {"step_id": run._recorder.next_id(), **data, "replayed": True}

    def _get_approval(self) -> None:
        if self._must_ask():
            with self._asking() as asking:
                self._data |= texts(approval=asking.wait())

    async def _get_approval_async(self) -> None:
        if self._must_ask():
            with self._asking() as asking:
                self._data |= texts(approval=await asking.wait_async())

    def _must_ask(self) -> bool:
        """Nobody is asked about a call that cannot run anyway, or twice about a decorated one."""
        run, data = self._run, self._data
        if (
            data["kind"] != "tool"
            or "approval" in data
            or self._answer
            or not may_need_approval(run, data["name"])
        ):
            return False
        if run._cancellation.notice() or run._exhausted(data) or not run._guard.allows(data):
            return False
        return "step_id" in data or not (run._frameworks and run._frameworks.has_begun(data))

    @contextmanager
    def _asking(self) -> Iterator[Asking]:
        try:
            yield Asking(self._run, self._data, self._private)
        except ApprovalRejected as rejection:
            self._run._skip(
                self._data | {"approval": rejection.approval.approval_id}, self._private, rejection
            )

    @contextmanager
    def _entering(self) -> Iterator[Recorded]:
        run, data = self._run, self._data
        step_id = data.get("step_id") or (run._frameworks and run._frameworks.hand_over(data))
        step_id = step_id or run._recorder.next_id()
        self._same_step = {"name": data["name"], "kind": data["kind"], "step_id": step_id}
        data = {**data, **self._same_step, "status": "attempted"}
        if run._cancellation.notice():
            run._skip(data, self._private, RunCancelled(run._id))
        if refusal := run._exhausted(data):
            run._skip(data, self._private, refusal)
        if "approval" in data or (
            data["kind"] == "tool" and needs_approval(run, data["name"]) and not self._answer
        ):
            data["only_if_approved"] = True  # the ledger has the last word, so no two processes both begin it
            if "approval" not in data:  # it takes over an approved call, whose arguments stay as they are
                data.pop("input", None)
        recorded = run._admit(data, self._private)
        self._began = time.perf_counter()
        try:
            yield recorded
        except BaseException as error:  # a strict ledger's wait can fail while the attempt is on its way
            if not is_refusal(error):
                why = {"status": "skipped", "not_run": describe_error(error)["type"]}
                run._record("run.step", self._same_step | why)
            elif isinstance(error, Refused) and error.code == Code.NOT_APPROVED:
                run._lose_race(data)
            raise
        self._opened()

    def _opened(self) -> None:
        if self._meeting:
            self._meeting.begin(self._same_step["step_id"])
        if (self._is_skippable or self._is_a_frameworks) and self._data["kind"] != "note":
            self._run._overlaps.begin(self._same_step["step_id"])
        if self._data["kind"] == "model":
            self._marker = CallMarker(is_open=True)
            model_call.set(self._marker)

    def _enter_body(self) -> None:
        self._run._overlaps.enter_body(self._same_step["step_id"])

    def _leave_body(self) -> None:
        self._run._overlaps.leave_body(self._same_step["step_id"])

    def _rest(self) -> None:
        """Its stream waits for the reader. If the run ends first, the reader has had all that it wanted."""
        self._run._resting.add(self)

    def _resume(self) -> None:
        self._run._resting.discard(self)

    def _close(self, error: BaseException | None) -> Recorded:
        self._resume()
        was_closed, self._left_early = self._left_early, isinstance(error, GeneratorExit)
        if was_closed and self._left_early:
            return TAKEN
        if self._marker:
            self._marker.is_open = False
        self._same_step |= self._run._overlaps.end(self._same_step["step_id"])
        if self._meeting:
            self._meeting.end(self._same_step["step_id"])
        if self._is_put_off or is_pause(error):
            return self._close_for_now()
        data: dict[str, Any] = {**self._same_step, "status": "completed"}
        data["elapsed_ms"] = round((time.perf_counter() - self._began) * 1000, 3)
        if was_closed or self._left_early:
            data["left_early"] = self._left_early
        if error is not None and not self._left_early and not is_clean_exit(error):
            data |= {"status": "failed", "error": describe_error(error), "error_type": type_of(error)}
        elif self._failure is not None:
            data |= {"status": "failed", "error": {"message": capture(self._failure)}}
        data |= arguments.captured(output=self.output)
        if (usage := usage_data(self.usage)) is not None:
            data["usage"] = usage
        if self._run._guard.allowances:  # a rerun's budget runs out where the original's did
            self._run._spend(self._data | data | ({"usage": self._answer.usage} if self._answer else {}))
        if self._answer:
            data = self._answer.as_recorded(data)
        return self._run._record("run.step", data, self._private)

    def _close_for_now(self) -> Recorded:
        """It paused for input, and will be made again. So it has not failed, and does not count."""
        with self._run._recorder.lock:
            self._run._guard.give_back(self._data)
            waiting = {"status": "planned", "not_run": "It awaits input."}
            return self._run._record("run.step", self._same_step | waiting)


class Frameworks(Protocol):
    """What agent frameworks are doing in a run, where an integration records them."""

    def has_begun(self, step: dict[str, Any]) -> bool: ...
    def hand_over(self, step: dict[str, Any]) -> str | None: ...
    def end_calls(self, error: BaseException | None) -> None: ...
    def amend(self, stop: dict[str, Any], error: BaseException | None) -> dict[str, Any]: ...


class Steps:
    """The half of a `Run` that records steps."""

    _id: str
    _subject: str
    _marks: str
    _private: tuple[str, ...]
    _recorder: Recorder
    _guard: Guard
    _cancellation: Cancellation
    _last_event: float
    _unanswered: deque[Recorded]
    _resting: set[Call]
    _overlaps: Overlaps
    _requests: Requests
    _frameworks: Frameworks | None = None
    _following: Following | None = None

    def step(
        self,
        name: str,
        *,
        input: object = None,
        output: object = None,
        kind: StepKind = "note",
        status: StepStatus = "completed",
        model: str | None = None,
        usage: object = None,
        elapsed_ms: float | None = None,
        mutates: bool = False,
        private: Private = None,
    ) -> Recorded:
        """Record something that has happened. After a cancel or a spent budget, it then raises."""
        data = step_data(name, kind, input, model, mutates)
        data["status"] = capture(status)
        for field, value in (("output", output), ("elapsed_ms", elapsed_ms)):
            if value is not None:
                data[field] = capture(value)
        if usage is not None and (figures := usage_data(usage)) is not None:
            data["usage"] = figures
        if model or kind == "model":
            self._recorder.wait_for_settings()
        if question := self._guard.question(data):
            question.wait()
        if kind != "note" and status not in NOT_RUN and (self._following or rerunning.get()):
            self._meet(data, private_names(private), skippable=False)
        refusal = self._exhausted(data)
        if self._guard.allowances:
            self._spend(data)
        recorded = self._recorder.waited(self._admit(data, private_names(private) if private else ()))
        if self._cancellation.notice():
            raise RunCancelled(self._id)
        if refusal:
            self._refuse(refusal)
        return recorded

    def tool(
        self, name: str, *, input: object = None, mutates: bool = False, private: Private = None
    ) -> Call:
        """A tool call. Entering it raises, and its body does not run, if the run's bounds forbid it."""
        return Call(self, step_data(name, "tool", input, None, mutates), private_names(private))

    def model(self, model: str | None = None, *, input: object = None, private: Private = None) -> Call:
        """A call to a model: the run's own, unless another is named."""
        model = model or self._guard.terms.model
        return Call(self, step_data(model or "model", "model", input, model, False), private_names(private))

    def work(self, name: str, *, input: object = None, private: Private = None) -> Call:
        """Any other step that has a body."""
        return Call(self, step_data(name, "note", input, None, False), private_names(private))

    def _meet(self, data: dict[str, Any], private: Sequence[str], *, skippable: bool) -> Meeting | None:
        """Find a call in a rerun's record. One that may not go on is recorded as skipped, and raises."""
        if data["kind"] == "note":
            return None
        if self._following is None:
            if (script := rerunning.get()) and not script.is_live:
                raise script.unskippable("a call of a real run was made inside the rerun's block")
            return None
        takes_over = "step_id" not in data and self._frameworks and self._frameworks.has_begun(data)
        if takes_over and self._following.script.runs_for_real(data["name"]):  # the framework's has been met
            return Meeting(self._following, None, None)
        try:
            stored = self._recorder.encoder.as_stored("run.step", self._subject, data)
            return self._following.meet(data | stored, skippable=skippable)
        except Exception as error:
            why = error.headline if isinstance(error, Diverged) else str(error)  # the rest quotes inputs
            self._record("run.step", data | {"status": "skipped", "not_run": why}, private)
            raise

    def _exhausted(self, data: dict[str, Any]) -> BoundExceeded | None:
        if not (self._guard.spent or self._guard.allowances):
            return None
        with self._recorder.lock:
            return self._guard.exhausted(data)

    def _spend(self, data: dict[str, Any]) -> None:
        with self._recorder.lock:
            self._guard.spend(data)

    def _admit(self, data: dict[str, Any], private: Sequence[str]) -> Recorded:
        with self._recorder.lock:
            breach = None if data["status"] in NOT_RUN else self._guard.admit(data)
            if breach:
                self._skip(data, private, breach)
            if not self._recorder.knows_settings and ("model" in data or data["kind"] == "model"):
                data["flagged"] = [Flag.SETTINGS_UNKNOWN.value]
            return self._record("run.step", data, private, wait="only_if_approved" in data)

    def _lose_race(self, data: dict[str, Any]) -> None:
        """The ledger has refused to let an approved call begin."""
        with self._recorder.lock:
            self._guard.give_back(data)

    def _skip(self, data: dict[str, Any], private: Sequence[str], why: Exception) -> NoReturn:
        self._record("run.step", data | {"status": "skipped", "not_run": str(why)}, private)
        self._refuse(why)

    def _refuse(self, why: Exception) -> NoReturn:
        if spent := self._guard.spent:
            self._cancellation.refused(spent)
        raise why

    def _record(
        self, type: str, data: dict[str, Any], private: Sequence[str] = (), *, wait: bool = False
    ) -> Recorded:
        self._last_event = time.time()
        named = private_fields(data, [*private, *self._private]) if private or self._private else None
        return self._put(type, data, named or None, self._marks, wait=wait)

    def _put(
        self, type: str, data: dict[str, Any], private: list[str] | None, marks: str, *, wait: bool = False
    ) -> Recorded:
        recorded = self._recorder.put(
            type, self._subject, data, private, wait=wait or self._recorder.strict, marks=marks
        )
        if recorded is not TAKEN:
            with self._recorder.lock:
                while self._unanswered and self._unanswered[0]._is_settled:
                    self._unanswered.popleft()
                self._unanswered.append(recorded)
        return recorded
