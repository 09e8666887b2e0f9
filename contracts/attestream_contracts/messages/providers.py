"""Messages out of the requests, responses and histories of providers and frameworks.

Shapes are told apart by their keys, since nothing says which library wrote a value. One that is no known
shape is never dropped: it is a single message, with the value as its content.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec import ValidationError, convert
from msgspec.structs import replace

from attestream_contracts.messages.message import Message, Speaker, ToolCall, expanded, message_of, unpacked

Object = dict[str, Any]

_SPEAKERS: dict[str, Speaker] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "ai", "model", "chatbot", "tool-call"), "assistant"),
    **dict.fromkeys(("tool", "function", "tool-response"), "tool"),
}
_CONTENT = ("content", "parts", "blocks", "contents", "text", "refusal")
_SPEECH = {*_CONTENT, "tool_calls", "function_call"}
_WITHOUT_CONTENT = {"role", "finish_reason", "tool_call_id"}
_FINISH = ("finish_reason", "finishReason", "stop_reason", "stopReason", "done_reason")
_INSTRUCTIONS = ("system", "instructions", "system_instruction", "systemInstruction", "system_prompt")
_HISTORIES = ("messages", "contents", "input", "inputs", "prompt", "prompts", "new_message", "kwargs", "args")
_REPLIES = ("choices", "candidates", "generations", "output", "outputs", "messages", "message", "update")
_MAX_WRAPPERS = 8

# A part's type, in lowercase and without `-` or `_`. Gemini and Bedrock have it as the part's only key.
_TEXTS = {"text", "inputtext", "outputtext", "summarytext", "reasoningtext", "refusal", "userprompt", "json"}
_THOUGHTS = {"thinking", "reasoning", "redactedthinking", "reasoningcontent"}
_CALLS = {
    "toolcall",
    "tooluse",
    "functioncall",
    "customtoolcall",
    "servertooluse",
    "servertoolcall",
    "mcpcall",
}
_RESULTS = {"toolresult", "toolreturn", "toolcallresponse", "functionresponse", "functioncalloutput"}
_RESULTS |= {"customtoolcalloutput", "servertoolcallresponse", "websearchtoolresult", "retryprompt"}
_MEDIA = {
    **dict.fromkeys(("image", "imageurl", "inputimage"), "image"),
    **dict.fromkeys(("audio", "inputaudio", "audiourl"), "audio"),
    **dict.fromkeys(("video", "videourl"), "video"),
    **dict.fromkeys(("file", "inputfile", "document", "documenturl", "filedata", "inlinedata"), "file"),
    **dict.fromkeys(("blob", "uri", "binary"), "file"),
}
_PARTS = _TEXTS | _THOUGHTS | _CALLS | _RESULTS | {"systemprompt", *_MEDIA}
_PART_EXTRAS = {"thought", "thought_signature", "thoughtSignature"}
_CALL_ID = ("tool_call_id", "toolCallId", "call_id", "tool_use_id", "toolUseId", "id")
_TOOL = ("name", "toolName", "tool_name", "tool.name")
_ARGUMENTS = ("arguments", "args", "input", "tool_kwargs", "tool.args")
_RESULT = ("response", "result", "output", "content")


def known_messages(value: Any, role: Speaker, wrappers: int = _MAX_WRAPPERS) -> list[Message] | None:
    """Those of a value that has a known shape, else None. `role` speaks where the value names nobody."""
    value = unpacked(value)
    if not wrappers or not isinstance(value, list | dict):
        return None
    if isinstance(value, list):
        return _in_list(value, role, wrappers - 1)
    if speaker := _speaker(fields := _own_fields(value)):
        return message_from(fields, speaker)
    if _type(value) in _CALLS | _RESULTS | _THOUGHTS:  # an item of OpenAI's Responses
        return message_from({"content": [value]}, "assistant")
    if role == "assistant":
        return _in_response(value, wrappers - 1)
    return _in_request(value, role, wrappers - 1)


def any_messages(value: Any, role: Speaker) -> list[Message]:
    if (found := known_messages(value, role)) is not None:
        return found
    return [] if value in (None, "", [], {}) else message_from({"content": value}, role)


def first(fields: Object, names: Iterable[str]) -> Any:
    for name in names:  # a generator would double the cost of reading a history
        if (value := fields.get(name)) is not None:
            return value
    return None


def _word(fields: Object, names: Iterable[str]) -> str | None:
    return found if isinstance(found := first(fields, names), str) and found else None


def _object(value: Any) -> Object:
    return value if isinstance(value, dict) else {}


def _in_list(items: list[Any], role: Speaker, wrappers: int) -> list[Message] | None:
    if len(items) == 2 and isinstance(items[0], str) and items[0] in _SPEAKERS:  # LangChain's pairs
        return message_from({"content": items[1]}, _SPEAKERS[items[0]])
    found = [known_messages(item, role, wrappers) for item in items]
    if all(known is None for known in found):
        return None
    return joined(
        message
        for item, known in zip(items, found, strict=True)
        for message in (message_from({"content": item}, role) if known is None else known)
    )


def joined(messages: Iterable[Message]) -> list[Message]:
    """Some APIs give a reply's reasoning, text and calls as separate items. They are one message."""
    whole: list[Message] = []
    calls: list[list[ToolCall]] = []
    for message in messages:
        last = whole[-1] if whole else None
        if last and last.role == message.role == "assistant" and not (last.text and message.text):
            whole[-1] = replace(
                message if message.text else last,
                reasoning="\n".join(filter(None, (last.reasoning, message.reasoning))) or None,
                finish_reason=message.finish_reason or last.finish_reason,
            )
            calls[-1] += message.tool_calls
        else:
            whole.append(message)
            calls.append(list(message.tool_calls))
    return [
        replace(each, tool_calls=tuple(its)) if its else each for each, its in zip(whole, calls, strict=True)
    ]


