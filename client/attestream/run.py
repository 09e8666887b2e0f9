"""A run as the code inside it sees it: its steps, its cancellation, and its end."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NoReturn, Self

from attestream import arguments
from attestream.arguments import Private, private_fields, private_names, report_data, step_data, usage_data
from attestream.budgets import Guard, Meter
from attestream.context import RUN_HEADER, Reference, Scope, leave, scope, scopes
from attestream.delivery.critical import uninterrupted
from attestream.delivery.recorder import TAKEN, Recorded
from attestream.endings import BoundExceeded, Cancellation, RunCancelled, failure_data, is_clean_exit
from attestream.transport.link import is_refusal
from attestream.transport.settings import RUN_VARIABLE
from attestream_contracts.capture import capture, describe_error, text
from attestream_contracts.errors import Refused
from attestream_contracts.log.data import Flag
from attestream_contracts.runs import events, reuse
from attestream_contracts.runs.events import CancelRequest, Carried, RunStarted, StepKind, StepStatus
from attestream_contracts.runs.fold import NOT_RUN

_NOTHING_SUPPRESSED = nullcontext()


def _unless_failing(error: BaseException | None) -> AbstractContextManager[None]:
    """A refusal is logged, and never takes the place of the code's own exception."""
    return _NOTHING_SUPPRESSED if error is None else suppress(Refused)


class Call:
    """Recorded as `attempted` before its body, so that a crash leaves a trace, and updated after it."""

    output: object = None
    usage: object = None
    """A `Usage`, or any provider's usage object or response, as it is."""

    def __init__(self, run: "Run", data: dict[str, Any], private: list[str]) -> None:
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
        with self._entering() as recorded:
            recorded._wait()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with _unless_failing(error):
            self._close(error)._wait()

    async def __aenter__(self) -> Self:
        if "model" in self._data or self._data["kind"] == "model":
            await self._run._recorder.await_settings()
        if question := self._run._guard.question(self._data):
            await question.wait_async()
        with self._entering() as recorded:
            await recorded
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        with _unless_failing(error):
            await self._close(error)

    @contextmanager
    def _entering(self) -> Iterator[Recorded]:
        run, data = self._run, self._data
        self._same_step = {"name": data["name"], "kind": data["kind"], "step_id": run._recorder.next_id()}
        data = {**data, **self._same_step, "status": "attempted"}
        if run._cancellation.notice():
            run._skip(data, self._private, RunCancelled(run.id))
        if refusal := run._exhausted(data):
            run._skip(data, self._private, refusal)
        recorded = run._admit(data, self._private)
        self._began = time.perf_counter()
        try:
            yield recorded
        except BaseException as error:  # a strict ledger's wait can fail while the attempt is on its way
            if not is_refusal(error):
                why = {"status": "skipped", "not_run": describe_error(error)["type"]}
                run._record("run.step", self._same_step | why)
            raise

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
        data: dict[str, Any] = {**self._same_step, "status": "completed"}
        data["elapsed_ms"] = round((time.perf_counter() - self._began) * 1000, 3)
        if was_closed or self._left_early:
            data["left_early"] = self._left_early
        if error is not None and not self._left_early and not is_clean_exit(error):
            data |= {"status": "failed", "error": describe_error(error)}
        elif self._failure is not None:
            data |= {"status": "failed", "error": {"message": capture(self._failure)}}
        data |= arguments.captured(output=self.output)
        if (usage := usage_data(self.usage)) is not None:
            data["usage"] = usage
        if self._run._guard.allowances:
            self._run._spend(self._data | data)
        return self._run._record("run.step", data, self._private)


