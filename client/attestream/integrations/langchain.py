"""LangChain and LangGraph, through a callback handler that every runnable of the process is given."""

import logging
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial, wraps
from types import MethodType
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from attestream.context import scopes
from attestream.integrations.activity import FrameworkCall, messages_of
from attestream.integrations.invocation import AgentScope, Integration, Invocation
from attestream.integrations.langchain_approvals import answer_for_rejected_tools, answer_in, questions_in
from attestream.integrations.langchain_rerun import offer_answer, run_copies_in_reruns, with_artifact
from attestream.ledger import Recording
from attestream.run import current_run
from attestream_contracts.capture import capture
from attestream_contracts.messages.message import answer_of, written_out

__all__ = ["instrument"]

_LANGCHAIN = Integration("langchain", "langgraph", "langsmith")
_NODE_TAG = "graph:step:"
_GAVE_UP = re.compile(
    r"Model call limits exceeded: |(?:'[^']+' t|T)ool call limit reached: |Sorry, need more steps to"
)
"""At these limits an agent raises nothing, and writes an answer in the model's place."""


def instrument(ledger: Recording | None = None, *, mutating: Collection[str] = ()) -> None:
    """Record and bound every model, tool and graph from now on. `mutating` names what `read_only` forbids."""
    if _LANGCHAIN.switch_on(ledger, mutating):
        handler = _LedgerHandler()
        # As the default of the variable, it reaches threads and tasks that exist already.
        register_configure_hook(ContextVar("attestream_handler", default=handler), inheritable=True)
        logging.getLogger("langchain_core.callbacks.manager").addFilter(_is_news)
        answer_for_rejected_tools()
        run_copies_in_reruns()
        with suppress(ImportError):
            _hear_of_breakpoints(handler)


def _is_news(record: logging.LogRecord) -> bool:
    """LangChain logs what our handler raises as an error of the handler, and then raises it to the caller."""
    return not record.getMessage().startswith(f"Error in {_LedgerHandler.__name__}.")


@dataclass(eq=False)
class _Frame:
    """A runnable that has started. Nothing says that one is a graph until its first node starts."""

    parent: "_Frame | None"
    name: str | None
    input: object
    thread: str | None
    block: object
    """The innermost run whose block it started in."""
    invocation: Invocation | None = None
    """The one that begins and ends with it."""
    call: FrameworkCall | None = None
    scope: AgentScope | None = None
    """Of a node or a tool."""
    is_paused: bool = False
    below: set[UUID] = field(default_factory=set)
    """Of a root: all that is open under it."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Of a root: parallel nodes must not each begin its invocation."""

    @property
    def root(self) -> "_Frame":
        return self.parent.root if self.parent else self

    def line(self) -> Iterator["_Frame"]:
        frame: _Frame | None = self
        while frame:
            yield frame
            frame = frame.parent


def _is(error: BaseException, class_name: str) -> bool:
    """LangGraph need not be installed."""
    return any(kind.__name__ == class_name for kind in type(error).__mro__)


def _begins_call(callback: Callable[..., Iterator[FrameworkCall]]) -> Any:
    """The call that it yields is entered. That may wait for the ledger, which must not hold up an event loop.

    LangChain looks up one name from sync and async code, and its sync code ignores a coroutine's error.
    """
    beginning = contextmanager(callback)

    def blocking(*event: Any, **fields: Any) -> None:
        with beginning(*event, **fields) as call:
            call.__enter__()

    async def awaited(*event: Any, **fields: Any) -> None:
        with beginning(*event, **fields) as call:
            await call.__aenter__()

    def for_the_caller(handler: object) -> MethodType:
        awaits = sys._getframe(1).f_code.co_name == "_ahandle_event_for_handler"
        return MethodType(awaited if awaits else blocking, handler)

    return property(for_the_caller)


