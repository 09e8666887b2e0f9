"""In a rerun, LangChain runs a copy of each model and tool, whose innermost methods answer from the record.

All around them stays real: callbacks, streams, and the checks of arguments.
"""

import copy
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from functools import wraps
from typing import Any, get_args, get_origin
from uuid import UUID

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, messages_from_dict
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.tools import BaseTool, ToolException

from attestream.arguments import texts
from attestream.integrations.activity import FrameworkCall
from attestream.integrations.replies import Reply, arguments_as_text, as_the_model_saw, reply_of, result_of
from attestream.rerunning.answers import Answer, Obstacle, streamed
from attestream.rerunning.current import rerunning
from attestream.rerunning.restoring import UNDECLARED, return_type

_TICKET = "attestream_rerun"
_MODEL_ENTRIES = (
    "generate",
    "agenerate",
    "stream",
    "astream",
    "_chat_model_stream_v3",
    "_achat_model_stream_v3",
)
_COMMAND_FIELDS = {"graph", "update", "resume", "goto"}


class _Ticket(str):
    """Goes with a copy's metadata to the callback that begins its calls. Other callbacks see a string."""

    def __init__(self, _: str) -> None:
        self.calls: dict[UUID, FrameworkCall] = {}
        self.is_used = False

    def answer(self, run_manager: Any) -> Answer | None:
        self.is_used = True
        run_id = run_manager.run_id if run_manager else next(iter(self.calls), None)
        call = self.calls.pop(run_id, None) if run_id else None
        return call._answer if call else None

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def offer_answer(call: FrameworkCall, event: dict[str, Any]) -> None:
    """A call that does not come from a copy stays one whose body cannot be skipped."""
    if isinstance(ticket := (event.get("metadata") or {}).get(_TICKET), _Ticket) and not ticket.is_used:
        ticket.calls[event["run_id"]] = call.skippable()


def run_copies_in_reruns() -> None:
    for name in _MODEL_ENTRIES:
        if hasattr(BaseChatModel, name):
            setattr(BaseChatModel, name, _on_a_copy(getattr(BaseChatModel, name), _model_copy))
    for name in ("run", "arun"):
        setattr(BaseTool, name, _on_a_copy(getattr(BaseTool, name), _tool_copy))


def _on_a_copy(method: Any, copied: Callable[[Any], Any]) -> Any:
    def blocking(self: Any, /, *args: Any, **options: Any) -> Any:
        return method(copied(self) if rerunning.get() else self, *args, **options)

    async def awaited(self: Any, /, *args: Any, **options: Any) -> Any:
        return await blocking(self, *args, **options)

    return wraps(method)(awaited if inspect.iscoroutinefunction(method) else blocking)


def _copy(original: Any, answering: Mapping[str, Callable[[Answer, dict[str, Any]], Any]]) -> Any:
    copied, ticket = copy.copy(original), _Ticket("true")

    def stand_in(real: Any, answered: Callable[[Answer, dict[str, Any]], Any]) -> Any:
        @wraps(real)  # LangChain reads from the signature what to pass
        def method(*args: Any, **options: Any) -> Any:
            answer = ticket.answer(options.get("run_manager"))
            return answered(answer, options) if answer else real(*args, **options)

        return method

    vars(copied)["metadata"] = {**(original.metadata or {}), _TICKET: ticket}
    vars(copied).update({name: stand_in(getattr(original, name), each) for name, each in answering.items()})
    return copied


def _awaited(answered: Callable[..., Any]) -> Callable[..., Any]:
    async def awaited(*given: Any) -> Any:
        return answered(*given)

    return awaited


def _model_copy(model: Any) -> Any:
    answering = {
        "_generate": _whole,
        "_agenerate": _awaited(_whole),
        "_stream": _chunks,
        "_astream": _async_chunks,
    }
    copied = _copy(model, answering)
    vars(copied).update(cache=False, _stream_chat_model_events=None, _astream_chat_model_events=None)
    return copied


def _about(reply: Reply, options: dict[str, Any]) -> dict[str, Any]:
    usage = {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens}
    is_parsed = reply.data is not None and options.get("response_format")
    return {
        "response_metadata": {"finish_reason": reply.finish_reason or "stop"},
        "usage_metadata": usage | {"total_tokens": sum(usage.values())},
        "additional_kwargs": ({"parsed": reply.data} if is_parsed else {})
        | texts(reasoning_content=reply.reasoning),
    }


def _whole(answer: Answer, options: dict[str, Any]) -> Any:
    reply = reply_of(answer)
    calls = [{"name": each.name, "args": each.arguments, "id": each.id} for each in reply.tool_calls]
    valid = [each for each in calls if isinstance(each["args"], dict)]
    invalid = [each | {"args": str(each["args"]), "error": None} for each in calls if each not in valid]
    message = AIMessage(reply.text, tool_calls=valid, invalid_tool_calls=invalid, **_about(reply, options))
    return ChatResult(generations=[ChatGeneration(message=message)])


def _chunks(answer: Answer, options: dict[str, Any]) -> Iterator[Any]:
    reply = reply_of(answer)
    yield from (ChatGenerationChunk(message=AIMessageChunk(piece)) for piece in reply.pieces)
    calls = [
        {"name": each.name, "args": arguments_as_text(each), "id": each.id, "index": index}
        for index, each in enumerate(reply.tool_calls)
    ]
    yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=calls, **_about(reply, options)))


def _async_chunks(answer: Answer, options: dict[str, Any]) -> AsyncIterator[Any]:
    return streamed(_chunks(answer, options))


def _tool_copy(tool: Any) -> Any:
    def result(answer: Answer, _: object) -> Any:
        if answer.error and "type" not in answer.error:
            vars(copied)["handle_tool_error"] = True
            raise ToolException(answer.output)
        if isinstance(output := answer.output, dict) and output.keys() == _COMMAND_FIELDS:
            return _command(answer, output)
        function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run
        answer.raise_if_failed(function)
        is_for_a_model = answer.call.fields.get("tool_call_id")
        if is_for_a_model and isinstance(output, dict) and output.keys() == {"content", "artifact"}:
            vars(copied)["response_format"] = "content_and_artifact"  # it may have made the message itself
            return output["content"], answer.typed(output["artifact"], _artifact_type(function))
        if tool.response_format == "content_and_artifact":
            return output, None
        if is_for_a_model and isinstance(output, str):
            return output  # as the model was given it
        return as_the_model_saw(answer, result_of(answer, function))

    copied = _copy(tool, {"_run": result, "_arun": _awaited(result)})
    return copied


def with_artifact(message: Any) -> object:
    """What to record of a tool's message. The model is not shown its artifact, but the code may read it."""
    if message.artifact is None or message.status == "error":
        return message.content
    return {"content": message.content, "artifact": message.artifact}


def _artifact_type(function: object) -> object:
    declared = return_type(function)
    return get_args(declared)[-1] if get_origin(declared) is tuple else UNDECLARED


def _command(answer: Answer, fields: dict[str, Any]) -> Any:
    from langgraph.types import Command

    if "Send(" in str(fields["goto"]):
        raise answer.refuse(Obstacle("cut_short", "the Send in its Command was recorded only as text"))
    update = fields["update"]
    if isinstance(update, dict) and isinstance(listed := update.get("messages"), list):
        update = update | {"messages": list(map(_message, listed))}
    return Command(**fields | {"update": update})


def _message(value: Any) -> Any:
    is_message = isinstance(value, dict) and {"type", "content", "id"} <= value.keys()
    return messages_from_dict([{"type": value["type"], "data": value}])[0] if is_message else value
