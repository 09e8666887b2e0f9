"""A cancel request on its way into running code."""

import asyncio
from contextlib import suppress
from typing import Any

from attestream._errors import RunCancelled


class Cancellation:
    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self.requested = False
        self.noticed = False
        """The code has been told, so a normal end of its block is no longer a completion."""
        self.too_late = False
        """The run has finished or stopped."""
        self._children: set[Cancellation] = set()
        self._parent: Cancellation | None = None
        self._task: asyncio.Task[Any] | None = None
        self._cancels_before = 0
        self._task_cancelled = False

    def request(self) -> None:
        """From any thread. Children in this process hear of it at once, and not by way of the ledger."""
        if not self.requested:
            self.requested = True
            self._interrupt()
            for child in list(self._children):
                child.request()

    def follow(self, parent: "Cancellation") -> None:
        self._parent = parent
        parent._children.add(self)
        if parent.requested:
            self.request()

    def end(self) -> None:
        self.too_late = True
        if self._parent and not self._children:
            self._parent._children.discard(self)

    def notice(self) -> bool:
        """Whether the code must stop now."""
        must_stop = self.requested and not self.too_late
        self.noticed |= must_stop
        return must_stop

    def bind_task(self) -> None:
        with suppress(RuntimeError):  # no event loop is running
            self._task = asyncio.current_task()
            self._cancels_before = self._task.cancelling() if self._task else 0
        if self.requested:
            self._interrupt()

    def release_task(self, error: BaseException | None) -> RunCancelled | None:
        """The request was for the run, not for the task around it, which goes on with `RunCancelled`."""
        task, self._task = self._task, None
        if task is None or not self._task_cancelled:
            return None
        self._task_cancelled = False
        only_ours = task.uncancel() <= self._cancels_before
        return RunCancelled(self._run_id) if only_ours and isinstance(error, asyncio.CancelledError) else None

    def _interrupt(self) -> None:
        if task := self._task:
            with suppress(RuntimeError):  # its loop has closed
                task.get_loop().call_soon_threadsafe(self._cancel_task)

    def _cancel_task(self) -> None:
        # Once, and not if the code already knows: its cleanup may need to await.
        if self._task and not self.noticed and self.notice():
            self._task_cancelled = True
            self._task.cancel(f"run {self._run_id!r} was cancelled")