class _LedgerHandler(BaseCallbackHandler):
    raise_error = True  # so that a refusal stops the call
    run_inline = True  # so that the scope which it sets is the caller's

    def __init__(self) -> None:
        self._frames: dict[UUID | None, _Frame] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BaseCallbackHandler, ()  # a config may be copied; the hook adds this handler again

    def _start(self, name: str | None, input: object, event: dict[str, Any]) -> _Frame:
        block = next((each.run for each in scopes() if not isinstance(each, AgentScope)), None)
        parent = self._frames.get(event.get("parent_run_id"))
        if parent and block and block is not parent.block:  # a run was opened in between, and takes over
            parent = None
        if parent and current_run() is None:  # a thread of the user's own has the config, and no context
            around = next((each.scope for each in parent.line() if each.scope), None)
            if around and around.invocation:
                around.invocation.run._overlaps.assume_inside()
        thread = (event.get("metadata") or {}).get("thread_id")
        return _Frame(parent, name, input, None if thread is None else str(thread), block)

    def _invocation_of(self, frame: _Frame, *, is_graph: bool) -> Invocation:
        """A graph inside a node or a tool is a sub-agent. All else belongs to what is around it."""
        with frame.root.lock:
            around = next((each for each in frame.line() if each.invocation or each.scope), None)
            if around and around.invocation:
                return around.invocation
            if around and around.scope and around.scope.invocation and not is_graph:
                return around.scope.invocation
            owner = frame if around else frame.root
            outer = around.scope.invocation if around and around.scope else None
            entered = outer and outer.enter_scope()  # a thread of the user's own may have no context
            try:
                goes_on = is_graph and (frame.input is None or type(frame.input).__name__ == "Command")
                resume = getattr(frame.input, "resume", None) if goes_on else None
                owner.invocation = Invocation(
                    _LANGCHAIN,
                    frame.name if is_graph else owner.name,
                    getattr(owner.input, "resume", None) if goes_on else owner.input,
                    conversation=frame.thread,
                    resumes=[(frame.name, frame.thread)] if is_graph and frame.thread is not None else (),
                    is_agent=is_graph,
                    answers=None if resume is None else partial(answer_in, resume, frame.thread),
                )
            finally:
                if entered:
                    Invocation.leave_scope(entered)
            return owner.invocation

    @contextmanager
    def _beginning(self, frame: _Frame, run_id: UUID) -> Iterator[Invocation]:
        invocation = self._invocation_of(frame, is_graph=False)
        try:
            yield invocation
        except BaseException as error:  # LangChain sends no end for what did not start
            if frame.invocation:
                frame.invocation.end(error)
            raise
        self._keep(run_id, frame)

    def _keep(self, run_id: UUID, frame: _Frame) -> None:
        self._frames[run_id] = frame
        frame.root.below.add(run_id)

    def _end(self, run_id: UUID, output: object = None, error: BaseException | None = None) -> None:
        if (frame := self._frames.pop(run_id, None)) is None:
            return
        frame.root.below.discard(run_id)
        for unended in list(frame.below):  # a call that is cancelled sends no end
            self._frames.pop(unended, None)
        if frame.scope:
            Invocation.leave_scope(frame.scope)
        if error and _is(error, "GraphBubbleUp"):  # control flow, not a failure
            if _is(error, "GraphInterrupt"):
                self._pause(frame, error.args[0] if error.args else ())
            elif _is(error, "GraphDrained") and frame.invocation:
                frame.invocation.stopped_early("unknown", "The graph was drained before its end.")
            output, error = None, None
        try:
            if frame.call:
                frame.call.end(error)
        finally:
            if invocation := frame.invocation:
                if output is not None and not frame.is_paused:
                    invocation.answered(answer := answer_of(messages_of(output, "assistant")) or output)
                    if isinstance(answer, str) and _GAVE_UP.match(answer):
                        invocation.stopped_early("budget_exhausted", answer)
                invocation.end(error)

    def _pause(self, frame: _Frame, interrupts: Any) -> None:
        """An interrupt passes through a node on its way out, but the graph around that ends normally."""
        if frame.call:
            frame.call.put_off()
        elif frame.scope and frame.parent:
            self.paused(graph := frame.parent, interrupts)
            if not (invocation := self._invocation_of(graph, is_graph=True)).is_sub_agent:
                for each in interrupts:
                    for question in questions_in(each, frame.name or "a node", graph.thread):
                        invocation.asks(*question)

    def paused(self, graph: _Frame, interrupts: Any) -> None:
        invocation = self._invocation_of(graph, is_graph=True)
        asked = [written_out(capture(getattr(each, "value", each))) for each in interrupts]
        invocation.paused((graph.name, graph.thread), "\n".join(asked) or "The graph is at a breakpoint.")
        for frame in graph.line():
            frame.is_paused = True

    def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **event: Any) -> None:
        frame = self._start(event.get("name"), inputs, event)
        if frame.parent and any(str(tag).startswith(_NODE_TAG) for tag in event.get("tags") or ()):
            invocation = self._invocation_of(frame.parent, is_graph=True)
            invocation.check_cancel()
            frame.scope = invocation.enter_scope()
        self._keep(run_id, frame)

    @_begins_call
    def on_chat_model_start(self, serialized: Any, messages: Any, **event: Any) -> Iterator[FrameworkCall]:
        metadata, parameters = event.get("metadata") or {}, event.get("invocation_params") or {}
        named = (metadata.get("ls_model_name"), parameters.get("model"), parameters.get("model_name"))
        name = str(next(filter(None, named), None) or event.get("name") or (serialized or {}).get("name"))
        request, hosted = messages[0], _hosted_tools(parameters.get("tools") or ())
        frame = self._start(name, request, event)
        with self._beginning(frame, event["run_id"]) as invocation:
            frame.call = invocation.model(name, metadata.get("ls_provider"), request, hosted)
            offer_answer(frame.call, event)
            yield frame.call

    on_llm_start = on_chat_model_start

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **_: Any) -> None:
        if (frame := self._frames.get(run_id)) and frame.call:
            self._invocation_of(frame, is_graph=False).check_cancel()

    def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:
        reply = None
        if (frame := self._frames.get(run_id)) and frame.call:
            generations = response.generations[0] if response.generations else []
            reply = [getattr(each, "message", None) or each.text for each in generations]
            usage = getattr(reply[0], "usage_metadata", None) if reply else None
            usage = usage or (response.llm_output or {}).get("token_usage") or None
            said = generations[0].text if generations else None
            self._invocation_of(frame, is_graph=False).replied(frame.call, reply, said, usage)
        self._end(run_id, reply)

    @_begins_call
    def on_tool_start(self, serialized: Any, input_str: str, **event: Any) -> Iterator[FrameworkCall]:
        name = str((serialized or {}).get("name") or event.get("name"))
        arguments = input_str if event.get("inputs") is None else event["inputs"]
        frame = self._start(name, arguments, event)
        with self._beginning(frame, event["run_id"]) as invocation:
            frame.call = invocation.tool(name, arguments, event.get("tool_call_id"))
            offer_answer(frame.call, event)
            yield frame.call
        frame.scope = invocation.enter_scope()

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        is_message = getattr(output, "type", None) == "tool"
        result = output.content if is_message else output
        if (frame := self._frames.get(run_id)) and frame.call:
            frame.call.output = with_artifact(output) if is_message else result
            if is_message and output.status == "error":
                frame.call.fail(result)
        self._end(run_id, result)

    def on_chain_end(self, outputs: Any, *, run_id: UUID, **_: Any) -> None:
        self._end(run_id, outputs)

    def on_chain_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        self._end(run_id, error=error)

    on_llm_error = on_tool_error = on_chain_error


def _hosted_tools(offered: Any) -> list[str]:
    """Those of OpenAI and Anthropic, which have a type of their own."""
    hosted = (
        tool
        for tool in offered
        if isinstance(tool, dict) and tool.get("type", "function") not in ("function", "custom")
    )
    return [str(tool.get("name") or tool["type"]).removesuffix("_preview") for tool in hosted]


def _hear_of_breakpoints(handler: _LedgerHandler) -> None:
    """Only a graph's own callbacks hear of `interrupt_before`, and no hook adds one to every graph."""
    from langgraph.callbacks import GraphCallbackHandler
    from langgraph.pregel import main

    class Listener(GraphCallbackHandler):
        run_inline = True

        def on_interrupt(self, event: Any) -> None:
            if graph := handler._frames.get(event.run_id):
                handler.paused(graph, event.interrupts)

    def with_listener(manager_for: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(manager_for)
        def listening(*args: Any, **kwargs: Any) -> Any:
            manager = manager_for(*args, **kwargs)
            manager.add_handler(Listener(), inherit=False)
            return manager

        return listening

    for name in (f"get_{kind}_graph_callback_manager_for_config" for kind in ("sync", "async")):
        if hasattr(main, name):
            setattr(main, name, with_listener(getattr(main, name)))
