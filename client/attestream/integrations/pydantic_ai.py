"""Pydantic AI, through a capability that is added to every run of an agent."""

import copy
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, nullcontext
from functools import wraps
from typing import Any

from pydantic_ai import Agent, DeferredToolRequests, ToolApproved, exceptions
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel

from attestream.approvals import Answer
from attestream.endings import ApprovalRejected
from attestream.integrations.activity import FrameworkCall
from attestream.integrations.invocation import Integration, Invocation
from attestream.integrations.pydantic_ai_rerun import AnswerStream, response_from, tool_result
from attestream.ledger import Recording
from attestream_contracts.messages.message import unpacked

__all__ = ["instrument"]

_PYDANTIC_AI = Integration("pydantic-ai", "pydantic_ai")


def instrument(ledger: Recording | None = None, *, mutating: Collection[str] = ()) -> None:
    """Record and bound every agent's runs from now on. `mutating` names what `read_only` forbids."""
    if _PYDANTIC_AI.switch_on(ledger, mutating):
        # There is no list of capabilities for all agents, but each way to run one comes to this method.
        unrecorded = Agent.iter

        @wraps(unrecorded)
        def recorded(*args: Any, capabilities: Any = None, **options: Any) -> Any:
            return unrecorded(
                *args,
                capabilities=[*(capabilities or ()), _Recording(options.get("deferred_tool_results"))],
                **options,
            )

        Agent.iter = recorded


class _Recording(AbstractCapability):
    """Of one run. It is innermost, so that it sees the calls that other capabilities really make."""

    _invocation: Invocation

    def __init__(self, results: Any = None) -> None:
        self._decisions = getattr(results, "approvals", None)
        self._validated: dict[str, object] = {}
        """By call: the arguments that its tool would get, which are the ones to approve."""

    def get_ordering(self) -> Any:
        return CapabilityOrdering(position="innermost")

    async def wrap_run(self, ctx: Any, *, handler: Any) -> Any:
        earlier = [message.run_id for message in ctx.messages[-2:] if message.run_id]
        self._invocation = invocation = Invocation(
            _PYDANTIC_AI,
            ctx.agent and ctx.agent.name,
            ctx.prompt,
            conversation=ctx.conversation_id,
            resumes=earlier,
            answers=self._answer_to if self._decisions else None,
        )
        async with invocation:
            result = await handler()
            if isinstance(pending := result.output, DeferredToolRequests):
                asked = [f"Approval of {_shown(call)}" for call in pending.approvals]
                asked += [f"The result of {_shown(call)}" for call in pending.calls]
                for call in pending.approvals:
                    arguments = self._validated.get(call.tool_call_id, unpacked(call.args))
                    invocation.asks(call.tool_name, arguments, call.tool_call_id)
                invocation.paused(ctx.run_id, "\n".join(asked))
            else:
                invocation.answered(result.output)
            return result

    def _answer_to(self, call_id: str) -> Answer | None:
        if (decision := (self._decisions or {}).get(call_id)) is None:
            return None
        if isinstance(decision, ToolApproved):
            return Answer(True if decision.override_args is None else None)
        return Answer(decision is True, getattr(decision, "message", None))

    async def after_tool_validate(self, ctx: Any, *, call: Any, tool_def: Any, args: Any) -> Any:
        self._validated[call.tool_call_id] = args
        return args

    def get_wrapper_model(self, model: Any) -> Any:
        if not isinstance(model, FallbackModel):
            return _RecordedModel(model, self)
        each_recorded = copy.copy(model)  # each of its models is a call of its own, and may be forbidden
        each_recorded.models = [self.get_wrapper_model(each) for each in model.models]
        return each_recorded

    async def wrap_tool_execute(self, ctx: Any, *, call: Any, tool_def: Any, args: Any, handler: Any) -> Any:
        self._validated.pop(call.tool_call_id, None)
        try:
            return await self._execute(ctx, call, args, handler)
        except ApprovalRejected as rejection:
            raise exceptions.ToolFailed(str(rejection)) from None

    async def _execute(self, ctx: Any, call: Any, args: Any, handler: Any) -> Any:
        async with self._invocation.tool(call.tool_name, args, call.tool_call_id).skippable() as recorded:
            try:
                answer = recorded._answer
                result = tool_result(answer, ctx, call.tool_name) if answer else await handler(args)
                recorded.output = result
            except (exceptions.ApprovalRequired, exceptions.CallDeferred):
                recorded.put_off()
                raise
            return result


def _shown(call: Any) -> str:
    return f"{call.tool_name}({call.args_as_json_str()})"


class _RecordedModel(WrapperModel):
    def __init__(self, wrapped: Any, recording: _Recording) -> None:
        super().__init__(wrapped)
        self._recording = recording

    def _call(self, messages: Any, parameters: Any) -> FrameworkCall:
        request = {"instructions": getattr(messages[-1], "instructions", None), "messages": messages}
        hosted = [tool.kind for tool in parameters.native_tools]
        return self._recording._invocation.model(self.model_name, self.system, request, hosted).skippable()

    def _replied(self, call: FrameworkCall, response: Any) -> None:
        usage = response.usage if response.usage.total_tokens else None  # zeros stand for no report
        self._recording._invocation.replied(call, response, response.text, usage)

    async def request(self, messages: Any, model_settings: Any, model_request_parameters: Any) -> Any:
        async with self._call(messages, model_request_parameters) as call:
            if call._answer:
                response = response_from(call._answer, self)
            else:
                response = await super().request(messages, model_settings, model_request_parameters)
            self._replied(call, response)
            return response

    @asynccontextmanager
    async def request_stream(
        self, messages: Any, model_settings: Any, model_request_parameters: Any, run_context: Any = None
    ) -> AsyncIterator[Any]:
        async with (
            self._call(messages, model_request_parameters) as call,
            nullcontext(AnswerStream(call._answer, self, model_request_parameters))
            if call._answer
            else super().request_stream(
                messages, model_settings, model_request_parameters, run_context
            ) as stream,
        ):
            try:
                yield stream
            finally:
                self._replied(call, stream.get())
