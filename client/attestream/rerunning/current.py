"""The rerun that code belongs to, also in the threads and processes that it starts.

A call that escaped its rerun would really run, and one that strayed into it would get another's answer.
So where the context cannot tell whose a call is, it is refused.
"""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any

from attestream.rerunning.answers import Diverged
from attestream.rerunning.script import Script
from attestream.rerunning.spans import withhold_spans

RERUN_VARIABLE = "ATTESTREAM_RERUN"

rerunning: ContextVar[Script | None] = ContextVar("attestream_rerun", default=None)
_open: list[Script] = []
"""The reruns that have the whole process."""
_inherited = os.environ.get(RERUN_VARIABLE)
"""The original of the rerun that started this process."""


def current_script(*, in_a_run: bool = False) -> Script | None:
    """A run that began outside a rerun, and in another context, is left alone."""
    if script := rerunning.get():
        return None if script.has_ended and script.is_live else script
    if _open and not in_a_run and (holding := _holding()):
        raise holding.unskippable(
            "a thread or task that is older than the rerun's block made a call, which may be the rerun's; "
            "pass it the context, or give whole_process=False if this process also does real work"
        )
    if _inherited:
        why = "a rerun started this process or gave it this job, and here there is no record to answer from"
        raise Diverged("unskippable", why, _inherited, None)
    return None


def is_beside_a_rerun() -> bool:
    return _holding() is not None and rerunning.get() is None


def _holding() -> Script | None:
    return next((script for script in _open[::-1] if not script.is_live), None)


@contextmanager
def inside(script: Script | None) -> Iterator[None]:
    before = rerunning.get()
    rerunning.set(script)
    show_spans = script and withhold_spans(script)
    try:
        yield
    finally:
        if show_spans:
            show_spans()
        rerunning.set(before)


@contextmanager
def holding_the_process(script: Script) -> Iterator[None]:
    _open.append(script)
    script.on_going_live = _tell_subprocesses
    _tell_subprocesses()
    try:
        yield
    finally:
        _open.remove(script)
        _tell_subprocesses()


def _tell_subprocesses() -> None:
    if original := holding.record.view.id if (holding := _holding()) else _inherited:
        os.environ[RERUN_VARIABLE] = original
    else:
        os.environ.pop(RERUN_VARIABLE, None)


def _in(script: Script | None, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    with inside(script):
        return function(*args, **options)


@cache
def follow_into_workers() -> None:
    """From the first rerun on, since its threads can outlive it. Outside a rerun the wrappers do nothing."""
    _follow_into_threads()
    _follow_into_process_pools()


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
