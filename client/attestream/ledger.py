"""`Ledger` and `AsyncLedger`. They record alike, and differ only in how they wait."""

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, wait
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Self, Unpack, overload
from uuid import uuid4

from attestream.approvals import ApprovalRecord, get_approvals
from attestream.arguments import Contract, Private, check_keywords, names, texts
from attestream.decorators import FunctionT, Invocation, decorator
from attestream.delivery.recorder import Encoder, Recorded, Recorder, Redact, Stats
from attestream.delivery.sender import Sender
from attestream.handles import AsyncKnowledge, AsyncTracking, Knowledge, Tracking
from attestream.producer import Producer, RunOptions
from attestream.rerun import Original, Rerun, RerunOptions
from attestream.rerunning.current import current_script
from attestream.run import Run
from attestream.steps import Call
from attestream.transport import reading
from attestream.transport.reading import RunFilters, RunRecord
from attestream.transport.replay import Entry, Replay, ReplayOptions
from attestream.transport.settings import Settings
from attestream.waiting import Awaited, Blocking, PendingRun, waits
from attestream_contracts.api.queries import GetLineage, GetPolicyHistory, GetProfile, GetTrajectory
from attestream_contracts.capture import capture, text
from attestream_contracts.log.data import Flag
from attestream_contracts.log.subjects import check_namespace
from attestream_contracts.profiles.decide import DEFAULT_PROFILE
from attestream_contracts.profiles.views import AxisChange, PolicyChange, ProfileState
from attestream_contracts.runs.views import Lineage

FLUSH_TIMEOUT_S = 10.0
_FLUSH_GRACE_S = 0.5
"""The sender keeps to the timeout itself, unless a hook or the disk is holding it up."""


