"""What cuts a run short: the stop reason of an exception, and a cancel request on its way into the code."""

import asyncio
import concurrent.futures
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from itertools import pairwise
from traceback import walk_tb
from typing import Any

from attestream import timeouts
from attestream_contracts.capture import describe_error
from attestream_contracts.runs.approvals import Approval
from attestream_contracts.runs.events import CancelRequest
from attestream_contracts.runs.outcome import StopReason


class RunCancelled(Exception):
    """The run was asked to stop. Each later step raises it again."""

    def __init__(self, run_id: str) -> None:
        super().__init__(run_id)
        self.run_id = run_id

    def __str__(self) -> str:
        return f"run {self.run_id!r} was cancelled"


class BoundExceeded(Exception):
    """The run's contract forbids a call, which did not run. Uncaught, it stops the run as `stop_reason`."""

    def __init__(self, message: str, bound: str, stop_reason: StopReason) -> None:
        super().__init__(message, bound, stop_reason)
        self.bound = bound
        """The flag that the ledger would give the breach, such as `over_max_steps`."""
        self.stop_reason = stop_reason

    def __str__(self) -> str:
        return str(self.args[0])


class ApprovalRejected(BoundExceeded):
    """A call was not approved, and did not run. The message says who rejected it and why, for the model."""

    approval: Approval


class ApprovalPending(Exception):
    """Nobody has decided within `approval_wait_s`. The run stays `waiting`, for `resume` to take up."""

    def __init__(self, run_id: str, approval_id: str) -> None:
        super().__init__(run_id, approval_id)
        self.run_id, self.approval_id = run_id, approval_id

    def __str__(self) -> str:
        return f"run {self.run_id!r} waits for the approval {self.approval_id!r}"


_CUT_SHORT = (GeneratorExit, asyncio.CancelledError, concurrent.futures.CancelledError)
_PAUSES = ("langgraph.GraphInterrupt", "pydantic_ai.ApprovalRequired", "pydantic_ai.CallDeferred")


def _is_any(error: BaseException, names: Container[str]) -> bool:
    """By package and class, so that no framework has to be imported."""
    return any(
        f"{kind.__module__.partition('.')[0]}.{kind.__name__}" in names for kind in type(error).__mro__
    )


def is_pause(error: BaseException | None) -> bool:
    """It is raised to wait for input, and the same code runs again once that has come."""
    return error is not None and (isinstance(error, ApprovalPending) or _is_any(error, _PAUSES))


def reason_for(error: BaseException) -> StopReason:
    if isinstance(error, RunCancelled | KeyboardInterrupt):
        return "user_cancelled"
    if isinstance(error, _CUT_SHORT) or is_signalled_exit(error):
        return "unknown"  # it does not say who wanted that, or why
    if isinstance(error, BoundExceeded):
        return error.stop_reason
    if isinstance(error, ApprovalPending):
        return "awaiting_input"
    if isinstance(error, BaseExceptionGroup):
        reasons = set(map(reason_for, error.exceptions))
        return reasons.pop() if len(reasons) == 1 else "error"
    # Few libraries derive their timeouts from TimeoutError, but all of them use the word.
    return "timed_out" if any("Timeout" in kind.__name__ for kind in type(error).__mro__) else "error"


