"""In a rerun, the OpenAI Agents SDK gets the record's responses and results."""

from collections.abc import AsyncIterator, Callable, Iterator
from functools import wraps
from typing import Any

import agents
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.run_internal import run_loop
from openai._models import construct_type
from openai.types.responses import Response, ResponseStreamEvent

from attestream.integrations.replies import Reply, arguments_as_text, as_the_model_saw, reply_of, result_of
from attestream.rerunning.answers import Answer, streamed


def answer_models(answer_here: Callable[[], Answer | None]) -> None:
    """No hook can give a model's response, but the loop gets each through one of two functions."""
    get_response, stream_response = run_loop.get_response_with_retry, run_loop.stream_response_with_retry

    @wraps(get_response)
    async def get_or_answer(**options: Any) -> Any:
        if (answer := answer_here()) is None:
            return await get_response(**options)
        reply = reply_of(answer)
        tokens = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
        usage = agents.Usage(requests=1, total_tokens=sum(tokens.values()), **tokens)
        return agents.ModelResponse(
            construct_type(value=_response(reply), type_=Response).output, usage, None
        )

    @wraps(stream_response)
    def stream_or_answer(**options: Any) -> AsyncIterator[Any]:
        answer = answer_here()
        return streamed(_events(answer)) if answer else stream_response(**options)

    run_loop.get_response_with_retry, run_loop.stream_response_with_retry = get_or_answer, stream_or_answer


def _response(reply: Reply) -> dict[str, Any]:
    part = {"type": "output_text", "text": reply.text, "annotations": [], "logprobs": []}
    items: list[dict[str, Any]] = [{"type": "message", "role": "assistant", "content": [part]}]
    items = items if reply.text or not reply.tool_calls else []
    for call in reply.tool_calls:
        items.append({"type": "function_call", "call_id": call.id, "name": call.name})
        items[-1]["arguments"] = arguments_as_text(call)
    usage = {
        "input_tokens": reply.input_tokens,
        "output_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    done = {"id": FAKE_RESPONSES_ID, "status": "completed"}  # the SDK leaves this id out of a real request
    return done | {"object": "response", "output": [done | item for item in items], "usage": usage}


def _events(answer: Answer) -> Iterator[Any]:
    for number, (name, fields) in enumerate(_event_fields(reply_of(answer))):
        event = {"type": f"response.{name}", "sequence_number": number, **fields}
        yield construct_type(value=event, type_=ResponseStreamEvent)


def _event_fields(reply: Reply) -> Iterator[tuple[str, dict[str, Any]]]:
    response = _response(reply)
    yield "created", {"response": response | {"status": "in_progress", "output": [], "usage": None}}
    for index, item in enumerate(response["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            [part], place = item["content"], place | {"content_index": 0}
            yield "output_item.added", {"output_index": index, "item": item | {"content": []}}
            yield "content_part.added", place | {"part": part | {"text": ""}}
            yield from (
                ("output_text.delta", place | {"delta": each, "logprobs": []}) for each in reply.pieces
            )
            yield "output_text.done", place | {"text": reply.text, "logprobs": []}
            yield "content_part.done", place | {"part": part}
        else:
            yield "output_item.added", {"output_index": index, "item": item | {"arguments": ""}}
            yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
            yield "function_call_arguments.done", place | {"arguments": item["arguments"]}
        yield "output_item.done", {"output_index": index, "item": item}
    yield "completed", {"response": response}


async def tool_result(answer: Answer, tool: Any, context: Any) -> Any:
    """A recorded failure goes to the tool's own handler, as it did then."""
    as_result = agents.tool._FunctionToolInvocationResult
    function = getattr(tool.on_invoke_tool, "_get_wrapped_callable", lambda: None)()
    try:
        return as_result(as_the_model_saw(answer, result_of(answer, function)), bool(answer.error))
    except Exception as error:
        handle = agents.tool.maybe_invoke_function_tool_failure_error_function
        if (told := await handle(function_tool=tool, context=context, error=error)) is None:
            raise
        return as_result(told, is_sdk_generated_error=True)