def _in_request(request: Object, role: Speaker, wrappers: int) -> list[Message] | None:
    told = first(request, _INSTRUCTIONS) or first(_object(request.get("config")), _INSTRUCTIONS)
    system = message_from(told if _object(told).get("parts") else {"content": told}, "system") if told else []
    for name in _HISTORIES:
        if found := known_messages(request.get(name), role, wrappers):
            return system + found
    # A bare prompt. Beside other members it may be one argument of many, and those must not be lost.
    prompt = first(request, _HISTORIES[:6])
    if prompt and (system or "model" in request or len(request) == 1):
        return system + any_messages(prompt, role)
    return None


def settings_in(request: Object) -> Object:
    """All of a request that is not read as its messages, such as `temperature`."""
    given = [name for name in _HISTORIES if request.get(name)]
    history = given[0] if given else None
    if len(given) > 1:
        history = next((name for name in given if known_messages(request[name], "user")), history)
    if history is None or _speaker(_own_fields(request)):
        return {}
    told = next((name for name in _INSTRUCTIONS if request.get(name) is not None), None)
    rest = {name: value for name, value in request.items() if name not in (history, told)}
    wrapped = settings_in(_object(request[history]))
    return rest | {history: wrapped} if wrapped else rest


def _in_response(response: Object, wrappers: int) -> list[Message] | None:
    found = next(filter(None, (known_messages(response.get(n), "assistant", wrappers) for n in _REPLIES)), [])
    if not found and _speaker(content := _object(response.get("content"))):  # a candidate of Gemini's
        found = message_from(content, "assistant")
    if not found and (_finish(response) or response.get("type") == "Generation"):
        found = message_from({"content": first(response, ("message", *_CONTENT))}, "assistant")
    is_empty = "generations" in response or response.get("choices") == []  # of a call that failed
    return finished(found, _finish(response)) or ([] if is_empty else None)


def finished(messages: list[Message], reason: str | None) -> list[Message]:
    """With the reason on the reply, which may be one that said nothing."""
    if not reason:
        return messages
    if messages and messages[-1].role == "assistant":
        return [*messages[:-1], replace(messages[-1], finish_reason=messages[-1].finish_reason or reason)]
    return [*messages, Message("assistant", "", finish_reason=reason)]


def _finish(fields: Object) -> str | None:
    if fields.get("object") == "response":
        return _word(_object(fields.get("incomplete_details")), ("reason",)) or _word(fields, ("status",))
    return _word(fields, _FINISH) or _word(
        _object(first(fields, ("response_metadata", "generation_info"))), _FINISH
    )


def _own_fields(value: Object) -> Object:
    """LangChain serialises a message inside a wrapper, in two ways."""
    if "lc" in value and isinstance(path := value.get("id"), list) and path:
        return _object(value.get("kwargs")) | {"type": path[-1]}
    if len(value) == 2 and "type" in value and "content" in _object(value.get("data")):
        return _object(value["data"]) | {"type": value["type"]}
    return value


def _speaker(fields: Object) -> Speaker | None:
    if _SPEECH.isdisjoint(fields) and not ("role" in fields and _WITHOUT_CONTENT.issuperset(fields)):
        return None
    if "parts" in fields and fields.get("kind") in ("request", "response"):  # Pydantic AI's own
        return "user" if fields["kind"] == "request" else "assistant"
    word = (_word(fields, ("role", "type")) or "").lower().removeprefix("messagerole.")
    return _SPEAKERS.get(word.removesuffix("chunk").removesuffix("message"))


def _type(part: Any) -> str | None:
    """Of a part of a message, if it is a known one."""
    if not isinstance(part, dict):
        return None
    named = _word(part, ("type", "part_kind", "block_type"))
    if named is None:
        keys = [key for key, value in part.items() if value is not None and key not in _PART_EXTRAS]
        named = keys[0] if len(keys) == 1 else "toolcall" if part.keys() & {"toolName", "tool.args"} else ""
    word = named.lower().replace("_", "").replace("-", "")
    return word if word in _PARTS else None


