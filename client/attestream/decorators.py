"""Putting a function's whole work inside a block: its body, and a coroutine or a stream that it returns."""

import asyncio
import functools
import inspect
import sys
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from types import AsyncGeneratorType, GeneratorType, MemberDescriptorType
from typing import Any, Self, TypeVar

from attestream.context import Scope, scope
from attestream.rerunning.answers import Shape, shape_of
from attestream.run import Run
from attestream.steps import Call
from attestream_contracts.capture import capture

MAX_YIELDS_RECORDED = 1000

_STREAMS = (GeneratorType, AsyncGeneratorType)
_STREAM_ATTRIBUTES = (
    "body_iterator",  # responses of Starlette and FastAPI
    "response",  # of Flask
    "iterator",  # of Litestar
    "_iterator",  # of Django, and the streams of OpenAI's and Anthropic's clients
)

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])
Open = Callable[[str, dict[str, Any]], "Invocation"]
"""Takes the function's name and its arguments."""


class Invocation:
    """One call of a decorated function: a run, a step, or a step in a run of its own.

    While it rests, at a `yield` or before what it returned is used, its caller is outside its run and safe
    from its cancel. Leaving it then ends nothing, and entering it again goes on with it.
    """

    _is_carried_on = False

    def __init__(self, run: Run | None = None, call: Call | None = None) -> None:
        self._run, self._call = run, call
        self._blocks: list[Any] = [block for block in (run, call) if block]
        self._callers_scope = scope.get()
        self._own_scope: Scope | None = None
        self._resting = False
        self._unused: weakref.finalize[..., Any] | None = None
        self._yielded: list[Any] = []
        self._yields = 0

    def __enter__(self) -> Self:
        if self._resting:
            self._resume()
        elif len(self._blocks) == 1:  # as for nearly every call, of whose cost a stack would be a tenth
            self._blocks[0].__enter__()
        else:
            with ExitStack() as entered:
                for block in self._blocks:
                    entered.enter_context(block)
                entered.pop_all()
        return self

    async def __aenter__(self) -> Self:
        if self._resting:
            self._resume()
        elif len(self._blocks) == 1:
            await self._blocks[0].__aenter__()
        else:
            async with AsyncExitStack() as entered:
                for block in self._blocks:
                    await entered.enter_async_context(block)
                entered.pop_all()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._resting:
            return
        try:
            if self._call:
                self._call.__exit__(kind, error, trace)
        finally:
            try:
                if self._run:
                    self._run.__exit__(kind, self._error_of_run(error), trace)
            finally:
                scope.set(self._callers_scope)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._resting:
            return
        try:
            if self._call:
                await self._call.__aexit__(kind, error, trace)
        finally:
            try:
                if self._run:
                    await self._run.__aexit__(kind, self._error_of_run(error), trace)
            finally:
                scope.set(self._callers_scope)

    def _error_of_run(self, error: BaseException | None) -> BaseException | None:
        """A step's reader may stop where it likes. Only an agent is cut short by that."""
        return None if self._call and isinstance(error, GeneratorExit) else error

    def body(self, function: Any, shape: Shape | None) -> Any:
        """In a rerun, what answers in the function's place."""
        answer = self._call and self._call._answer
        return answer.body_for(function, shape) if answer and not self._is_carried_on else function

    def returned(self, value: Any) -> Any:
        """What the caller gets. Where the work is yet to come, the invocation goes along with it."""
        if inspect.iscoroutine(value):
            return self._carried_on(_coroutine, value, asyncio.CancelledError())
        if isinstance(value, _STREAMS):
            return self._streamed(value)
        if name := _attribute_with_stream(value):
            object.__setattr__(value, name, self._streamed(getattr(value, name)))
            return value
        self._keep(value)
        return value

    def _keep(self, value: object) -> None:
        if self._call:
            self._call.output = value
        elif self._run:
            self._run._result = value

    def _streamed(self, stream: Any) -> Any:
        self.begin_stream()
        wrap = _generator if isinstance(stream, GeneratorType) else _async_generator
        wrapped = self._carried_on(wrap, stream, GeneratorExit())
        if self._call:
            self._call._rest()
        return wrapped

    def _carried_on(self, wrap: Any, inner: Any, if_unused: BaseException) -> Any:
        wrapped, self._is_carried_on = wrap(lambda: inner, lambda *_: self)(), True
        if self._call:  # a rerun cannot tell it from the output, or from the function
            self._call._same_step.setdefault("returned", []).append(shape_of(inner))
        self._rest()
        # What is dropped before its first step runs no code, so nothing else would end the invocation.
        self._unused = weakref.finalize(wrapped, self._end_unused, if_unused)
        self._unused.atexit = False
        return wrapped

    def _end_unused(self, error: BaseException) -> None:
        self._callers_scope, self._resting = scope.get(), False
        self.__exit__(None, error, None)

    def begin_stream(self) -> None:
        self._keep(self._yielded)

    @contextmanager
    def yielding(self, value: object) -> Iterator[None]:
        self._yields += 1
        if self._yields <= MAX_YIELDS_RECORDED:
            self._yielded.append(capture(value))
        else:
            self._yielded[MAX_YIELDS_RECORDED:] = [f"<{self._yields - MAX_YIELDS_RECORDED} more>"]
        self._rest()
        if self._call:
            self._call._rest()
        try:
            yield
        finally:
            self._resume()

    def _rest(self) -> None:
        self._own_scope, self._resting = scope.get(), True
        scope.set(self._callers_scope)
        if self._call:
            self._call._leave_body()
        if self._run:
            self._run._cancellation.release_task(None)

    def _resume(self) -> None:
        self._callers_scope, self._resting = scope.get(), False
        scope.set(self._own_scope)
        if self._unused:
            self._unused.detach()
        if self._call:
            self._call._resume()
            self._call._enter_body()
        if self._run:
            self._run._cancellation.bind_task()