class Recording:
    """All that `Ledger` and `AsyncLedger` share."""

    _recorder_type: ClassVar[type[Recorder]] = Sender

    def __init__(
        self,
        *,
        namespace: str | None = None,
        home: str | Path | None = None,
        url: str | None = None,
        token: str | None = None,
        ca_file: str | Path | None = None,
        nats_url: str | None = None,
        nats_credentials: str | Path | None = None,
        nats_ca: str | Path | None = None,
        source: str = "attestream-sdk",
        strict: bool = False,
        mask: bool = True,
        redact: Redact | None = None,
        spool_bytes: int | None = None,
        handle_sigterm: bool = True,
    ) -> None:
        """Never waits for the broker. What is not given comes from the `ATTESTREAM_*` variables."""
        url = "" if nats_url and url is None else url  # an argument outranks ATTESTREAM_URL
        given: dict[str, Any] = {"namespace": namespace, "home": home, "spool_bytes": spool_bytes}
        given |= {"url": url, "token": token, "ca_file": ca_file}
        given |= {"nats_url": nats_url, "nats_credentials": nats_credentials, "nats_ca": nats_ca}
        settings = Settings(**{name: value for name, value in given.items() if value is not None})
        self.namespace = check_namespace(settings.namespace)
        encoder, blocking = Encoder(source, mask, redact), isinstance(self, Blocking)
        self._recorder = self._recorder_type(settings, encoder, strict, blocking, handle_sigterm)
        self._producer = Producer(self._recorder)
        weakref.finalize(self._producer, self._recorder.retire).atexit = False
        self._arguments = given | {"namespace": self.namespace, "url": url if url == "" else settings.url}
        self._arguments |= {"source": source, "strict": strict, "mask": mask, "redact": redact}
        self._arguments |= {"handle_sigterm": handle_sigterm}
        self._key = uuid4().hex

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process makes a ledger from the same arguments, once. In this one, a copy is itself."""
        _pickled[self._key] = self
        return _unpickle, (type(self), self._key, self._arguments)

    @property
    def stats(self) -> Stats:
        return self._recorder.stats()

    def run(self, input: object = None, **options: Unpack[RunOptions]) -> Run:
        """Start a run: a spawned child of the current one, if there is one."""
        check_keywords(options, RunOptions)
        return self._producer.start(input, options)

    def rerun(self, original: Original, **options: Unpack[RerunOptions]) -> Rerun:
        """A block whose model and tool calls are answered from a run's record, or from an evidence file's."""
        check_keywords(options, RerunOptions)
        return Rerun(self._producer, original, options)

    def change_axis(
        self,
        axis: str,
        new_value: object,
        *,
        reason: str,
        old_value: object = None,
        profile: str = DEFAULT_PROFILE,
        recorder: str | None = None,
        evidence_refs: Collection[str] = (),
        time: datetime | str | None = None,
    ) -> Recorded:
        """Record that an axis of a profile has a new value. `time` backfills an earlier change."""
        data = texts(axis_name=axis, old_value=old_value, new_value=new_value, reason=reason)
        data |= texts(recorder=recorder)
        return self._change("profile.axis_changed", profile, data, evidence_refs, time)

    def change_policy(
        self,
        policy: str,
        section: str,
        new_content: str,
        *,
        reason: str,
        old_content: str | None = None,
        profile: str = DEFAULT_PROFILE,
        recorder: str | None = None,
        evidence_refs: Collection[str] = (),
        time: datetime | str | None = None,
    ) -> Recorded:
        """Record that a section of a profile's policy has a new text. An empty one deletes it."""
        data = texts(file_name=policy, section=section, new_content=new_content, reason=reason)
        data |= texts(old_content=old_content, recorder=recorder)
        return self._change("profile.policy_changed", profile, data, evidence_refs, time)

    def _change(self, type: str, profile: str, data: dict[str, Any], refs: object, time: object) -> Recorded:
        data |= {"evidence_refs": names(refs)} if refs else {}
        return self._producer.emit(type, f"profile/{text(profile)}", data, time=time)

    def cancel(self, run_id: str, *, by: str | None = None, reason: str | None = None) -> Recorded:
        """Ask a run, and every run that it has spawned, to stop."""
        data = texts(by=by, via="sdk", reason=reason)
        return self._producer.emit("run.cancel_requested", f"run/{text(run_id)}", data)

    @waits
    def approve(
        self, run_id: str, approval_id: str, *, by: str | None = None, reason: str | None = None
    ) -> Recorded:
        """Let a call run once, with the arguments that it asked with. Raises `Refused` if it is too late."""
        return self._decide(run_id, texts(approval_id=approval_id, decision="approve", by=by, reason=reason))

    @waits
    def reject(
        self, run_id: str, approval_id: str, *, by: str | None = None, reason: str | None = None
    ) -> Recorded:
        """Keep a call from running. Its agent is told the reason."""
        return self._decide(run_id, texts(approval_id=approval_id, decision="reject", by=by, reason=reason))

    @waits
    def annotate(
        self,
        run_id: str,
        note: str | None = None,
        *,
        score: float | None = None,
        name: str | None = None,
        labels: Mapping[str, object] | None = None,
        by: str | None = None,
    ) -> Recorded:
        """Add a note, a score or labels to a run, also after its stop. Raises `Refused` if there is none."""
        data = texts(note=note, name=name, by=by)
        data |= {} if score is None else {"score": float(score)}
        data |= {"labels": {text(key): text(value) for key, value in labels.items()}} if labels else {}
        return self._producer.send("run.annotated", f"run/{text(run_id)}", data)

    def _decide(self, run_id: str, data: dict[str, Any]) -> Recorded:
        return self._producer.send("run.approval_decided", f"run/{text(run_id)}", data)

    def emit(
        self, type: str, subject: str, data: object = None, *, private: Collection[str] = ()
    ) -> Recorded:
        """Record any event, such as one of your own whose type begins with `x.`."""
        value = {} if data is None else capture(data)
        fields = value if isinstance(value, dict) else {"value": value}
        return self._producer.emit(text(type), text(subject), fields, names(private))

    @overload
    def agent(self, function: FunctionT, /) -> FunctionT: ...
    @overload
    def agent(self, /, **options: Unpack[RunOptions]) -> Callable[[FunctionT], FunctionT]: ...
    def agent(self, function: Any = None, /, **options: Any) -> Any:
        """Decorate a function so that each call is a run. Its role is the function's name, unless given."""
        check_keywords(options, RunOptions)
        return decorator(
            function, lambda name, given: Invocation(self._producer.start(given, {"role": name, **options}))
        )

    @overload
    def tool(self, function: FunctionT, /) -> FunctionT: ...
    @overload
    def tool(
        self, name: str | None = None, /, *, mutates: bool = False, private: Private = None
    ) -> Callable[[FunctionT], FunctionT]: ...
    def tool(self, name: Any = None, /, *, mutates: bool = False, private: Private = None) -> Any:
        """Decorate a function so that each call is a tool call of the current run."""
        return self._steps(Run.tool, name, mutates=mutates, private=private)

    @overload
    def step(self, function: FunctionT, /) -> FunctionT: ...
    @overload
    def step(
        self, name: str | None = None, /, *, private: Private = None
    ) -> Callable[[FunctionT], FunctionT]: ...
    def step(self, name: Any = None, /, *, private: Private = None) -> Any:
        """Decorate a function so that each call is a step of the current run."""
        return self._steps(Run.work, name, private=private)

    @overload
    def model(self, function: FunctionT, /) -> FunctionT: ...
    @overload
    def model(
        self, model: str | None = None, /, *, private: Private = None
    ) -> Callable[[FunctionT], FunctionT]: ...
    def model(self, model: Any = None, /, *, private: Private = None) -> Any:
        """Decorate a function so that each call is a call to a model: the run's own, unless one is named."""
        named = None if callable(model) else model
        return self._steps(lambda run, _, **given: run.model(named, **given), model, private=private)

    def _steps(self, call: Callable[..., Call], name: Any, **options: object) -> Any:
        def open_call(function_name: str, arguments: dict[str, Any]) -> Invocation:
            named, own_run = name if isinstance(name, str) else function_name, None
            if not isinstance(run := self._producer.enclosing(), Run):
                run = script.block.run_for_call() if (script := current_script()) else None
                if not isinstance(run, Run):
                    terms = {"role": function_name, "private": options["private"]}
                    run = own_run = self._producer.start(None, terms, Flag.NO_CURRENT_RUN)
            (opened := call(run, named, input=arguments, **options))._is_skippable = True
            return Invocation(own_run, opened)

        return decorator(name if callable(name) else None, open_call)

    @waits
    def get_run(self, run_id: str) -> Future[RunRecord]:
        return self._recorder.read(lambda ask: reading.get_run(ask, run_id))

    @waits
    def runs(self, *, limit: int | None = 100, **filters: Unpack[RunFilters]) -> Future[list[RunRecord]]:
        """Newest first."""
        return self._recorder.read(lambda ask: reading.get_runs(ask, limit, filters))

    @waits
    def steps(self, run_id: str) -> Future[list[dict[str, Any]]]:
        return self._recorder.read(lambda ask: reading.get_steps(ask, run_id))

    @waits
    def approvals(self, run_id: str | None = None, *, decided: bool = False) -> Future[list[ApprovalRecord]]:
        """The pending requests of a run, or of every run, oldest first. With `decided`, the others too."""
        return self._recorder.read(lambda ask: get_approvals(ask, run_id, decided))

    @waits
    def lineage(self, run_id: str) -> Future[Lineage]:
        return self._recorder.read(lambda ask: ask(GetLineage(run=run_id)))

    @waits
    def trace(self, run_id: str) -> Future[str]:
        return self._recorder.read(lambda ask: reading.get_trace(ask, run_id))

    @waits
    def attachment(self, digest: str) -> Future[Any]:
        """An attachment's value. Raises `Refused` with the code `erased` if it is."""
        return self._recorder.read(lambda ask: reading.get_attachment(ask, digest))

    @waits
    def axis_history(
        self, axis: str | None = None, *, profile: str = DEFAULT_PROFILE
    ) -> Future[list[AxisChange]]:
        """Oldest first."""
        query = GetTrajectory(profile=profile, axis=axis)
        return self._recorder.read(lambda ask: reading.collect(ask, query, "changes"))

    @waits
    def policy_history(
        self, policy: str | None = None, *, profile: str = DEFAULT_PROFILE, section: str | None = None
    ) -> Future[list[PolicyChange]]:
        """Oldest first."""
        query = GetPolicyHistory(profile=profile, policy=policy, section=section)
        return self._recorder.read(lambda ask: reading.collect(ask, query, "changes"))

    @waits
    def get_profile(
        self, profile: str | None = None, *, at: datetime | str | None = None, run: str | None = None
    ) -> Future[ProfileState]:
        """As it stands, as it stood `at` a time, or as a `run` saw it."""
        query = GetProfile(profile=profile, at=None if at is None else text(capture(at)), run=run)
        return self._recorder.read(lambda ask: ask(query))


