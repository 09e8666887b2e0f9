import json
from base64 import b64encode

import pytest

from attestream_contracts.errors import Refused
from tests.support.spans import TRACE, agent, chat, converted, events, pairs, request, span

KEY = "sk-" + "a1" * 12


def data(one):
    return events(one)[0]["data"]


@pytest.mark.parametrize(
    ("name", "attributes", "expected"),
    [
        ("x", {"openinference.span.kind": "AGENT", "agent.name": "a"}, {"kind": "agent", "agent": "a"}),
        ("x", {"openinference.span.kind": "CHAIN", "llm.model_name": "m"}, {"kind": "other"}),
        ("execute_tool grep", {"gen_ai.tool.call.id": "1"}, {"kind": "tool", "tool": "grep"}),
        ("chat", {"room": "1"}, {"kind": "other"}),
        ("", {"gen_ai.response.model": "m"}, {"kind": "model", "model": "m", "name": "unnamed"}),
        (
            "x",
            {"gen_ai.usage.prompt_tokens": "12", "gen_ai.usage.completion_tokens": 3.0},
            {"usage": {"input_tokens": 12, "output_tokens": 3}},
        ),
        (
            "x",
            {
                "llm.token_count.prompt": -1,
                "llm.token_count.prompt_details.cache_read": 4,
                "llm.cost.prompt": 0.25,
            },
            {"usage": {"input_tokens": 4, "cached_tokens": 4, "cost_usd": 0.25}},
        ),
        ("x", {"input.value": "q", "output.value": False}, {"input": "q", "output": False}),
        (
            "x",
            {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": "q", "gen_ai.prompt.name": "p"},
            {"input": {"gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": "q"}},
        ),
    ],
)
def test_the_conventions_give_fields(name, attributes, expected):
    found = data(span(1, None, attributes, name=name))
    assert {field: found.get(field) for field in expected} == expected


def test_all_the_rest_is_kept_and_prompts_are_not_among_it():
    told = [{"name": "gen_ai.user.message", "attributes": pairs({"content": "q"})}, {"name": "retry"}]
    link = {"traceId": TRACE, "spanId": "00000000000000ff"}
    status = {"code": 2, "message": "no"}
    attributes = {"otel": 1, "n": [0, {"a": ""}], "output.value": "a"}
    found = data(span(1, None, attributes, name="n" * 1001, kind=3, events=told, links=[link], status=status))
    assert found["input"][0]["attributes"] == {"content": "q"}
    assert found["attributes"] == {
        "n": [0, {"a": ""}],
        "otel": {
            "attribute": 1,
            "name": "n" * 1001,
            "kind": "client",
            "status_message": "no",
            "events": [{"name": "retry", "time": "1970-01-01T00:00:00.000000000Z"}],
            "links": [{"trace_id": TRACE, "span_id": "00000000000000ff"}],
            "resource": {"service.name": "checkout"},
        },
    }


def test_secrets_are_masked_wherever_they_are():
    attributes = {
        "input.value": '{"password": "hunter22"}',
        "http.request.header.cookie": ["hunter22"],
        "db.password": "hunter22",
        "gen_ai.agent.name": KEY,
    }
    raised = [{"name": "exception", "attributes": pairs({"exception.message": KEY})}]
    document = request(
        agent(1, attributes=attributes, events=raised, status={"message": KEY}) | {"name": KEY}
    )
    document["resourceSpans"][0]["resource"]["attributes"] += pairs({"process.command_args": [KEY]})
    text = bytes(converted(document)[0].data).decode()
    assert KEY not in text
    assert "hunter22" not in text


@pytest.mark.parametrize(
    "write",
    [str.upper, "0x{}".format, lambda id: b64encode(bytes.fromhex(id)).decode(), lambda id: str(int(id, 16))],
    ids=["upper case", "0x", "base64", "decimal"],
)
def test_loose_forms_give_the_same_event(write):
    clean = chat(10**15, 7, 5, start=1, kind=3, status={"code": 1})
    loose = clean | {field: write(clean[field]) for field in ("traceId", "spanId", "parentSpanId")}
    loose |= {"kind": "SPAN_KIND_CLIENT", "status": {"code": "STATUS_CODE_OK", "message": ""}, "links": None}
    loose["end_time_unix_nano"] = int(loose.pop("endTimeUnixNano"))
    resource = request()["resourceSpans"][0]["resource"]
    tempo = {"batches": [{"resource": resource, "instrumentationLibrarySpans": [{"spans": [loose]}]}]}
    assert converted(tempo) == converted({"trace": tempo}) == converted(request(clean))


def test_values_that_json_cannot_hold_are_spelt_out():
    odd = [{"key": "x", "value": {"doubleValue": "NaN"}}, {"key": "b", "value": {"bytesValue": "/w=="}}]
    found = data(span(1) | {"attributes": [*odd, *pairs({"cut": "a\ud83d"})]})["attributes"]
    assert (found["x"], found["b"], found["cut"]) == ("NaN", {"base64": "/w=="}, "a\\ud83d")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (span(2, spanId="xyz"), "span 2 ('span 2'): its spanId 'xyz' is not 16 hex digits"),
        (span(2, traceId="0" * 32), "lacks its traceId"),
        (span(2, parentSpanId=[1]), "its parentSpanId"),
        (span(2, endTimeUnixNano="0"), "once it has ended"),
        (span(2, startTimeUnixNano="9" * 30), "startTimeUnixNano"),
        (span(2, status={"code": 7}), "status code '7'"),
        (span(2) | {"attributes": {"a": 1}}, "Expected `array`"),
        (None, "Expected `object`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_span_costs_only_itself(bad, cause):
    before, refusal, after = converted(request(span(1), bad, span(3)))
    assert isinstance(refusal, Refused)
    assert cause in refusal.message
    assert [json.loads(bytes(each.data))["name"] for each in (before, after)] == ["span 1", "span 3"]