def _body(part: Object) -> Object:
    """A part's fields, also where they lie under the key that names its type."""
    inner = (value for key, value in part.items() if isinstance(value, dict) and _type({key: value}))
    return part if "type" in part or "part_kind" in part else next(inner, part)


def message_from(fields: Object, role: Speaker) -> list[Message]:
    """One message as a provider has it. The tools' results among its parts become messages before it."""
    if "text" in fields and fields.keys() & {"data", "media", "failed"}:  # our own shape
        with suppress(ValidationError):
            return [convert(fields, Message)]
    content = unpacked(first(fields, _CONTENT))
    parts = content if isinstance(content, list) and any(map(_type, content)) else None
    if role == "tool" and not (parts and any(_type(part) in _RESULTS for part in parts)):
        return [_result(fields | _object(fields.get("additional_kwargs")), content)]
    before, message = _from_parts(parts, role) if parts else ([], message_of(role, content or ""))
    calls = _calls(fields) or message.tool_calls  # LangChain has them in both places
    reasoning = message.reasoning or _word(fields, ("reasoning_content", "reasoning"))
    message = replace(message, tool_calls=calls, reasoning=reasoning, finish_reason=_finish(fields))
    return before if message == Message(role, "") else [*before, message]


def _from_parts(parts: list[Any], role: Speaker) -> tuple[list[Message], Message]:
    before: list[Message] = []
    texts, thoughts, calls, media = [], [], [], []
    for part in parts:
        kind = _type(part)
        if kind is None:
            texts.append(part)
        elif kind in _THOUGHTS or part.get("thought") is True:
            thoughts.append(_thought(_body(part)))
        elif kind in _TEXTS:
            texts.append(first(part, ("text", "content", "refusal", "value", "json")))
        elif kind in _CALLS:
            calls.append(_call(_body(part)))
        elif kind == "systemprompt" or (kind == "retryprompt" and not part.get("tool_name")):
            before.append(message_of("system", part.get("content")))
        elif kind in _RESULTS:
            before.append(_result(body := _body(part), first(body, _RESULT)))
        else:
            media.append(_word(part, ("modality",)) or _MEDIA[kind])
    said = [message_of(role, text) for text in texts if text]
    return before, Message(
        role,
        "\n".join(each.text for each in said),
        next((each.data for each in said if each.data is not None), None),
        tuple(calls),
        reasoning="\n".join(filter(None, thoughts)) or None,
        media=tuple(media),
    )


def _thought(part: Object) -> str:
    thought = first(part, ("thinking", "reasoning", "text", "summary", "content", "reasoningText"))
    pieces = thought if isinstance(thought, list) else [thought]
    texts = (piece if isinstance(piece, str) else _word(_object(piece), ("text",)) for piece in pieces)
    return "\n".join(filter(None, texts))


def _calls(fields: Object) -> tuple[ToolCall, ...]:
    extra = _object(fields.get("additional_kwargs"))
    listed = unpacked(fields.get("tool_calls") or extra.get("tool_calls") or [fields.get("function_call")])
    return tuple(_call(call) for call in listed if isinstance(call, dict)) if isinstance(listed, list) else ()


def _call(call: Object) -> ToolCall:
    fields = call | _object(first(call, ("function", "custom")))
    return ToolCall(_word(fields, _TOOL) or "", expanded(first(fields, _ARGUMENTS)), _word(call, _CALL_ID))


def _result(fields: Object, content: Any) -> Message:
    result = result_of(content)
    failed = result.failed or fields.get("is_error") is True or fields.get("status") == "error"
    return replace(
        result,
        tool_call_id=_word(fields, _CALL_ID),
        name=_word(fields, _TOOL),
        failed=failed or _type(fields) == "retryprompt",
    )


def result_of(content: Any) -> Message:
    """What a tool returned. It is data, even where it looks like a conversation."""
    if isinstance(content := unpacked(content), str):
        return Message("tool", content)
    fields = _object(content)
    if "tool_call_id" in (own := _own_fields(fields)) and _speaker(own) == "tool":
        return _result(own, own.get("content"))
    if fields.keys() == {"type", "value"}:  # Vercel's
        return replace(result_of(fields["value"]), failed=str(fields["type"]).startswith("error"))
    if _are_plain_parts(fields.get("content")) and fields.keys() <= {
        "content",
        "isError",
        "is_error",
    }:  # MCP's
        return replace(result_of(fields["content"]), failed=first(fields, ("isError", "is_error")) is True)
    return _from_parts(content, "tool")[1] if _are_plain_parts(content) else message_of("tool", content)


def _are_plain_parts(content: Any) -> bool:
    """Texts and media with nothing beside them, such as a title, that reading them as parts would drop."""
    if not isinstance(content, list) or not content:
        return False
    return all(
        ((kind := _type(part)) in _MEDIA and "type" in part) or (kind in _TEXTS and _is_bare(part))
        for part in content
    )


def _is_bare(part: Object) -> bool:
    return sum(bool(value) for name, value in part.items() if name not in ("type", "id")) <= 1
