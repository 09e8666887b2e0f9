"""What frameworks are doing in one run: their open calls, their pauses, and what that means for its end."""

import re
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from attestream.delivery.recorder import TAKEN, Recorded
from attestream.endings import RunCancelled
from attestream.run import Run
from attestream.steps import Call
from attestream_contracts.capture import capture, text
from attestream_contracts.jsontext import encode
from attestream_contracts.masking import mask
from attestream_contracts.messages.message import Message, written_out
from attestream_contracts.messages.reading import Side, messages_in
from attestream_contracts.runs.outcome import StopReason
from attestream_contracts.spans.conventions.endings import ending_of_class, ending_of_finish_reason

_INCOMPLETE = re.compile(r"(?:IncompleteDetails\(|terminated with finish_)reason='(\w+)'")
"""The OpenAI Agents SDK says only in an error's message why a response was cut short."""


def reason_of_finish(finish_reason: str) -> StopReason | None:
    """For a reply that the model did not get to the end of."""
    ending = ending_of_finish_reason(finish_reason)
    return ending if ending in ("budget_exhausted", "policy_stop", "timed_out", "error") else None


def reason_of(error: BaseException) -> StopReason | None:
    """For a framework's own limits and guardrails, which are no faults."""
    if incomplete := _INCOMPLETE.search(text(error)):
        return reason_of_finish(incomplete[1])
    for kind in type(error).__mro__:
        if (ending := ending_of_class(kind.__name__)) in ("budget_exhausted", "policy_stop"):
            return ending
    return None


def is_cancelled(run: Run) -> bool:
    """Also once the run has stopped for it: an agent in another thread outlives the block."""
    return run._cancellation.notice() or run._cancellation.noticed


def messages_of(value: object, side: Side) -> list[Message]:
    return list(map(_without_secrets_in_text, messages_in(capture(value), side)))


def _without_secrets_in_text(message: Message) -> Message:
    """Its text repeats its data, but may lack the keys by which a secret is known."""
    if message.data is None or (masked := mask(message.data)) == message.data:
        return message
    return replace(message, text=message.text.replace(written_out(message.data), written_out(masked)))


def as_data(messages: object) -> Any:
    return msgspec.json.decode(encode(messages))


class FrameworkCall(Call):
    """A framework may never say that it has ended, or say so after its run has. It ends once."""

    _is_a_frameworks = True

    def __init__(self, activity: "Activity", data: dict[str, Any], owner: object) -> None:
        super().__init__(activity.run, data, [])
        self._activity, self.owner = activity, owner

    def skippable(self) -> Self:
        """The integration promises to give a rerun's `_answer` in place of running the call."""
        self._is_skippable = True
        return self

    def put_off(self) -> None:
        """When it is made again, it is the same step."""
        self._is_put_off = True
        self._activity.put_off[_identity(self._data)] = self._data["step_id"]

    def end(self, error: BaseException | None = None) -> None:
        self.__exit__(None, error, None)

    def _entering(self) -> AbstractContextManager[Recorded]:  # type: ignore[override]
        if (run := self._activity.run)._stopped and is_cancelled(run):
            raise RunCancelled(run.id)
        return super()._entering()

    def _opened(self) -> None:
        super()._opened()
        self._activity.open_calls[self] = None

    def _close(self, error: BaseException | None) -> Recorded:
        with self._run._recorder.lock:
            if self not in self._activity.open_calls:
                return TAKEN
            del self._activity.open_calls[self]
            return super()._close(error)


def _identity(step: Mapping[str, Any]) -> tuple[str, str | None]:
    return step["name"], step.get("tool_call_id")


def _shared_arguments(one: Mapping[str, Any], other: Mapping[str, Any]) -> int:
    """A framework adds defaults and a context to those that the model gave."""
    match one.get("input"), other.get("input"):
        case dict(given), dict(received):
            return sum(value == received.get(name) for name, value in given.items())
    return 0


class Activity:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.open_calls: dict[FrameworkCall, None] = {}
        self.put_off: dict[tuple[str, str | None], str] = {}
        """The step of each call that paused, which the call takes up when it is made again."""
        self.pauses: dict[Hashable, str] = {}
        """What each agent that has not been resumed is waiting for."""
        self.cut_short: dict[str, str] = {}
        """The reason and summary, if the last agent to end did not get to the end of its answer."""

    @classmethod
    def of(cls, run: Run) -> "Activity":
        with run._recorder.lock:
            if not isinstance(run._frameworks, cls):
                run._frameworks = cls(run)
            return run._frameworks

    def call(self, data: dict[str, Any], owner: object) -> FrameworkCall:
        step_id = self.put_off.pop(_identity(data), None) or self.run._recorder.next_id()
        return FrameworkCall(self, data | {"step_id": step_id}, owner)

    def has_begun(self, step: dict[str, Any]) -> bool:
        return bool(self._open_tools(step))

    def _open_tools(self, step: dict[str, Any]) -> list[FrameworkCall]:
        named = [call for call in list(self.open_calls) if call._data["name"] == step["name"]]
        return [call for call in named if call._data["kind"] == step["kind"] == "tool"]

    def hand_over(self, step: dict[str, Any]) -> str | None:
        """A framework's tool that is also decorated is one call, which the decorator takes over."""
        with self.run._recorder.lock:
            if not (tools := self._open_tools(step)):
                return None
            call = max(tools, key=lambda each: _shared_arguments(each._data, step))  # of parallel calls
            del self.open_calls[call]
            self.run._guard.give_back(call._data)
            return str(call._data["step_id"])

    def end_calls(self, error: BaseException | None, owner: object = None) -> None:
        for call in [each for each in list(self.open_calls) if owner in (None, each.owner)]:
            call.fail("It was still under way when its agent ended.")
            call._close(None if isinstance(error, GeneratorExit) else error)

    def amend(self, stop: dict[str, Any], error: BaseException | None) -> dict[str, Any]:
        if error is not None and stop["reason"] == "error":
            return stop | {"reason": reason_of(error) or "error"}
        if stop["reason"] != "completed":
            return stop
        if self.pauses:
            return {"summary": "\n".join(self.pauses.values())} | stop | {"reason": "awaiting_input"}
        return self.cut_short | stop | {"reason": self.cut_short.get("reason", "completed")}