_pickled: weakref.WeakValueDictionary[str, Recording] = weakref.WeakValueDictionary()
_unpickled: dict[str, Recording] = {}
"""They are kept, so that a worker does not connect anew for each task."""


def _unpickle(kind: type[Recording], key: str, arguments: dict[str, Any]) -> Recording:
    if (ledger := _pickled.get(key) or _unpickled.get(key)) is None:
        ledger = _unpickled[key] = kind(**arguments)
        ledger._key = key
    return ledger


class Ledger(Recording, Blocking):
    """Records in the background. Reads, `continue_run` and `attach` wait, and raise `Unreachable`."""

    def continue_run(self, parent: Run | str, input: object = None, **overrides: Unpack[Contract]) -> Run:
        """Start a run that inherits a stopped run's contract, and is told how that run ended."""
        return self._producer.continue_run(parent, input, overrides).result()

    def attach(self, run: Run | str | None = None, *, private: Private = None) -> Run:
        """Record into a run that another process holds: by its id or header, or else the current one."""
        return self._producer.attach(run, private).result()

    def resume(self, run: Run | str, *, approval_wait_s: float | None = None) -> Run:
        """Take up a run that was left waiting. A call with a request's arguments gets its decision."""
        return self._producer.resume(run, approval_wait_s).result()

    def replay(self, run_id: str | None = None, **options: Unpack[ReplayOptions]) -> Iterator[Entry]:
        """The entries of a run, or of the whole namespace, in the order in which they were stored."""
        replay = Replay(run_id, **options)
        return replay.play(lambda: self._recorder.read(replay.advance).result())

    def tracking(self, id: str) -> Tracking:
        return Tracking(self._producer, id)

    def knowledge(self, id: str) -> Knowledge:
        return Knowledge(self._producer, id)

    def flush(self, timeout: float = FLUSH_TIMEOUT_S) -> bool:
        """Whether all that was recorded is stored: nothing unsent, and no loss since the last flush."""
        flushed = self._recorder.flush(timeout)
        wait([flushed], min(timeout + _FLUSH_GRACE_S, threading.TIMEOUT_MAX))
        return not flushed.cancel() and flushed.result()

    def close(self) -> None:
        """Send what can be sent in two seconds, spool the rest, and end the background thread."""
        self._recorder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncLedger(Recording, Awaited):
    """A `Ledger` whose waiting methods are awaited."""

    def continue_run(
        self, parent: Run | str, input: object = None, **overrides: Unpack[Contract]
    ) -> PendingRun:
        return PendingRun(self._producer.continue_run(parent, input, overrides))

    def attach(self, run: Run | str | None = None, *, private: Private = None) -> PendingRun:
        return PendingRun(self._producer.attach(run, private))

    def resume(self, run: Run | str, *, approval_wait_s: float | None = None) -> PendingRun:
        return PendingRun(self._producer.resume(run, approval_wait_s))

    def replay(self, run_id: str | None = None, **options: Unpack[ReplayOptions]) -> AsyncIterator[Entry]:
        replay = Replay(run_id, **options)
        return replay.play_async(lambda: asyncio.wrap_future(self._recorder.read(replay.advance)))

    def tracking(self, id: str) -> AsyncTracking:
        return AsyncTracking(self._producer, id)

    def knowledge(self, id: str) -> AsyncKnowledge:
        return AsyncKnowledge(self._producer, id)

    async def flush(self, timeout: float = FLUSH_TIMEOUT_S) -> bool:
        flushed = asyncio.wrap_future(self._recorder.flush(timeout))
        await asyncio.wait([flushed], timeout=timeout + _FLUSH_GRACE_S)
        return not flushed.cancel() and flushed.result()

    async def close(self) -> None:
        await asyncio.to_thread(self._recorder.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
