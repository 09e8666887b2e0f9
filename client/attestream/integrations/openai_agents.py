"""The OpenAI Agents SDK, through run hooks that its default runner adds to every run."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache, partial, wraps
from typing import Any

import agents
from agents.models import get_default_model
from agents.models.chatcmpl_stream_handler import ChatCmplStreamHandler
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.run_internal import tool_execution

from attestream import endings
from attestream.approvals import Answer
from attestream.context import CallMarker, model_call
from attestream.integrations.activity import FrameworkCall, reason_of
from attestream.integrations.invocation import Integration, Invocation, current_invocation
from attestream.integrations.openai_agents_rerun import answer_models, tool_result
from attestream.integrations.replies import reply_of
from attestream.ledger import Recording
from attestream.rerunning import answers
from attestream_contracts.capture import text
from attestream_contracts.errors import Refused
from attestream_contracts.messages.message import unpacked

__all__ = ["instrument"]

_OPENAI_AGENTS = Integration("openai_agents", "openai-agents")
_HOSTED_TOOLS = (
    *(agents.WebSearchTool, agents.FileSearchTool, agents.CodeInterpreterTool),
    *(agents.ImageGenerationTool, agents.HostedMCPTool),
)
_CHAT_COMPLETIONS = (
    ("agents.models.openai_chatcompletions", "OpenAIChatCompletionsModel", "_fetch_response"),
    ("agents.extensions.models.litellm_model", "LitellmModel", "_fetch_response"),
    ("agents.extensions.models.any_llm_model", "AnyLLMModel", "_fetch_chat_response"),
)
"""The methods that get a chat completion. The framework keeps no finish reason of one."""


def instrument(ledger: Recording | None = None, *, mutating: Collection[str] = ()) -> None:
    """Record and bound all that `Runner` runs from now on. `mutating` names what `read_only` forbids."""
    if _OPENAI_AGENTS.switch_on(ledger, mutating):
        set_default_agent_runner(_Runner(get_default_agent_runner()))
        _hear_of_tool_errors()
        _answer_for_tools()
        answer_models(_answer_for_model)
        _hear_how_streams_finish()


class BoundExceeded(endings.BoundExceeded, agents.AgentsException):
    """The framework turns any exception from a tool's hook into a `UserError`, except its own."""


class RunCancelled(endings.RunCancelled, agents.AgentsException):
    """The same for a cancel request."""


class ApprovalPending(endings.ApprovalPending, agents.AgentsException):
    """And for a call that has waited long enough."""


class Diverged(answers.Diverged, agents.AgentsException):
    """And for a rerun that has left its record."""


@contextmanager
def _as_its_own() -> Iterator[None]:
    try:
        yield
    except endings.BoundExceeded as refusal:
        raise BoundExceeded(*refusal.args) from None
    except endings.RunCancelled as cancel:
        raise RunCancelled(cancel.run_id) from None
    except endings.ApprovalPending as pending:
        raise ApprovalPending(*pending.args) from None
    except answers.Diverged as diverged:
        raise Diverged(*diverged.args) from None


