"""A run as the code inside it sees it: its place among runs, its cancellation, and its end."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self

from attestream.approvals import ApprovalRecord, Requests
from attestream.arguments import report_data
from attestream.budgets import Guard, Meter
from attestream.context import RUN_HEADER, Reference, Scope, leave, scope, scopes
from attestream.delivery.critical import uninterrupted
from attestream.delivery.recorder import TAKEN, Recorded
from attestream.endings import Cancellation, failure_data, is_clean_exit
from attestream.rerunning.current import RERUN_VARIABLE, is_beside_a_rerun
from attestream.rerunning.overlaps import Overlaps
from attestream.steps import Steps, unless_failing
from attestream.transport.link import is_refusal
from attestream.transport.settings import RUN_VARIABLE
from attestream_contracts.capture import text
from attestream_contracts.errors import Code
from attestream_contracts.runs import events, reuse
from attestream_contracts.runs.events import CancelRequest, Carried, RunStarted


class Run(Steps):
    """Use it with `with` or `async with`, from any thread. A `Ledger` makes it."""

    contract: dict[str, Any]
    """The fields of its start, with those that it inherited."""
    inherited: tuple[str, ...] = ()
    overridden: tuple[str, ...] = ()
    carried: tuple[Carried, ...] = ()
    """For a continuation: how the runs before it ended, its parent last."""
    approvals: Sequence[ApprovalRecord] = ()
    """For a run that was resumed: its requests for approval as they stood then, oldest first."""
    _is_resumed = False

    def __init__(self, keeper: object, meter: Meter, at: Reference, terms: RunStarted | None) -> None:
        """Without `terms`, the run is another process's, which keeps it alive and ends it."""
        self._id, self._subject, self._private = at.id, f"run/{at.id}", at.private
        self._marks = at.mark and reuse.RUN + at.mark
        self._id_may_be_taken = bool(terms and at.mark)
        self._meter = meter
        self._keeper = keeper  # the sender retires once nothing refers to this
        self._recorder = recorder = meter.recorder
        self._reference, self._guard = at, Guard(meter, at.id, terms or RunStarted())
        self._owner = recorder.pid if terms else None
        self._lease_s = (terms.lease_s or events.DEFAULT_LEASE_S) if terms else None
        self._last_event = time.time()
        self._stopped = False
        self._cancellation = Cancellation(
            at.id, partial(recorder.put, "run.cancel_requested", self._subject, marks=self._marks)
        )
        self._finished: dict[str, Any] | None = None
        self._result: object = None
        """What a decorated function returned."""
        self._scope: Scope | None = None
        self._unanswered = deque()
        self._resting = set()
        self._overlaps = Overlaps()
        self._requests = Requests()
        recorder.watch(self)
        if terms and at.mark:
            recorder.marked[at.mark] = self

    def __repr__(self) -> str:
        return f"<Run {self._id!r}>"

    @property
    def id(self) -> str:
        """One that you chose may be an earlier run's, so the first look waits briefly for the ledger."""
        if self._id_may_be_taken:
            if self._recorder.is_sending() and (question := self._meter.asking_for_receipts()):
                question.wait()
            self._id_may_be_taken = False
        return self._id

    @property
    def headers(self) -> dict[str, str]:
        """Add these to a request, and the runs that its handler opens become children of this one."""
        return {RUN_HEADER: self._header()}

    @property
    def env(self) -> dict[str, str]:
        """The same, for the environment of a subprocess."""
        variables = {RUN_VARIABLE: self._header(), "ATTESTREAM_NAMESPACE": self._reference.namespace}
        return variables | {RERUN_VARIABLE: ""} if self._following or is_beside_a_rerun() else variables

    def _header(self) -> str:
        if self._following:  # the other side has no record to answer from
            self._following.script.require("headers", "handing the run on to another process")
        with self._recorder.lock:
            return str(self._reference._replace(bounds=self._guard.handed_on()))

    @property
    def cancelled(self) -> bool:
        """Whether the run was asked to stop. Once it has said so, the block ends as `user_cancelled`."""
        if not self._stopped:
            self._recorder.listen()
        return self._cancellation.notice() or self._cancellation.requested

    def finish(
        self, summary: object = None, *, result: object = None, missing: Sequence[str] = ()
    ) -> Recorded:
        """Claim that the work is complete. In a block, that holds only if the block ends normally."""
        report = report_data("complete", summary, result, missing)
        if self._scope is None or self._owner is None:
            return self._recorder.waited(self._stop(self._normal_end(report)))
        self._finished, self._cancellation.too_late = report, True
        return TAKEN

    def stop(
        self,
        reason: str,
        summary: object = None,
        *,
        claim: str | None = None,
        result: object = None,
        missing: Sequence[str] = (),
    ) -> Recorded:
        """End the run now, whatever happens next. After a spent budget it is never `completed`."""
        report = report_data(claim, summary, result, missing)
        data = {"reason": text(reason), **report}
        if data["reason"] == "completed" and self._guard.spent:
            data = self._normal_end(report)
        return self._recorder.waited(self._stop(data))

    def __enter__(self) -> Self:
        with self._entering():
            for recorded in list(self._unanswered):
                recorded._wait()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._leaving(error):
            if question := self._guard.last_question():
                question.wait()
            for recorded in list(self._unanswered):
                recorded._wait()

    async def __aenter__(self) -> Self:
        with self._entering():
            for recorded in list(self._unanswered):
                await recorded
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        with self._leaving(error):
            if question := self._guard.last_question():
                await question.wait_async()
            for recorded in list(self._unanswered):
                await recorded

    def _entering(self) -> AbstractContextManager[None]:
        self._scope = Scope(self._reference, scope.get(), self)
        scope.set(self._scope)
        self._cancellation.bind_task()
        return self._ended_unless_it_starts()

    @contextmanager
    def _ended_unless_it_starts(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if is_refusal(error):
                self._owner = None  # the start was refused, so a run with this id is someone else's
            raise self._leave(error) or error from None

    @contextmanager
    def _leaving(self, error: BaseException | None) -> Iterator[None]:
        replacement = self._leave(error)
        with unless_failing(error):
            yield
        if replacement:
            raise replacement from error

    def _leave(self, error: BaseException | None) -> Exception | None:
        """End the block, and give the exception to raise in the place of `error`, if any.

        It does not stop a run that it is attached to, or that a fork has inherited.
        """
        if self._scope:
            leave(self._scope, dropped=isinstance(error, GeneratorExit))
        replacement = self._cancellation.release_task(error)
        if self._frameworks:
            self._frameworks.end_calls(replacement or error)
        if self._owner != self._recorder.pid or self._stays_waiting(replacement or error):
            self._close()
            self._hand_over()
        elif error is None or is_clean_exit(error):
            self._stop(self._normal_end(report_data(None, None, self._result, ()) | (self._finished or {})))
        else:
            self._stop(self._failure(replacement or error))
        return replacement

    def _stays_waiting(self, error: BaseException | None) -> bool:
        """A run that waits for a person outlives its process, unless it fails or is ended on purpose."""
        if not self._requests.awaited or self._finished or self._cancellation.requested:
            return False
        return (
            error is None
            or is_clean_exit(error)
            or self._failure(error)["reason"] in ("awaiting_input", "unknown")
        )

    def _lose_race(self, data: dict[str, Any]) -> None:
        super()._lose_race(data)
        if self._is_resumed:  # so has another process, which is the one to end it
            self._owner = self._lease_s = None

    def _normal_end(self, report: dict[str, Any]) -> dict[str, Any]:
        if self._cancellation.noticed:
            return {"reason": "user_cancelled", **report}
        if spent := self._guard.spent:
            return {"reason": spent.stop_reason, "summary": str(spent), **report}
        data = {"reason": "completed", **report}
        return self._frameworks.amend(data, None) if self._frameworks else data

    def _failure(self, error: BaseException) -> dict[str, Any]:
        """What goes wrong after a budget is spent follows from that."""
        data, spent = failure_data(error), self._guard.spent
        if data["reason"] == "unknown":
            data |= self._cancellation.explain(error)
        if spent and data["reason"] in ("error", "unknown"):
            data |= {"reason": spent.stop_reason, "summary": f"{spent}; then {data['summary']}"}
        return self._frameworks.amend(data, error) if self._frameworks else data

    def _stop(self, data: dict[str, Any]) -> Recorded:
        with uninterrupted(), self._recorder.lock:  # a SIGTERM must find it either open or with its stop
            if self._stopped:
                return TAKEN
            self._close()
            if self._following:
                data = self._following.ending(data)
            recorded, handed_over = self._record("run.stopped", data), self._hand_over()
            return handed_over if recorded is TAKEN else recorded

    def _hand_over(self) -> Recorded:
        """The end of a run that has none around it may be the last code that a host lets run."""
        around = self._cancellation._parent
        handed_over = TAKEN if around and not around.too_late else self._recorder.hand_over_if_due()
        if handed_over is not TAKEN:
            self._unanswered.append(handed_over)
        return handed_over

    def _expect_another_stop(self) -> None:
        """Another process may stop the run first. The refusal of our own stop is then no error."""
        self._recorder.expected_refusals.add((self._subject, Code.RUN_ALREADY_STOPPED))

    def _close(self) -> None:
        with self._recorder.lock:
            for call in list(self._resting):
                call._close(GeneratorExit())
            self._stopped, self._lease_s = True, None
            self._recorder.unwatch(self)
            self._cancellation.end()

    def _abandon(self, reason: str, summary: str) -> None:
        if reason == "unknown" and self._stays_waiting(None):
            self._close()
        elif self._owner == self._recorder.pid:
            asked = reason == "unknown" and self._cancellation.requested
            self._stop({"reason": "user_cancelled" if asked else reason, "summary": summary})

    def _keep_alive(self) -> None:
        with self._recorder.lock:
            if self._lease_s:
                self._last_event = time.time()
                self._recorder.put("run.alive", self._subject, {}, marks=self._marks)

    def _on_cancel(self, request: CancelRequest | None = None) -> None:
        self._cancellation.request(request)

    def _rename(self, run_id: str) -> None:
        """Its id was taken. Its events still name that id, or they could overtake those being sent again."""
        self._id = self._cancellation._run_id = run_id
        self._guard.rename(run_id)
        self._reference = self._reference._replace(id=run_id)

    def _after_fork(self) -> None:
        """The parent keeps the run alive, and gets the receipts that it was waiting for."""
        self._lease_s = None
        self._unanswered.clear()
        self._resting.clear()


def current_run() -> Run | None:
    """The run whose block, in this process, the calling code is in."""
    current = next(scopes(), None)
    return current.run if current and isinstance(current.run, Run) else None
