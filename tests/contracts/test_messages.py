"""Every provider's way of writing one exchange gives the same messages."""

import json
import random

import pytest
from msgspec import UNSET

from attestream_contracts.jsontext import encode, raw
from attestream_contracts.messages.message import Message, ToolCall, answer_of, prompt_of
from attestream_contracts.messages.reading import arguments_in, messages_in, result_in

RULE, ASK, FACT, ARGS = "Be brief.", "Rain in Bergen?", "wet", {"city": "Bergen"}
PACKED = json.dumps(ARGS)
CALL = {"id": "c1", "type": "function", "function": {"name": "sky", "arguments": PACKED}}
CHAT = [
    {"role": "system", "content": RULE},
    {"role": "user", "content": ASK},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": FACT},
]


def langchain(name, **fields):
    return {"lc": 1, "type": "constructor", "id": ["langchain", "schema", name], "kwargs": fields}


def turn(role, key, **part):
    return {"role": role, key: [part]}


def flattened(value, name):
    if not isinstance(value, dict | list):
        return {} if value is None else {name: value}
    members = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for at, member in members for key, leaf in flattened(member, f"{name}.{at}").items()}


REQUESTS = {
    "chat": {"model": "m", "messages": CHAT},
    "chat, encoded twice": json.dumps(json.dumps(CHAT)),
    "responses": {
        "instructions": RULE,
        "input": [
            turn("user", "content", type="input_text", text=ASK),
            {"type": "function_call", "id": "fc", "call_id": "c1", "name": "sky", "arguments": PACKED},
            {"type": "function_call_output", "call_id": "c1", "output": FACT},
        ],
    },
    "anthropic": {
        "system": [{"type": "text", "text": RULE}],
        "messages": [
            CHAT[1],
            turn("assistant", "content", type="tool_use", id="c1", name="sky", input=ARGS),
            turn(
                "user",
                "content",
                type="tool_result",
                tool_use_id="c1",
                content=[{"type": "text", "text": FACT}],
            ),
        ],
    },
    "gemini": {
        "config": {"system_instruction": RULE},
        "contents": [
            turn("user", "parts", text=ASK, function_call=None),
            turn("model", "parts", functionCall={"id": "c1", "name": "sky", "args": ARGS}),
            turn("user", "parts", function_response={"id": "c1", "response": {"result": FACT}}),
        ],
    },
    "bedrock": {
        "system": [{"text": RULE}],
        "messages": [
            turn("user", "content", text=ASK),
            turn("assistant", "content", toolUse={"toolUseId": "c1", "name": "sky", "input": ARGS}),
            turn("user", "content", toolResult={"toolUseId": "c1", "content": [{"text": FACT}]}),
        ],
    },
    "langchain": {
        "messages": [
            [
                langchain("SystemMessage", content=RULE),
                ["user", ASK],
                langchain(
                    "AIMessageChunk", content="", tool_calls=[{"name": "sky", "args": ARGS, "id": "c1"}]
                ),
                {"type": "tool", "data": {"content": FACT, "tool_call_id": "c1", "id": "m4"}},
            ]
        ]
    },
    "genai": {
        "gen_ai.system_instructions": json.dumps([{"type": "text", "content": RULE}]),
        "gen_ai.input.messages": [
            turn("user", "parts", type="text", content=ASK),
            turn("assistant", "parts", type="tool_call", id="c1", name="sky", arguments=PACKED),
            turn("user", "parts", type="tool_call_response", id="c1", result=FACT),
        ],
    },
    "genai events": [
        {"name": f"gen_ai.{each['role']}.message", "body": {k: v for k, v in each.items() if k != "role"}}
        for each in CHAT
    ],
    "openinference": flattened([{"message": each} for each in CHAT], "llm.input_messages"),
    "openinference, cut short": {
        "llm.input_messages.3.message.content": FACT,
        "input.value": json.dumps(CHAT),
    },
    "traceloop": flattened(CHAT, "gen_ai.prompt"),
    "vercel": [
        *CHAT[:2],
        turn("assistant", "content", type="tool-call", toolCallId="c1", toolName="sky", input=ARGS),
        turn("tool", "content", type="tool-result", toolCallId="c1", output={"type": "text", "value": FACT}),
    ],
    "pydantic": [
        {"kind": kind, "parts": parts}
        for kind, *parts in [
            (
                "request",
                {"part_kind": "system-prompt", "content": RULE},
                {"part_kind": "user-prompt", "content": ASK},
            ),
            (
                "response",
                {"part_kind": "tool-call", "tool_name": "sky", "args": PACKED, "tool_call_id": "c1"},
            ),
            ("request", {"part_kind": "tool-return", "content": FACT, "tool_call_id": "c1"}),
        ]
    ],
}
REPLY = {"role": "assistant", "content": "Yes."}
RESPONSES = {
    "chat": {"choices": [{"message": REPLY, "finish_reason": "cut"}]},
    "completion": {"choices": [{"text": "Yes.", "finish_reason": "cut"}]},
    "responses": {
        "object": "response",
        "instructions": RULE,
        "incomplete_details": {"reason": "cut"},
        "output": [
            {"type": "reasoning", "summary": []},
            turn("assistant", "content", type="output_text", text="Yes."),
        ],
    },
    "anthropic": turn("assistant", "content", type="text", text="Yes.") | {"stop_reason": "cut"},
    "gemini": {"candidates": [{"content": turn("model", "parts", text="Yes."), "finishReason": "cut"}]},
    "bedrock": {"output": {"message": turn("assistant", "content", text="Yes.")}, "stopReason": "cut"},
    "langchain": {
        "generations": [
            [{"generation_info": {"finish_reason": "cut"}, "message": langchain("AIMessage", content="Yes.")}]
        ]
    },
    "choice": {"events": [{"name": "gen_ai.choice", "body": {"message": REPLY, "finish_reason": "cut"}}]},
    "strands": [
        {"name": "gen_ai.choice", "attributes": {"message": '[{"text": "Yes."}]', "finish_reason": "cut"}}
    ],
    "traceloop": flattened([{"content": "Yes.", "finish_reason": "cut"}], "gen_ai.completion"),
}