class _Runner(AgentRunner):
    """Its `run_sync` comes to `run`, and so does an agent that is used as a tool."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    async def run(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        async with _Invocation(starting_agent, input) as invocation:
            invocation.hook_into(options)
            try:
                result = await self._inner.run(starting_agent, input, **options)
            except Exception as error:
                invocation.failed(error)
                raise
            invocation.conclude(result)
            return result

    def run_streamed(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        invocation = _Invocation(starting_agent, input)

        def begin() -> Any:
            invocation.enter_scope()
            invocation.hook_into(options)
            return self._inner.run_streamed(starting_agent, input, **options)

        try:
            result = copy_context().run(begin)  # the loop's task stays in that context, and the reader out
        except BaseException as error:
            invocation.end(error)
            raise
        result.run_loop_task.add_done_callback(partial(invocation.stream_ended, result))
        return result


class _Invocation(Invocation):
    def __init__(self, agent: Any, input: Any) -> None:
        is_resumed = isinstance(input, agents.RunState)
        resumes = [_pause_key(each) for each in input.get_interruptions()] if is_resumed else []
        answers = _answers_in(input).get if resumes else None
        super().__init__(
            _OPENAI_AGENTS, agent.name, None if is_resumed else input, resumes=resumes, answers=answers
        )
        self.rejections: dict[str | None, str] = {}
        """By the call's id: what the model is told in place of its result."""
        self.tools: dict[Hashable, list[FrameworkCall]] = {}
        """The open calls, by their id, or by the tool's name where it is not told."""
        self.model_call: FrameworkCall | None = None
        self.finish_reason: str | None = None
        """Of that call, if it is a chat completion."""
        self._handled: Exception | None = None
        """What ended the agent, if one of the user's error handlers has answered in its place."""

    def hook_into(self, options: dict[str, Any]) -> None:
        config = options.get("run_config") or {}
        config = agents.RunConfig(**config) if isinstance(config, dict) else config
        theirs, marker = options.get("hooks"), CallMarker()
        if theirs is None or isinstance(theirs, agents.lifecycle.RunHooksBase):  # else the runner refuses it
            options["hooks"] = _Hooks(self, theirs or agents.RunHooks(), config, marker)
        model_call.set(marker)  # hooks run in tasks of their own, and cannot set it for the call
        if handlers := options.get("error_handlers"):
            options["error_handlers"] = {
                kind: each and partial(self._handle, each) for kind, each in handlers.items()
            }

    def _handle(self, handler: Any, failure: Any) -> Any:
        self._handled = failure.error
        return handler(failure)

    def conclude(self, result: Any) -> None:
        for pending in result.interruptions:
            if pending.name and pending.call_id and not self.is_sub_agent:
                self.asks(pending.name, unpacked(pending.arguments), pending.call_id)
            self.paused(_pause_key(pending), f"Approval of {pending.name}({pending.arguments or ''})")
        if not result.interruptions:
            self.answered(result.final_output)
            if error := self._handled:
                self.stopped_early(
                    reason_of(error) or "error", f"An error handler answered after {type(error).__name__}."
                )
            return
        for calls in self.tools.values():  # those still open are sub-agents that wait too
            for call in calls:
                call.put_off()

    def failed(self, error: BaseException) -> None:
        if self.model_call:  # a response that was cut short is an error, and has used tokens all the same
            self.model_call.usage = getattr(error, "_terminal_usage", None)

    def stream_ended(self, result: Any, loop: asyncio.Task[Any]) -> None:
        error = None if loop.cancelled() else loop.exception()
        if error is not None:
            self.failed(error)
        elif result.interruptions or result.final_output is not None:
            self.conclude(result)
        elif result.max_turns is not None and result.current_turn > result.max_turns:
            self.stopped_early("budget_exhausted", f"The agent used its max_turns of {result.max_turns}.")
        elif any(each.output.tripwire_triggered for each in result.input_guardrail_results):
            self.stopped_early("policy_stop", "An input guardrail stopped the agent.")
        else:
            self.stopped_early("unknown", "The stream was stopped before the agent's answer.")
        with suppress(Refused):  # it has been logged, and a callback has nobody to tell
            self.end(error)


def _pause_key(pending: Any) -> Hashable:
    return pending.call_id, pending.name, pending.arguments


def _answers_in(state: Any) -> dict[str, Answer]:
    answers, context = {}, state._context
    for each in state.get_interruptions():
        named, options = (each.name or "", each.call_id or ""), {"existing_pending": each}
        if (approves := context.get_approval_status(*named, **options)) is not None:
            answers[each.call_id] = Answer(approves, context.get_rejection_message(*named, **options))
    return answers


def _answer_for_model() -> answers.Answer | None:
    invocation = current_invocation()
    if not isinstance(invocation, _Invocation):
        return None
    if call := invocation.model_call:
        call._enter_body()  # its hook ran in a task of its own
        return call._answer
    if following := invocation.run._following:
        following.script.require("model", "a request that no hook has heard of")
    return None


def _answer_for_tools() -> None:
    """If rejected, or in a rerun. A hook can keep a tool from running only by ending the whole run."""
    invoke = tool_execution._invoke_function_tool_with_metadata

    async def unless_answered(*, function_tool: Any, context: Any, **rest: Any) -> Any:
        if isinstance(invocation := current_invocation(), _Invocation):
            if why := invocation.rejections.get(context.tool_call_id):
                return agents.tool._FunctionToolInvocationResult(why, is_sdk_generated_error=True)
            for call in invocation.tools.get(context.tool_call_id or function_tool.name, ()):
                call._enter_body()  # its hook ran in a task of its own
                if call._answer and function_tool._is_agent_tool:
                    call._answer.is_given = False
                elif call._answer:
                    return await tool_result(call._answer, function_tool, context)
        return await invoke(function_tool=function_tool, context=context, **rest)

    tool_execution._invoke_function_tool_with_metadata = unless_answered


def _hear_of_tool_errors() -> None:
    """A tool's exception becomes its result, and no hook is told which results were exceptions."""
    name = "maybe_invoke_function_tool_failure_error_function"
    to_result = getattr(agents.tool, name, None)

    def telling(*, context: Any, error: BaseException, **rest: Any) -> Any:
        if isinstance(invocation := current_invocation(), _Invocation):
            for call in invocation.tools.get(getattr(context, "tool_call_id", None), ()):
                call.end(error)
        return to_result and to_result(context=context, error=error, **rest)

    setattr(agents.tool, name, telling)


def _note_finish(completion_or_chunk: Any) -> None:
    for choice in (getattr(completion_or_chunk, "choices", None) or [])[:1]:
        reason = getattr(choice, "finish_reason", None)
        if reason and isinstance(invocation := current_invocation(), _Invocation):
            invocation.finish_reason = reason


