"""In a rerun, Pydantic AI gets the record's responses and results."""

import re
from collections.abc import AsyncIterator
from typing import Any

from pydantic_ai import (
    ModelResponse,
    RequestUsage,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturn,
    exceptions,
)
from pydantic_ai.models import CompletedStreamedResponse, StreamedResponse

from attestream.integrations.replies import Reply, reply_of, result_of
from attestream.rerunning.answers import Answer

_HTTP_ERROR = re.compile(r"status_code: (\d+), model_name: (.*?), body: (.*)", re.DOTALL)


def _reply(answer: Answer) -> Reply:
    if found := _HTTP_ERROR.fullmatch(str(answer.error.get("message"))):
        categories = getattr(exceptions, "_HTTP_CATEGORY_CLASSES", {}).values()
        named = (kind for kind in categories if kind.__name__ == answer.error.get("type"))
        raise next(named, exceptions.ModelHTTPError)(int(found[1]), found[2], found[3])
    return reply_of(answer)


def _response(reply: Reply, model: Any) -> Any:
    parts = [ThinkingPart(reply.reasoning)] if reply.reasoning else []
    parts += [TextPart(reply.text)] if reply.text else []
    parts += (ToolCallPart(call.name, call.arguments, call.id) for call in reply.tool_calls)
    usage = RequestUsage(input_tokens=reply.input_tokens, output_tokens=reply.output_tokens)
    about = {
        "model_name": model.model_name,
        "provider_name": model.system,
        "finish_reason": reply.finish_reason,
    }
    return ModelResponse(parts, usage=usage, **about)


def response_from(answer: Answer, model: Any) -> Any:
    return _response(_reply(answer), model)


class AnswerStream(CompletedStreamedResponse):
    """Its text comes in pieces, and `get` has only what has come."""

    def __init__(self, answer: Answer, model: Any, parameters: Any) -> None:
        self._reply = _reply(answer)
        super().__init__(_response(self._reply, model), model_request_parameters=parameters)
        self.finish_reason = self._reply.finish_reason

    async def _get_event_iterator(self) -> AsyncIterator[Any]:
        for part in self.response.parts:
            if not isinstance(part, TextPart):
                yield self._parts_manager.handle_part(vendor_part_id=None, part=part)
                continue
            for piece in self._reply.pieces:
                for event in self._parts_manager.handle_text_delta(vendor_part_id="text", content=piece):
                    yield event

    def get(self) -> Any:
        return StreamedResponse.get(self)


def tool_result(answer: Answer, context: Any, name: str) -> Any:
    """The framework had wrapped these two failures when they were recorded, and will again."""
    signal = {"ToolRetryError": exceptions.ModelRetry, "ToolFailedError": exceptions.ToolFailed}
    if kind := signal.get(str(answer.error.get("type"))):
        raise kind(answer.error["message"])
    result = result_of(answer, _function_of(context, name))
    context.usage.tool_calls += 1
    if isinstance(result, dict) and result.get("kind") == "tool-return" and "return_value" in result:
        return ToolReturn(**result)
    return result


def _function_of(context: Any, name: str) -> Any:
    """None for a tool of a server's."""
    for toolset in getattr(context.agent, "toolsets", ()):
        if tool := getattr(toolset, "tools", {}).get(name):
            return getattr(tool, "function", None)
    return None