class Run:
    """Use it with `with` or `async with`, from any thread. A `Ledger` makes it."""

    contract: dict[str, Any]
    """The fields of its start, with those that it inherited."""
    inherited: tuple[str, ...] = ()
    overridden: tuple[str, ...] = ()
    carried: tuple[Carried, ...] = ()
    """For a continuation: how the runs before it ended, its parent last."""

    def __init__(self, keeper: object, meter: Meter, at: Reference, terms: RunStarted | None) -> None:
        """Without `terms`, the run is another process's, which keeps it alive and ends it."""
        self.id, self._subject, self._private = at.id, f"run/{at.id}", at.private
        self._marks = at.mark and reuse.RUN + at.mark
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
        self._unanswered: deque[Recorded] = deque()
        self._resting: set[Call] = set()
        recorder.watch(self)
        if terms and at.mark:
            recorder.marked[at.mark] = self

    def __repr__(self) -> str:
        return f"<Run {self.id!r}>"

    @property
    def headers(self) -> dict[str, str]:
        """Add these to a request, and the runs that its handler opens become children of this one."""
        return {RUN_HEADER: self._header()}

    @property
    def env(self) -> dict[str, str]:
        """The same, for the environment of a subprocess."""
        return {RUN_VARIABLE: self._header(), "ATTESTREAM_NAMESPACE": self._reference.namespace}

    def _header(self) -> str:
        with self._recorder.lock:
            return str(self._reference._replace(bounds=self._guard.handed_on()))

    @property
    def cancelled(self) -> bool:
        """Whether the run was asked to stop. Once it has said so, the block ends as `user_cancelled`."""
        if not self._stopped:
            self._recorder.listen()
        return self._cancellation.notice() or self._cancellation.requested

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
        refusal = self._exhausted(data)
        if self._guard.allowances:
            self._spend(data)
        recorded = self._recorder.waited(self._admit(data, private_names(private) if private else ()))
        if self._cancellation.notice():
            raise RunCancelled(self.id)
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
        """End the run now, for a reason that stands whatever happens next."""
        report = report_data(claim, summary, result, missing)
        return self._recorder.waited(self._stop({"reason": text(reason), **report}))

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
        with _unless_failing(error):
            yield
        if replacement:
            raise replacement from error

    def _leave(self, error: BaseException | None) -> Exception | None:
        """End the block, and give the exception to raise in the place of `error`, if any."""
        if self._scope:
            leave(self._scope, dropped=isinstance(error, GeneratorExit))
        replacement = self._cancellation.release_task(error)
        if self._owner != self._recorder.pid:  # attached to, or inherited by a fork
            self._close()
            self._hand_over()
        elif error is None or is_clean_exit(error):
            self._stop(self._normal_end(report_data(None, None, self._result, ()) | (self._finished or {})))
        else:
            self._stop(self._failure(replacement or error))
        return replacement

    def _normal_end(self, report: dict[str, Any]) -> dict[str, Any]:
        if self._cancellation.noticed:
            return {"reason": "user_cancelled", **report}
        if spent := self._guard.spent:
            return {"reason": spent.stop_reason, "summary": str(spent), **report}
        return {"reason": "completed", **report}

    def _failure(self, error: BaseException) -> dict[str, Any]:
        """What goes wrong after a budget is spent follows from that."""
        data, spent = failure_data(error), self._guard.spent
        if data["reason"] == "unknown":
            data |= self._cancellation.explain(error)
        if spent and data["reason"] in ("error", "unknown"):
            data |= {"reason": spent.stop_reason, "summary": f"{spent}; then {data['summary']}"}
        return data

    def _stop(self, data: dict[str, Any]) -> Recorded:
        with uninterrupted(), self._recorder.lock:  # a SIGTERM must find it either open or with its stop
            if self._stopped:
                return TAKEN
            self._close()
            recorded, handed_over = self._record("run.stopped", data), self._hand_over()
            return handed_over if recorded is TAKEN else recorded

    def _hand_over(self) -> Recorded:
        """The end of a run that has none around it may be the last code that a host lets run."""
        around = self._cancellation._parent
        handed_over = TAKEN if around and not around.too_late else self._recorder.hand_over_if_due()
        if handed_over is not TAKEN:
            self._unanswered.append(handed_over)
        return handed_over

    def _close(self) -> None:
        with self._recorder.lock:
            for call in list(self._resting):
                call._close(GeneratorExit())
            self._stopped, self._lease_s = True, None
            self._recorder.unwatch(self)
            self._cancellation.end()

    def _abandon(self, reason: str, summary: str) -> None:
        if self._owner == self._recorder.pid:
            asked = reason == "unknown" and self._cancellation.requested
            self._stop({"reason": "user_cancelled" if asked else reason, "summary": summary})

    def _keep_alive(self) -> None:
        with self._recorder.lock:
            if self._lease_s:
                self._last_event = time.time()
                self._recorder.put("run.alive", self._subject, {}, marks=self._marks)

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
            return self._record("run.step", data, private)

    def _skip(self, data: dict[str, Any], private: Sequence[str], why: Exception) -> NoReturn:
        self._record("run.step", data | {"status": "skipped", "not_run": str(why)}, private)
        self._refuse(why)

    def _refuse(self, why: Exception) -> NoReturn:
        if spent := self._guard.spent:
            self._cancellation.refused(spent)
        raise why

    def _record(self, type: str, data: dict[str, Any], private: Sequence[str] = ()) -> Recorded:
        self._last_event = time.time()
        named = private_fields(data, [*private, *self._private]) if private or self._private else None
        return self._put(type, data, named or None, self._marks)

    def _put(self, type: str, data: dict[str, Any], private: list[str] | None, marks: str) -> Recorded:
        recorded = self._recorder.put(
            type, self._subject, data, private, wait=self._recorder.strict, marks=marks
        )
        if recorded is not TAKEN:
            with self._recorder.lock:
                while self._unanswered and self._unanswered[0]._is_settled:
                    self._unanswered.popleft()
                self._unanswered.append(recorded)
        return recorded

    def _on_cancel(self, request: CancelRequest | None = None) -> None:
        self._cancellation.request(request)

    def _rename(self, run_id: str) -> None:
        """Its id was taken. Its events still name that id, or they could overtake those being sent again."""
        self.id = self._guard.run_id = self._cancellation._run_id = run_id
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
