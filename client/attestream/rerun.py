"""`with ledger.rerun(…)`: the block in which runs follow a record."""

import asyncio
import os
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypedDict

from attestream.arguments import names, private_names
from attestream.context import Reference, Scope, scope
from attestream.delivery.recorder import settled
from attestream.producer import Producer
from attestream.rerunning.answers import Diverged
from attestream.rerunning.comparing import Comparison, Ignore
from attestream.rerunning.current import follow_into_workers, holding_the_process, inside
from attestream.rerunning.record import RecordedRun, read_from_evidence, read_from_ledger
from attestream.rerunning.script import Following, LiveFrom, Script
from attestream.run import Run
from attestream.transport.reading import Reader
from attestream.verifying import Keys, PolicyFile, checked_evidence
from attestream_contracts.capture import capture, text

_FILE_ENDINGS = (".json", ".gz")

Original = Run | str | os.PathLike[str]


class RerunOptions(TypedDict, total=False):
    ignore: Ignore
    let_run: Collection[object]
    """The names of tools and models, or their functions, that really run when they match the record."""
    live_from: LiveFrom
    whole_process: bool
    """False lets code that the block has not started make real calls meanwhile."""
    keys: Keys | None
    policy: PolicyFile | None


class Rerun:
    """For one `with` or `async with`. Its end raises `Diverged`, even if the code has caught that."""

    run: Run | None = None
    """The run that stands for the original, once the block has started it."""
    _script: Script

    def __init__(self, producer: Producer, original: Original, options: RerunOptions) -> None:
        live_from = options.get("live_from")
        if not (live_from in (None, "divergence") or type(live_from) is int):
            raise ValueError("live_from takes the number of a step, or 'divergence'")
        self.producer, self._original, self._options = producer, original, options
        self._comparison = Comparison(options.get("ignore") or ())
        self._is_used = False
        self._runs: dict[str, Run] = {}
        """By their ids, and by those that the code chose for them."""
        self._is_implicit = False

    @property
    def went_live(self) -> bool:
        return self._script.is_live

    @property
    def diverged(self) -> Diverged | None:
        """Where it left the record, also if `live_from` let it go on."""
        return self._script.departure or self._script.failure

    def __enter__(self) -> Self:
        return self._begin(self._read().result())

    async def __aenter__(self) -> Self:
        return self._begin(await asyncio.wrap_future(await asyncio.to_thread(self._read)))

    def _read(self) -> Future[RecordedRun]:
        if self._is_used:
            raise RuntimeError("this rerun has been used; call rerun again")
        self._is_used = True
        original, keys, policy = self._original, self._options.get("keys"), self._options.get("policy")
        if isinstance(original, os.PathLike) or (isinstance(original, str) and _is_file(original)):
            return settled(read_from_evidence(checked_evidence(Path(original), keys, policy)))
        if keys or policy:
            raise ValueError(f"keys and policy are for an evidence file, and there is no file {original!r}")
        run_id = original.id if isinstance(original, Run) else text(original)
        return self.producer.recorder.read(partial(read_from_ledger, run_id=run_id))

    def _begin(self, record: RecordedRun) -> Self:
        let_run, recorder = frozenset(names(self._options.get("let_run"))), self.producer.recorder
        script = Script(record, self._comparison, self._options.get("live_from"), let_run, recorder.lock)
        self._script, script.block = script, self
        self._private = frozenset[str]().union(*(run.private for run in record.tree()))
        follow_into_workers()
        self._entered = entered = ExitStack()
        entered.enter_context(inside(script))
        if self._options.get("whole_process", True):
            entered.enter_context(holding_the_process(script))
        entered.callback(scope.set, scope.get())
        scope.set(Scope(None))  # a run around the block is a real one, and gets nothing of this
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        script = self._script
        script.end()
        with self._entered:
            if self.run and self._is_implicit:
                self.run._leave(error)
        # An error before any run began is the code's own, and says more than that nothing was called.
        follows = error is None or (isinstance(error, Exception) and script.has_root)
        if script.failure and follows and not isinstance(error, Diverged):
            raise Diverged(*script.failure.args) from error

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.__exit__(kind, error, trace)

    def own_run(self, named: Run | Reference | str | None) -> Run | None:
        """The rerun's run that the code means, if it means one."""
        if isinstance(named, Run):
            return named if named._following and named._following.script is self._script else None
        return None if named is None else self._runs.get(named if isinstance(named, str) else named.id)

    def start(self, input: object, options: Mapping[str, Any], parent: Run | Reference | None) -> Run:
        above = self.own_run(parent) or (self.run if self._is_implicit else None)
        with self.producer.recorder.lock:
            following, is_root = self._following(above, "spawned", options.get("role"), input)
        run = self.producer.begin(input, self._terms(options, above), above, following=following)
        return self._keep(run, options, is_root)

    def continue_run(self, parent: Run | str, input: object, options: Mapping[str, Any]) -> Future[Run]:
        before = self.own_run(parent)
        with self.producer.recorder.lock:
            following, is_root = self._following(before, "continues", None, input)
        continuing = self.producer.continuing(
            before or parent, input, self._terms(options, before), following
        )

        async def kept(ask: Reader) -> Run:
            return self._keep(await continuing(ask), options, is_root)

        return self.producer.recorder.read(kept)

    def run_for_call(self) -> Run | None:
        """For a call outside any run. The block itself can stand for the run that the original had."""
        script = self._script
        with self.producer.recorder.lock:
            if not (script.has_root or script.has_ended):
                original = script.record.view
                terms = {name: original.contract.get(name) for name in ("role", "model")}
                self.start(original.contract.get("input"), terms, None)
                self._is_implicit = True
        return self.run if self.run and not self.run._stopped else None

    def _following(
        self, above: Run | None, relation: str, role: object, input: object
    ) -> tuple[Following, bool]:
        script = self._script
        if above and above._following:
            return above._following.below(relation, role and text(role), capture(input)), False
        is_root, script.has_root = not script.has_root, True
        return Following(script, script.progress(script.record), is_recorded=is_root), is_root

    def _terms(self, options: Mapping[str, Any], above: Run | None) -> dict[str, Any]:
        """It copies the original's content, which must stay as private and as easy to find for erasure."""
        script = self._script
        terms = {**options, "id": None, "export": None}
        if self._private:
            own = private_names(options.get("private")) or (above._private if above else ())
            terms["private"] = sorted(self._private.union(own))
        if above is None:
            labels = {key: value for key, value in script.record.view.labels.items() if key != "trace_id"}
            terms["labels"] = labels | dict(options.get("labels") or {}) or None
        return terms

    def _keep(self, run: Run, options: Mapping[str, Any], is_root: bool) -> Run:
        self._runs[run._id] = self._runs[text(options.get("id") or run._id)] = run
        if is_root:
            self.run = run
        return run


def _is_file(name: str) -> bool:
    with suppress(OSError, ValueError):  # an id need not be a valid path
        return name.endswith(_FILE_ENDINGS) or Path(name).is_file()
    return False
