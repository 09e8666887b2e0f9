"""One ledger's way to write: single events, and runs that it starts, continues or attaches to."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from operator import attrgetter
from typing import Any, cast
from uuid import uuid4

import msgspec
from msgspec.structs import replace

from attestream import arguments
from attestream.approvals import ApprovalRecord
from attestream.arguments import Private, private_names, private_of_start, start_data
from attestream.budgets import Guard, Meter, bound_exceeded
from attestream.context import Reference, enclosing, parse_reference
from attestream.delivery.critical import uninterrupted
from attestream.delivery.recorder import TAKEN, Recorded, Recorder
from attestream.endings import BoundExceeded
from attestream.rerunning.current import current_script, rerunning
from attestream.rerunning.script import Following, Script
from attestream.run import Run
from attestream.transport.link import ignoring
from attestream.transport.reading import Reader, as_python, collect, get_steps
from attestream.transport.settings import RUN_VARIABLE
from attestream_contracts.api.queries import GetRun, ListApprovals
from attestream_contracts.capture import capture, text
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import decode_fields, encode, raw
from attestream_contracts.log.data import Flag
from attestream_contracts.runs import reuse
from attestream_contracts.runs.contract import (
    Contract,
    contract_of,
    depth_left_for,
    leading_task,
    start_breaches,
)
from attestream_contracts.runs.events import DEFAULT_LEASE_S, RunStarted
from attestream_contracts.runs.fold import NOT_RUN
from attestream_contracts.runs.views import RunView
from attestream_contracts.spans.decide import check_continuable

log = logging.getLogger("attestream")

_START_POLL_S = 0.05
_BOUNDS = ("budget", "tools", "input_mode", "validation_mode")
_destination = attrgetter("home", "url", "nats_url", "namespace")


class RunOptions(arguments.Contract, total=False):
    parent: Run | str | None
    """A run, its id or its header. Left out, it is the current run; None makes a root."""


class Producer:
    """It is also what keeps a sender alive: its `Ledger` and each of its runs refer to it."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.namespace = recorder, recorder.settings.namespace
        self._meter = Meter(recorder)

    def emit(
        self, type: str, subject: str, data: dict[str, Any], private: Sequence[str] = (), time: object = None
    ) -> Recorded:
        recorder, written = self.recorder, None if time is None else text(capture(time))
        if script := rerunning.get():
            if own := _own_run(script, subject):
                recorder, subject = own._recorder, own._subject
            elif not script.allows(type):  # the original has recorded it, and it must not happen twice
                return TAKEN
        return recorder.waited(
            recorder.put(type, subject, data, private or None, wait=recorder.strict, time=written)
        )

    def send(self, type: str, subject: str, data: dict[str, Any]) -> Recorded:
        """For an event whose caller waits for the ledger's verdict."""
        if script := current_script(in_a_run=isinstance(self.enclosing(), Run)):
            if own := _own_run(script, subject):
                return own._recorder.put(type, own._subject, data, wait=True)
            script.require(type, f"recording {type}")
        return self.recorder.put(type, subject, data, wait=True)

    def enclosing(self) -> Run | Reference | None:
        """The nearest run around the caller that is in this ledger."""
        for reference, run in enclosing():
            if isinstance(run, Run):
                if run._recorder is self.recorder or run._following:  # a rerun has every ledger's calls
                    return run
                if _destination(run._recorder.settings) == _destination(self.recorder.settings):
                    return run
            elif reference.namespace == self.namespace:
                return reference
            else:  # a request must not choose the namespace that its handler writes to
                message = "run %s is in namespace %r, not %r, and is ignored"
                log.warning(message, quoted(reference.id), reference.namespace, self.namespace)
        return None

    def _named(self, run: Run | str) -> Run | Reference:
        if isinstance(run, Run):
            return run
        reference = parse_reference(text(run))
        if reference and reference.namespace == self.namespace:
            return reference
        here = self.recorder.runs.get(text(run), [None])[0]
        return here if isinstance(here, Run) else Reference(self.namespace, text(run))

    def start(self, input: object, options: Mapping[str, Any], flag: Flag | None = None) -> Run:
        given = options.get("parent")
        named = None if given is None else self._named(given)
        parent = named if "parent" in options else self.enclosing()
        following = parent._following if isinstance(parent, Run) else None
        if script := following.script if following else current_script(in_a_run=isinstance(parent, Run)):
            return script.block.start(input, options, parent)  # type: ignore[no-any-return]
        return self.begin(input, options, parent, flag)

    def begin(
        self,
        input: object,
        options: Mapping[str, Any],
        parent: Run | Reference | None,
        flag: Flag | None = None,
        following: Following | None = None,
    ) -> Run:
        above = parent._reference if isinstance(parent, Run) else parent
        data = start_data(input, options)
        if following:
            data["rerun_of"] = following.original
        if above:
            data["parent"] = {"run": above.id, "relation": "spawned"}
        contract, fault = _contract(data)
        left = depth_left_for(contract.terms, above.depth_left if above else None)
        guard = Guard(self._meter, _new_id(options), contract.terms)
        if isinstance(parent, Run):
            guard.under(parent._guard)
        elif parent:
            guard.under_remote(parent)
        breach = fault or self._breach(replace(contract, terms=guard.terms), left)
        if breach and breach.bound == Flag.OVER_MAX_DEPTH and isinstance(parent, Run):
            parent._skip({"name": f"spawn {data.get('role', 'a run')}", "kind": "note"}, (), breach)
        private = options.get("private")
        if private is None and above and above.private:
            private = above.private
        reference = self._reference(guard.run_id, options, private)
        reference = reference._replace(depth=above.depth + 1 if above else 0, depth_left=left)
        with uninterrupted(), self.recorder.lock:  # no sign of life, and no stop, may come before the start
            run = Run(self, self._meter, reference, contract.terms)
            run.contract, run._guard, run._following = dict(data), guard, following
            run._requests.wait_s = options.get("approval_wait_s", _wait_of(parent))
            marks = run._marks + (reuse.PARENT + above.mark if above and above.mark else "")
            data |= {"flagged": [flag.value]} if flag else {}
            recorded = run._put("run.started", data, private_of_start(private), marks)
        if isinstance(parent, Run):
            run._cancellation.follow(parent._cancellation)
            if options.get("parent") is None:  # one that is named may be so for want of a context
                parent._overlaps.note_sub_run(run._id)
        with run._ended_unless_it_starts():
            self.recorder.waited(recorded)
        return _stop_on_breach(breach, run)

    def _reference(self, run_id: str, options: Mapping[str, Any], private: Private) -> Reference:
        mark = "" if options.get("id") is None else uuid4().hex[: reuse.MARK_CHARS]
        return Reference(self.namespace, run_id, mark=mark, private=tuple(private_names(private)))

    def continue_run(self, parent: Run | str, input: object, overrides: arguments.Contract) -> Future[Run]:
        arguments.check_keywords(overrides, arguments.Contract)
        if script := current_script(in_a_run=isinstance(self.enclosing(), Run)):
            return script.block.continue_run(parent, input, overrides)  # type: ignore[no-any-return]
        return self.recorder.read(self.continuing(parent, input, overrides))

    def continuing(
        self, parent: Run | str, input: object, options: Mapping[str, Any], following: Following | None = None
    ) -> Callable[[Reader], Awaitable[Run]]:
        data = start_data(input, options) | ({"rerun_of": following.original} if following else {})
        # Only once its events have been sent is a run's id certain.
        return lambda ask: self._continue(
            ask, parent.id if isinstance(parent, Run) else text(parent), data, options, following
        )

    async def _continue(
        self,
        ask: Reader,
        parent: str,
        data: dict[str, Any],
        options: Mapping[str, Any],
        following: Following | None,
    ) -> Run:
        check_continuable(parent)
        before = await ask(GetRun(run=parent))
        if before.state != "stopped":
            rule = "only a run that has stopped can be continued"
            rule += "; take it up with resume" if before.state == "waiting" else ""
            raise Refused(Code.PARENT_NOT_STOPPED, f"run {quoted(parent)} is {before.state}, and {rule}")
        run_id, private = _new_id(options), options.get("private")
        data["parent"] = {"run": parent, "relation": "continues"}
        # It is watched before it starts, so that no cancel request can pass unseen.
        run = Run(self, self._meter, self._reference(run_id, options, private), RunStarted())
        run._requests.wait_s, run._following = options.get("approval_wait_s"), following
        with run._ended_unless_it_starts():
            await self.recorder.put(
                "run.started", run._subject, data, private_of_start(private), wait=True, marks=run._marks
            )
        try:
            contract = self._adopt(run, view := await ask(GetRun(run=run_id)))
        except BaseException as error:  # the start is stored, so even after a refusal the run is ours to stop
            raise run._leave(error) or error from None
        if withheld := view.withheld or ():
            message = "run %s goes on from another producer's, and is not shown: %s"
            log.warning(message, quoted(run_id), quoted(", ".join(withheld), 200))
        if "task" in withheld:
            return _stop_on_breach(self._breach_without_task(contract, view.flags), run)
        return _stop_on_breach(self._breach(contract, None), run)

    def attach(self, run: Run | str | None, private: Private) -> Future[Run]:
        found = self.enclosing() if run is None else self._named(run)
        if found is None:
            message = f"there is no run to attach to; name one, or pass it in the header or in {RUN_VARIABLE}"
            raise Refused(Code.NOT_FOUND, message)
        reference = found._reference if isinstance(found, Run) else found
        if private is not None:
            reference = reference._replace(private=tuple(private_names(private)))
        if own := self._in_rerun(found, "attach"):
            keeper, reference = cast(Producer, own._keeper), reference._replace(id=own._id)
            return keeper.recorder.read(lambda ask: keeper._attach(ask, reference, own._following))
        return self.recorder.read(lambda ask: self._attach(ask, reference, None))

    def _in_rerun(self, named: Run | Reference, method: str) -> Run | None:
        """The run that is meant, if it is a rerun's own. A rerun records into no other until it is live."""
        script = current_script(in_a_run=isinstance(self.enclosing(), Run))
        own: Run | None = script.block.own_run(named) if script else None
        if script and not (own or script.is_live):
            raise script.unskippable(f"{method} would record into a real run")
        return own

    async def _attach(self, ask: Reader, reference: Reference, following: Following | None) -> Run:
        if reference.mark:  # its id may have been taken
            with ignoring(Code.NOT_FOUND):
                substitute = await ask(GetRun(run=reuse.substitute_id(reference.id, reference.mark)))
                reference = reference._replace(id=substitute.id)
        run = Run(self, self._meter, reference, None)
        run._following = following
        try:
            view = await _once_started(ask, reference.id, self.recorder.start_wait_s)
            await self._join(ask, run, view)
            if reference.bounds:  # the ledger may not have seen all that is above the run yet
                run._guard.under_remote(reference)
        except BaseException:
            run._close()
            raise
        return run

    def resume(self, run: Run | str, wait_s: float | None) -> Future[Run]:
        found = self._in_rerun(named := self._named(run), "resume") or named
        reference = found._reference if isinstance(found, Run) else found
        return self.recorder.read(lambda ask: self._resume(ask, reference, wait_s))

    async def _resume(self, ask: Reader, reference: Reference, wait_s: float | None) -> Run:
        run = Run(
            self, self._meter, reference, None
        )  # watched first, so that no cancel request passes unseen
        try:
            view, named = await ask(GetRun(run=reference.id)), f"run {quoted(reference.id)}"
            if view.state == "stopped":
                message = f"{named} has already stopped ({view.stop_reason}); continue it instead"
                raise Refused(Code.RUN_ALREADY_STOPPED, message)
            approvals = await collect(ask, ListApprovals(run=view.id, decided=True), "approvals")
            if not approvals:
                message = f"{named} has asked for no approval that you may see; attach to it instead"
                raise Refused(Code.NOT_FOUND, message)
            await self._join(ask, run, view)
        except BaseException:
            run._close()
            raise
        run.approvals, run._requests.wait_s = as_python(approvals, list[ApprovalRecord]), wait_s
        run._requests.take_up(approvals)
        run._owner, run._is_resumed = self.recorder.pid, True
        run._lease_s = run._guard.terms.lease_s or DEFAULT_LEASE_S
        run._keep_alive()
        return run

    async def _join(self, ask: Reader, run: Run, view: RunView) -> None:
        """What other processes have recorded counts against the budget too."""
        if self._adopt(run, view).terms.budget:
            ran = [step for step in await get_steps(ask, view.id) if step["status"] not in NOT_RUN]
            run._guard.steps, run._guard.tool_calls = len(ran), sum(s["kind"] == "tool" for s in ran)

    def _adopt(self, run: Run, view: RunView) -> Contract:
        """Give a run the contract that the ledger holds for it."""
        contract = contract_of(view.contract, view.attachments)
        run.contract = as_python(view.contract, dict[str, Any])
        run.inherited, run.overridden, run.carried = view.inherited, view.overridden, view.carried
        run._reference = run._reference._replace(depth_left=view.depth_left)
        run._guard = Guard(self._meter, run.id, contract.terms)
        run._guard.adopt(view, shared=run._owner is None)
        run._lease_s = run._lease_s and (contract.terms.lease_s or run._lease_s)
        if view.cancel:
            run._on_cancel(view.cancel)
        return replace(contract, terms=run._guard.terms)

    def _breach(self, contract: Contract, depth_left: int | None) -> BoundExceeded | None:
        breaches = start_breaches(contract, depth_left, self.recorder.namespace_settings)
        return next(filter(None, map(bound_exceeded, breaches)), None)

    def _breach_without_task(self, contract: Contract, flags: Sequence[str]) -> BoundExceeded | None:
        """The run has inherited a task that this producer may not read, so the ledger's flag judges it."""
        breach = self._breach(replace(contract, fields=contract.fields | {"task": raw("")}), None)
        return breach or (
            bound_exceeded(leading_task(contract.terms)) if Flag.LEADING_TASK in flags else None
        )