@pytest.mark.parametrize("shape", REQUESTS)
def test_a_request_gives_its_history(shape):
    messages = messages_in(raw(REQUESTS[shape]), "user")
    assert [(each.role, each.text) for each in messages] == [
        ("system", RULE),
        ("user", ASK),
        ("assistant", ""),
        ("tool", FACT),
    ]
    assert messages[2].tool_calls == (ToolCall("sky", ARGS, "c1"),)
    assert messages[3].tool_call_id == "c1"
    assert (prompt_of(messages), answer_of(messages)) == (ASK, None)
    assert messages_in(raw(messages), "user") == messages


@pytest.mark.parametrize("shape", RESPONSES)
def test_a_response_gives_its_reply_and_why_it_ended(shape):
    assert messages_in(raw(RESPONSES[shape]), "assistant") == [
        Message("assistant", "Yes.", finish_reason="cut")
    ]


def test_a_value_of_no_known_shape_is_one_message_that_loses_nothing():
    order = {"prompt": "Refund it", "order": '{"items": ["kettle", 2]}'}
    (message,) = messages_in(raw(order), "user")
    assert message.text == "prompt: Refund it\norder:\nitems:\nkettle\n2"
    assert message.data == {"prompt": "Refund it", "order": {"items": ["kettle", 2]}}
    assert prompt_of(messages_in(raw({"question": ASK}), "user")) == ASK
    assert prompt_of(messages_in(raw("[not JSON"), "user")) == "[not JSON"
    assert messages_in(UNSET, "user") == []


def test_content_that_stayed_among_a_spans_attributes_is_found():
    details = {"name": "details", "attributes": {"gen_ai.input.messages": json.dumps(CHAT[:2])}}
    calls = json.dumps([{"toolCallId": "c1", "toolName": "sky", "input": PACKED}])
    attributes = raw(
        {"ai.response.toolCalls": calls, "ai.toolCall.result": '"wet"', "otel": {"events": [details]}}
    )
    assert prompt_of(messages_in(UNSET, "user", attributes)) == ASK
    assert messages_in(UNSET, "assistant", attributes)[0].tool_calls == (ToolCall("sky", ARGS, "c1"),)
    assert result_in(UNSET, attributes).text == FACT


def test_what_a_tool_takes_and_gives_is_data_with_its_digits():
    assert encode(arguments_in(raw('{"price": 1.10}'))) == b'{"price":1.10}'
    assert result_in(raw(CHAT[:2])).data == CHAT[:2]
    refusal = result_in(raw({"content": [{"type": "text", "text": "no"}], "isError": True}))
    assert (refusal.text, refusal.failed) == ("no", True)


def test_instructions_alone_are_no_prompt_and_a_failed_call_has_no_reply():
    assert messages_in(raw(REQUESTS["genai"]["gen_ai.system_instructions"]), "user") == [
        Message("system", RULE)
    ]
    assert messages_in(raw({"generations": [[]], "type": "LLMResult"}), "assistant") == []


def test_a_picture_is_named_and_left_out():
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    asked = [{"role": "user", "content": [{"type": "text", "text": ASK}, picture]}]
    assert messages_in(raw(asked), "user") == [Message("user", ASK, media=("image",))]


def damaged(value, rng):
    if rng.random() < 0.08:
        return rng.choice([None, 7, True, "", "[", [], {}, [[]], {"type": []}, "[" * 5000, '"\\ud800"', CHAT])
    if isinstance(value, dict):
        return {key: damaged(member, rng) for key, member in value.items() if rng.random() > 0.05}
    return [damaged(item, rng) for item in value] if isinstance(value, list) else value


def test_no_damage_to_a_shape_makes_reading_fail():
    rng = random.Random(1)
    for value in [*REQUESTS.values(), *RESPONSES.values()] * 40:
        held = raw(damaged(value, rng))
        found = [
            *messages_in(held, "user", held),
            *messages_in(held, "assistant", held),
            result_in(held, held),
        ]
        assert all(isinstance(each.text, str) for each in found if each)
        assert json.loads(encode([found, arguments_in(held, held)]))