def is_clean_exit(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code in (None, 0) and not is_signalled_exit(error)
    return error is None or _is_any(error, ("langgraph.ParentCommand",))  # a handoff


def is_signalled_exit(error: BaseException) -> bool:
    """`sys.exit(0)` in a signal handler cuts the work short. Only a handler is handed the frame above it."""
    if not isinstance(error, SystemExit):
        return False
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    for above, frame in pairwise(frames):
        for value in list(frame.f_locals.values()):
            if any(item is above for item in (value if type(value) is tuple else (value,))):
                return True
    return False


def type_of(error: BaseException) -> str:
    """Sent beside the error, whose message may be private. A group of one kind is named by that kind."""
    kinds = set(map(type_of, error.exceptions)) if isinstance(error, BaseExceptionGroup) else set()
    return kinds.pop() if len(kinds) == 1 else type(error).__name__


def failure_data(error: BaseException) -> dict[str, Any]:
    if is_pause(error):
        summary = str(error) if isinstance(error, ApprovalPending) else "Its framework paused it for input."
        return {"reason": "awaiting_input", "summary": summary}
    described = describe_error(error)
    summary = f"{described['type']}: {described['message']}".removesuffix(": ")
    if isinstance(error, GeneratorExit):
        summary = "The generator was closed before its end."
    elif isinstance(error, asyncio.CancelledError) and not error.args:
        summary = "The run's task was cancelled."
    elif is_signalled_exit(error):
        summary = "A signal's handler ended the process."
    report = {"summary": summary, "result": {"error": described}, "error_type": type_of(error)}
    return {"reason": reason_for(error), **report}


def _current_task() -> asyncio.Task[Any] | None:
    try:
        return asyncio.current_task()
    except RuntimeError:  # no event loop is running
        return None


class Cancellation:
    def __init__(self, run_id: str, record_request: Callable[[dict[str, Any]], object]) -> None:
        self._run_id, self._record_request = run_id, record_request
        self._passed_on: dict[str, Any] = {}
        """The copy of the request for its descendants, as the supervisor would write it."""
        self.requested = False
        self._cause: dict[str, Any] = {"reason": "user_cancelled"}
        self.noticed = False
        """The code has been told, so a normal end of its block is no longer a completion."""
        self.too_late = False
        """The run has finished or stopped."""
        self._children: set[Cancellation] = set()
        self._parent: Cancellation | None = None
        self._task: asyncio.Task[Any] | None = None
        self._timeouts: list[asyncio.Timeout] | None = []
        """Those around the run, in its task. None until the task has paused, and can be looked at."""
        self._cancels_before = 0
        self._task_cancelled = self._task_knows = False
        self._spent: BoundExceeded | None = None

    def request(self, request: CancelRequest | None = None) -> None:
        """From any thread. Children in this process hear of it at once, and not by way of the ledger."""
        fields = {name: getattr(request, name, None) for name in ("by", "via", "reason", "origin")}
        self._spread({"origin": self._run_id} | {name: value for name, value in fields.items() if value})

    def wind_down(self, error: asyncio.CancelledError) -> None:
        """The run's task was cancelled, and a thread of it can be told only as it would be of a request."""
        self._cause = self.explain(error)
        self.request()

    def _inherit(self, data: dict[str, Any]) -> None:
        if not self.requested:
            if not self.too_late:
                self._record_request(dict(data))  # before the code can stop, so that its stop says who asked
            self._spread(data)

    def _spread(self, data: dict[str, Any]) -> None:
        if not self.requested:
            self._passed_on, self.requested = data, True
            for child in list(self._children):  # first, because cancelling this task may end them
                child._inherit(data)
            self._interrupt()

    def follow(self, parent: "Cancellation") -> None:
        self._parent = parent
        parent._children.add(self)
        if parent.requested:
            self._inherit(parent._passed_on)

    def end(self) -> None:
        self.too_late = True
        ended = self
        while ended._parent and ended.too_late and not ended._children:
            ended._parent._children.discard(ended)
            ended = ended._parent

    def notice(self) -> bool:
        """Whether the code must stop now."""
        must_stop = self.requested and not self.too_late
        if must_stop:
            self.noticed = True
            self._task_knows |= self._task is not None and self._task is _current_task()
        return must_stop

    def refused(self, spent: BoundExceeded) -> None:
        """A spent budget has refused a call. If another task swallows that and calls again, interrupt."""
        if (task := self._task) and task is not _current_task():
            # The calls that began together with this one are refused before the loop gets to this.
            then = self._cancel_task if self._spent else partial(setattr, self, "_spent", spent)
            with suppress(RuntimeError):  # its loop has closed
                task.get_loop().call_soon_threadsafe(then)

    def bind_task(self) -> None:
        self._task = _current_task()
        self._cancels_before = self._task.cancelling() if self._task else 0
        if self._task and self._timeouts is not None:
            self._timeouts = None
            self._task.get_loop().call_soon(self._note_timeouts)
        if self.requested:
            self._interrupt()

    def _note_timeouts(self) -> None:
        self._timeouts = timeouts.timeouts_around(self._task) if self._task else []

    def explain(self, error: BaseException) -> dict[str, Any]:
        """Why the run's code was cut short, as fields of its stop. Empty where that cannot be known."""
        if self.requested:
            return self._cause
        if isinstance(error, asyncio.CancelledError) and (task := _current_task()):
            # anyio says it in the message.
            if timeouts.is_timing_out(task, self._timeouts or []) or "deadline exceeded" in str(error):
                return {"reason": "timed_out", "summary": "A timeout around the run expired."}
            if timeouts.is_interrupted():
                return {"reason": "user_cancelled", "summary": "The process was interrupted."}
        return {}

    def release_task(self, error: BaseException | None) -> Exception | None:
        """The request was for the run, not for the task around it, which goes on with `RunCancelled`."""
        task, self._task = self._task, None
        if task is None or not self._task_cancelled:
            return None
        self._task_cancelled = False
        only_ours = task.uncancel() <= self._cancels_before
        if not (only_ours and isinstance(error, asyncio.CancelledError)):
            return None
        return RunCancelled(self._run_id) if self.noticed else self._spent

    def _interrupt(self) -> None:
        if task := self._task:
            with suppress(RuntimeError):  # its loop has closed
                task.get_loop().call_soon_threadsafe(self._cancel_task)

    def _cancel_task(self) -> None:
        # Once, and not if the task already knows: its cleanup may need to await.
        if self._task and not self._task_knows and (self.notice() or self._spent):
            self._task_cancelled = self._task_knows = True
            self._task.cancel(f"run {self._run_id!r} was cancelled")