def _attribute_with_stream(value: object) -> str | None:
    """No property is run to find it, but for the one behind which OpenAI's stream makes its generator."""
    with suppress(Exception):  # a proxy can raise anything
        for name in _STREAM_ATTRIBUTES:
            declared = type(getattr(type(value), name, None))
            is_stored = declared is MemberDescriptorType or name in getattr(value, "__dict__", ())
            is_lazy = name == "_iterator" and declared is functools.cached_property
            if (is_stored or is_lazy) and isinstance(getattr(value, name, None), _STREAMS):
                return name
    return None


def decorator(function: Any, open_block: Open) -> Any:
    """The function wrapped. With None, as for a decorator that was given options, what will wrap it.

    A wrapper may be pickled by value, with every global that it names. So it names no `ContextVar`.
    """
    if function is None:
        return functools.partial(decorator, open_block=open_block)
    name, signature = getattr(function, "__name__", type(function).__name__), inspect.signature(function)

    def invoke(args: Any, kwargs: Any) -> Invocation:
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError:  # the call itself will say what is wrong
            arguments = {"args": args, "kwargs": kwargs}
        return open_block(
            name, {key: value for key, value in arguments.items() if key not in ("self", "cls")}
        )

    fitting = (each for is_kind, each in _WRAPPERS if is_kind(function) or is_kind(type(function).__call__))
    return functools.wraps(function)(next(fitting, _plain)(function, invoke))


def _plain(function: Any, invoke: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with invoke(args, kwargs) as invocation:
            return invocation.returned(invocation.body(function, None)(*args, **kwargs))

    return wrapper


def _coroutine(function: Any, invoke: Any) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        async with invoke(args, kwargs) as invocation:
            return invocation.returned(await invocation.body(function, "coroutine")(*args, **kwargs))

    return wrapper


def _generator(function: Any, invoke: Any) -> Any:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        with invoke(args, kwargs) as invocation:
            invocation.begin_stream()
            inner = invocation.body(function, "generator")(*args, **kwargs)
            resume, given = inner.send, None
            while True:
                try:
                    value = resume(given)
                except StopIteration as end:
                    return end.value
                try:
                    with invocation.yielding(value):
                        resume, given = inner.send, (yield value)
                except GeneratorExit:
                    inner.close()
                    raise
                except BaseException as thrown:
                    resume, given = inner.throw, thrown

    return wrapper


def _first_step(inner: AsyncGenerator[Any, Any], given: object) -> Awaitable[Any]:
    """Hidden from the event loop, which at its end would close it while its wrapper is closing it."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return inner.asend(given)
    finally:
        sys.set_asyncgen_hooks(*hooks)


def _async_generator(function: Any, invoke: Any) -> Any:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        async with invoke(args, kwargs) as invocation:
            invocation.begin_stream()
            inner = invocation.body(function, "async_generator")(*args, **kwargs)
            resume, given = functools.partial(_first_step, inner), None
            while True:
                try:
                    value = await resume(given)
                except StopAsyncIteration:
                    return
                try:
                    with invocation.yielding(value):
                        resume, given = inner.asend, (yield value)
                except GeneratorExit:
                    await inner.aclose()
                    raise
                except BaseException as thrown:
                    resume, given = inner.athrow, thrown

    return wrapper


_WRAPPERS = (
    (inspect.isasyncgenfunction, _async_generator),
    (inspect.isgeneratorfunction, _generator),
    (inspect.iscoroutinefunction, _coroutine),
)