def _hear_how_streams_finish() -> None:
    handle = ChatCmplStreamHandler.handle_stream

    async def noted(chunks: Any) -> AsyncIterator[Any]:
        async for chunk in chunks:
            _note_finish(chunk)
            yield chunk

    def handle_noted(response: Any, stream: Any, *args: Any, **options: Any) -> Any:
        return handle(response, noted(stream), *args, **options)

    ChatCmplStreamHandler.handle_stream = staticmethod(handle_noted)


def _hear_how_completions_finish() -> None:
    """Before each call, since a model's module may be imported only when it is chosen."""
    for module, name, method in _CHAT_COMPLETIONS:
        if hasattr(kind := getattr(sys.modules.get(module), name, None), method):
            _note_finishes_of(kind, method)


@cache
def _note_finishes_of(kind: type, method: str) -> None:
    fetch = getattr(kind, method)

    @wraps(fetch)
    async def fetch_noted(*args: Any, **options: Any) -> Any:
        _note_finish(completion := await fetch(*args, **options))
        return completion

    setattr(kind, method, fetch_noted)


def _model_of(selected: Any) -> tuple[str, str | None]:
    """The name that its provider is given, and the provider if the selection names one."""
    name = (
        selected if isinstance(selected, str | None) else getattr(selected, "model", type(selected).__name__)
    )
    name = text(name or get_default_model()).removeprefix("litellm/").removeprefix("any-llm/")
    is_routed = isinstance(selected, str) or not type(selected).__name__.startswith("OpenAI")
    provider, _, model = name.partition("/")
    return (model, provider) if model and is_routed else (name, None)


class _Hooks(agents.RunHooks):
    def __init__(self, invocation: _Invocation, theirs: Any, config: Any, marker: CallMarker) -> None:
        self._invocation, self._theirs, self._config, self._marker = invocation, theirs, config, marker

    async def on_agent_start(self, *event: Any) -> None:
        await self._theirs.on_agent_start(*event)

    async def on_agent_end(self, *event: Any) -> None:
        await self._theirs.on_agent_end(*event)

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        with _as_its_own():
            self._invocation.run.step(f"handoff to {to_agent.name}")
        await self._theirs.on_handoff(context=context, from_agent=from_agent, to_agent=to_agent)

    async def on_llm_start(self, context: Any, agent: Any, system_prompt: Any, input_items: Any) -> None:
        await self._theirs.on_llm_start(context, agent, system_prompt, input_items)
        name, provider = _model_of(self._config.model or agent.model)
        hosted = [tool.name for tool in agent.tools if isinstance(tool, _HOSTED_TOOLS)]
        call = self._invocation.model(
            name, provider, {"instructions": system_prompt, "input": input_items}, hosted
        )
        with _as_its_own():
            self._invocation.model_call = await call.skippable().__aenter__()
        call._marker, self._marker.is_open = self._marker, True
        self._invocation.finish_reason = None
        _hear_how_completions_finish()

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        call, self._invocation.model_call = self._invocation.model_call, None
        if call:
            usage = response.usage if response.usage.total_tokens else None  # zeros stand for no report
            # Where no finish reason was heard, a reply that fills `max_tokens` was cut off there.
            limit = agent.model_settings.resolve(self._config.model_settings).max_tokens
            is_full = limit and response.usage.output_tokens >= limit
            finish = self._invocation.finish_reason or ("length" if is_full else None)
            finish = reply_of(call._answer).finish_reason if call._answer else finish
            said = "".join(filter(None, map(agents.ItemHelpers.extract_last_text, response.output)))
            self._invocation.replied(call, {"output": response.output, "finish_reason": finish}, said, usage)
            await call.__aexit__(None, None, None)
        await self._theirs.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        await self._theirs.on_tool_start(context, agent, tool)
        await self._begin_tool(context, tool)

    async def _begin_tool(self, context: Any, tool: Any) -> None:
        call_id, arguments = getattr(context, "tool_call_id", None), getattr(context, "tool_arguments", None)
        call = self._invocation.tool(tool.name, unpacked(arguments), call_id)
        if isinstance(tool, agents.FunctionTool):
            call.skippable()
        with _as_its_own():
            try:
                await call.__aenter__()
            except endings.ApprovalRejected as rejection:
                if not (call_id and isinstance(tool, agents.FunctionTool)):
                    raise
                self._invocation.rejections[call_id] = str(rejection)
                return
        self._invocation.tools.setdefault(call_id or tool.name, []).append(call)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
        key, tools = getattr(context, "tool_call_id", None) or tool.name, self._invocation.tools
        if self._invocation.rejections.pop(key, None):
            await self._theirs.on_tool_end(context, agent, tool, result)
            return
        if key not in tools:  # a sub-agent that was resumed has no second start
            await self._begin_tool(context, tool)
        call = tools[key].pop(0)
        if not tools[key]:
            del tools[key]
        call.output, timeout_s = result, getattr(tool, "timeout_seconds", None)
        if timeout_s and time.perf_counter() - call._began >= timeout_s:  # that too becomes a result
            call.fail(result)
        await call.__aexit__(None, None, None)
        await self._theirs.on_tool_end(context, agent, tool, result)
