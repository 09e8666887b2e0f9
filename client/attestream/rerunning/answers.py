"""What a recorded call gives in place of its body, and why one may have nothing to give."""

import collections.abc as abc
import inspect
import re
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, get_args, get_origin

from attestream.delivery.recorder import WITHHELD
from attestream.rerunning.record import RecordedCall, RecordedRun
from attestream.rerunning.restoring import UNDECLARED, globals_of, recreated, restored, return_type
from attestream_contracts.capture import capture
from attestream_contracts.differences import Difference
from attestream_contracts.errors import quoted
from attestream_contracts.runs.events import Usage

Cause = Literal[
    "differs",
    "out_of_order",
    "extra",
    "left_over",
    "not_run",
    "unskippable",
    "erased",
    "masked",
    "cut_short",
    "wrong_type",
]
Shape = Literal["coroutine", "generator", "async_generator"]

_LEFT_OUT = re.compile(r"<(?:not captured: .*|cycle: \w+|.* whose \w+ raised \w+|.* at 0x[0-9a-fA-F]+)>")
_MORE_YIELDS = re.compile(r"<\d+ more>")
_INTERRUPTIONS = ("CancelledError", "KeyboardInterrupt", "SystemExit", "GeneratorExit", "Diverged")
_SHAPES: dict[object, Shape] = {
    **dict.fromkeys((abc.Iterator, abc.Generator), "generator"),
    **dict.fromkeys((abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable), "async_generator"),
    **dict.fromkeys((abc.Awaitable, abc.Coroutine), "coroutine"),
}


class Diverged(Exception):
    """A rerun has left its record, or cannot answer a call from it. Each later call raises it again."""

    def __init__(
        self, cause: Cause, why: str, run_id: str, step: int | None, differences: Sequence[Difference] = ()
    ) -> None:
        super().__init__(cause, why, run_id, step, differences)
        self.cause, self.differences = cause, tuple(differences)
        self.run_id, self.step = run_id, step
        """The recorded run, and the number of its step if one is concerned."""

    @property
    def headline(self) -> str:
        where = "in" if self.step is None else f"at step {self.step} of"
        return f"{where} run {quoted(self.run_id)}: {self.args[1]}"

    def __str__(self) -> str:
        return "\n  ".join([self.headline, *map(str, self.differences)])


class Obstacle(NamedTuple):
    cause: Cause
    why: str


def obstacle_in(call: RecordedCall) -> Obstacle | None:
    """Why a call's record cannot stand for it."""
    fields, error = call.fields, error_of(call)
    if call.gone:
        return Obstacle("erased", call.gone)
    if not call.ran:
        return Obstacle("not_run", f"it did not run then ({fields.get('not_run', fields['status'])})")
    for name in ("output", "error"):
        if name in (fields.get("masked") or ()) or fields.get(name) == WITHHELD:
            return Obstacle("masked", f"its {name} is masked in the record")
    if fields["status"] == "attempted":
        return Obstacle("cut_short", "its record has no end")
    if error.get("type") in _INTERRUPTIONS or (error and "type" not in error and "output" not in fields):
        return Obstacle("cut_short", f"it was interrupted then ({error.get('type', 'its agent ended')})")
    if marker := next(_left_out(fields.get("output")), None):
        return Obstacle("cut_short", f"a part of its output was recorded only as {quoted(marker)}")
    return None


def error_of(call: RecordedCall) -> dict[str, Any]:
    if call.fields["status"] != "failed":
        return {}
    error = call.fields.get("error")
    return error if isinstance(error, dict) and error else {"type": "RuntimeError", "message": error or ""}


def _left_out(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _left_out(item)
    elif isinstance(value, str) and len(value) < 300 and _LEFT_OUT.fullmatch(value):
        yield value


class Answer:
    def __init__(self, call: RecordedCall, run: RecordedRun, refuse: Callable[[Obstacle], Exception]) -> None:
        """`refuse` ends the rerun, and gives what to raise."""
        self.call, self.run, self.refuse = call, run, refuse
        self.output: Any = capture(call.fields.get("output"))  # a copy, which the code may change
        self.is_given = True
        """False for a call whose body does nothing but run a sub-run, which follows its own record."""
        self.error = error_of(call)
        usage = call.fields.get("usage") or {}
        self.usage = {name: usage[name] for name in Usage.__struct_fields__ if name in usage}

    def raise_if_failed(self, function: object = None) -> None:
        """A failure with no type raised nothing: a framework made it the call's result."""
        if "type" in self.error:
            raise recreated(str(self.error["type"]), str(self.error.get("message", "")), globals_of(function))

    def as_recorded(self, end: dict[str, Any]) -> dict[str, Any]:
        """The end of its step in the rerun. It has used no token, and a framework's objects hold less."""
        end = {name: value for name, value in end.items() if name != "usage"}
        if end["status"] == "completed" and not end.get("left_early"):
            if self.error and "type" not in self.error:
                return end | {"status": "failed", "error": self.error}
            if self.is_given and "output" in self.call.fields:
                return end | {"output": capture(self.call.fields["output"])}
        return end

    def check_whole(self) -> None:
        if self.call.fields.get("left_early"):
            raise self.refuse(Obstacle("cut_short", "its stream was not read this far then"))

    def typed(self, value: object, hint: object) -> Any:
        try:
            return restored(value, hint)
        except Exception as error:
            why = f"its output cannot be made a {getattr(hint, '__name__', hint)}"
            raise self.refuse(Obstacle("wrong_type", why)) from error

    def body_for(self, function: Any, own_shape: Shape | None) -> Callable[..., Any]:
        """What to call in place of a decorated function."""
        hint, shapes = return_type(function), [own_shape] if own_shape else []
        returned = [each for each in self.call.fields.get("returned") or () if each in get_args(Shape)]
        if not returned and own_shape in (None, "coroutine") and not self.error:  # format 1 does not say
            returned = [_SHAPES[kind]] if (kind := get_origin(hint)) in _SHAPES else []
        return lambda *_, **__: self._as([*shapes, *returned], hint, function)

    def _as(self, shapes: list[Shape], hint: Any, function: Any) -> Any:
        if not shapes:
            self.raise_if_failed(function)
            self.check_whole()
            return self.typed(self.output, hint)
        if shapes[0] == "coroutine":
            inner = get_args(hint)[-1] if _SHAPES.get(get_origin(hint)) == "coroutine" else hint
            return _awaitable(partial(self._as, shapes[1:], inner, function))
        stream = self._stream(next(iter(get_args(hint)), UNDECLARED), function)
        return stream if shapes[0] == "generator" else streamed(stream)

    def _stream(self, hint: object, function: object) -> Iterator[Any]:
        if not isinstance(items := self.output or [], list):
            raise self.refuse(Obstacle("wrong_type", "it was no stream then"))
        for number, item in enumerate(items, 1):
            if number == len(items) > 1 and isinstance(item, str) and _MORE_YIELDS.fullmatch(item):
                raise self.refuse(
                    Obstacle("cut_short", f"only {number - 1:,} items of its stream were recorded")
                )
            yield self.typed(item, hint)
        self.raise_if_failed(function)
        self.check_whole()


async def _awaitable(answer: Callable[[], object]) -> object:
    return answer()


async def streamed(items: Iterator[Any]) -> AsyncIterator[Any]:
    for item in items:
        yield item


def shape_of(work: object) -> Shape:
    return (
        "coroutine"
        if inspect.iscoroutine(work)
        else "generator"
        if inspect.isgenerator(work)
        else "async_generator"
    )
