"""The rerun that code belongs to, also in the threads and processes that it starts.

A call that escaped its rerun would really run. So where the context cannot tell, an open rerun has the call.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from attestream.rerunning.answers import Diverged
from attestream.rerunning.script import Script

RERUN_VARIABLE = "ATTESTREAM_RERUN"

rerunning: ContextVar[Script | None] = ContextVar("attestream_rerun", default=None)
_open: list[Script] = []
_inherited = os.environ.get(RERUN_VARIABLE)
"""The original of the rerun that started this process."""


def current_script(*, in_a_run: bool = False) -> Script | None:
    """A run that began outside a rerun, and in another context, is left alone."""
    if script := rerunning.get():
        return None if script.has_ended and script.is_live else script
    if _open and not in_a_run:
        return _open[-1]
    if _inherited:
        why = "a rerun started this process or gave it this job, and here there is no record to answer from"
        raise Diverged("unskippable", why, _inherited, None)
    return None


def take_over(script: Script) -> None:
    _follow_into_threads()
    _follow_into_process_pools()
    _open.append(script)
    script.on_going_live = _tell_subprocesses
    _tell_subprocesses()


def hand_back(script: Script) -> None:
    _open.remove(script)
    _tell_subprocesses()


def _tell_subprocesses() -> None:
    held = [script.record.view.id for script in list(_open) if not script.is_live]
    if original := held[-1] if held else _inherited:
        os.environ[RERUN_VARIABLE] = original
    else:
        os.environ.pop(RERUN_VARIABLE, None)


def _in(script: Script | None, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    token = rerunning.set(script)
    try:
        return function(*args, **options)
    finally:
        rerunning.reset(token)


@cache
def _follow_into_threads() -> None:
    """A thread or a queued job can outlive the block, above all one that a divergence has ended early."""
    start = threading.Thread.start
    submit: Callable[..., Any] = ThreadPoolExecutor.submit

    @wraps(start)
    def start_in_rerun(thread: Any) -> None:
        if script := rerunning.get():
            thread.run = partial(_in, script, thread.run)
        _in(None, start, thread)

    @wraps(submit)
    def submit_in_rerun(pool: Any, job: Any, /, *args: Any, **options: Any) -> Any:
        if script := rerunning.get():  # the job belongs to it, and a worker that the pool starts does not
            return _in(None, submit, pool, partial(_in, script, job), *args, **options)
        return submit(pool, job, *args, **options)

    threading.Thread.start = start_in_rerun  # type: ignore[method-assign,assignment]
    ThreadPoolExecutor.submit = submit_in_rerun  # type: ignore[method-assign]


def _refusing_calls(original: str, job: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    global _inherited
    before, _inherited = _inherited, original
    try:
        return job(*args, **options)
    finally:
        _inherited = before


@cache
def _follow_into_process_pools() -> None:
    """A worker that is older than the block has not inherited the variable."""
    from concurrent.futures import ProcessPoolExecutor

    submit: Callable[..., Any] = ProcessPoolExecutor.submit

    @wraps(submit)
    def submit_in_rerun(pool: Any, job: Any, /, *args: Any, **options: Any) -> Any:
        if (script := rerunning.get()) and not script.allows("headers"):
            job = partial(_refusing_calls, script.record.view.id, job)
        return _in(None, submit, pool, job, *args, **options)

    ProcessPoolExecutor.submit = submit_in_rerun  # type: ignore[method-assign]