async def _once_started(ask: Reader, run_id: str, wait_s: float) -> RunView:
    for _ in range(round(wait_s / _START_POLL_S)):
        with ignoring(Code.NOT_FOUND):
            return await ask(GetRun(run=run_id))
        await asyncio.sleep(_START_POLL_S)
    return await ask(GetRun(run=run_id))


def _own_run(script: Script, subject: str) -> Run | None:
    kind, _, run_id = subject.partition("/")
    return script.block.own_run(run_id) if kind == "run" else None


def _wait_of(parent: Run | Reference | None) -> float | None:
    return parent._requests.wait_s if isinstance(parent, Run) else None


def _new_id(options: Mapping[str, Any]) -> str:
    return uuid4().hex if options.get("id") is None else text(options["id"])


def _contract(data: dict[str, Any]) -> tuple[Contract, BoundExceeded | None]:
    """The ledger refuses a malformed start, and says why. Its bounds hold all the same, or nothing runs."""
    fields, fault = decode_fields(encode(data)), None
    with suppress(msgspec.ValidationError):
        return contract_of(fields), None
    for name in list(fields):
        try:
            contract_of({name: fields[name]})
        except msgspec.ValidationError as error:
            del fields[name]
            if name in _BOUNDS:
                message = f"the run's bounds cannot be enforced: {error}"
                fault = BoundExceeded(message, "invalid_bound", "policy_stop")
    return contract_of(fields), fault


def _stop_on_breach(breach: BoundExceeded | None, run: Run) -> Run:
    """A run whose own start is out of bounds is recorded, and stopped, before its block can begin."""
    if breach:
        run._leave(breach)
        raise breach
    return run
