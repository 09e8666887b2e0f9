"""Noting, as a run is recorded, which calls and sub-runs ran beside a call and not inside it.

Their times look the same. But a rerun skips what lay inside a call's body, and must miss the others.
"""

from contextvars import ContextVar
from typing import Any

_around: ContextVar[tuple[tuple["Overlaps", str], ...]] = ContextVar("attestream_calls_around", default=())
"""The calls whose bodies this code is in, each by its run and its `step_id`. Some may have ended."""


class Overlaps:
    """Of one run's decorated calls, and those of its frameworks."""

    def __init__(self) -> None:
        self._outermost: dict[str, dict[str, Any]] = {}
        """Those under way, by `step_id`, with the fields that their ends will get."""

    def begin(self, step_id: str) -> None:
        if step_id not in self._outermost and not self._is_inside():
            self._outermost[step_id] = {"parallel": True} if self._outermost else {}
        self.enter_body(step_id)

    def enter_body(self, step_id: str) -> None:
        if step_id in self._outermost:
            _around.set((*self._others(step_id), (self, step_id)))

    def leave_body(self, step_id: str) -> None:
        """For a while: a generator shares its context with its reader."""
        if step_id in self._outermost:
            _around.set(self._others(step_id))

    def assume_inside(self) -> None:
        """For code whose context is lost. Any call under way may have led to it."""
        _around.set(tuple((self, step_id) for step_id in list(self._outermost)))

    def end(self, step_id: str) -> dict[str, Any]:
        return self._outermost.pop(step_id, {})

    def note_sub_run(self, run_id: str) -> None:
        if not self._is_inside():
            for fields in list(self._outermost.values())[:1]:  # one call's word is enough
                fields.setdefault("parallel_runs", []).append(run_id)

    def _is_inside(self) -> bool:
        return any(run is self and step_id in self._outermost for run, step_id in _around.get())

    def _others(self, step_id: str) -> tuple[tuple["Overlaps", str], ...]:
        return tuple((run, each) for run, each in _around.get() if each != step_id and each in run._outermost)
