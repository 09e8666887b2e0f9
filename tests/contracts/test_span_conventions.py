"""Each convention's spans, in small, and the runs that they give."""

import json
from random import Random

import pytest

from attestream_contracts.spans.views import recorded_run
from tests.support.history import History
from tests.support.recordings import of_the_first_release, runs_in, runs_of, told
from tests.support.spans import ERROR, OK, agent, answer, chat, events, pairs, raised, run_id, span, tool

PROMPT, ANSWER = "Weather?", "Sleet."
ASKED = json.dumps([{"role": "user", "content": PROMPT}])
KIND = "openinference.span.kind"


def event(name, **attributes):
    return {"name": name, "attributes": pairs(attributes)}


def in_graph(number, parent, name, task=None, kind="CHAIN", **attributes):
    metadata = {"ls_integration": "langgraph"} | ({"langgraph_checkpoint_ns": task} if task else {})
    return span(number, parent, {KIND: kind, "metadata": json.dumps(metadata), **attributes}, name=name)


def mlflow(number, parent, span_type, name="step", **values):
    values = {f"mlflow.{key}": value for key, value in values.items()} | {"mlflow.spanType": span_type}
    values |= {"user.id": "ann", "session.id": "s"}
    return span(number, parent, {key: json.dumps(value) for key, value in values.items()}, name=name)


def traceloop(number, parent, kind, name, **more):
    ids = {"traceloop.association.properties.user_id": "ann", "traceloop.association.properties.chat_id": "s"}
    return span(number, parent, {"traceloop.span.kind": kind, "traceloop.entity.name": name} | ids | more)


def vercel(number, parent, operation, **values):
    named = {f"ai.{key.replace('_', '.')}": value for key, value in values.items()}
    return span(number, parent, {"ai.operationId": f"ai.{operation}", **named})


def openai_agent(number, name, **more):
    return span(number, 2, {KIND: "AGENT", "agent.name": name, **more}, status=OK)


CHOICE = {"choices": [{"message": {"role": "assistant", "content": ANSWER}, "finish_reason": "stop"}]}
SAID = {"input.value": ASKED, "output.value": ANSWER}
FRAMEWORKS = {
    "openinference.instrumentation.langchain": (
        ["LangGraph", "expert"],
        in_graph(1, None, "LangGraph", **{"input.value": json.dumps({"messages": [["user", PROMPT]]})}),
        in_graph(2, 1, "tools", "tools:1"),
        in_graph(3, 2, "grep_agent", "tools:1", "AGENT", **{"tool.name": "grep"}),
        in_graph(4, 1, "agent", "agent:2", "AGENT"),
        in_graph(5, 4, "expert", "agent:2"),
        in_graph(6, 5, "model", "agent:2|model:3"),
        answer(7, 6),
    ),
    "openinference.instrumentation.openai_agents": (
        ["triage", "expert"],
        span(1, None, {KIND: "AGENT"}, status=OK),
        span(2, 1, {KIND: "CHAIN"}),
        openai_agent(3, "triage"),
        answer(4, 3, "tool_calls", attributes={"input.value": ASKED}),
        span(5, 3, {KIND: "TOOL"}, name="handoff to expert"),
        openai_agent(6, "expert", **{"graph.node.parent_id": "triage"}),
        tool(7, 6, {"output.value": "found"}),
        answer(40, 6),
    ),
    "pydantic-ai": (
        ["planner"],
        span(1, None, {"agent_name": "planner", "final_result": ANSWER}, name="agent run"),
        tool(2, 1),
        answer(3, 1, "tool_call", attributes={"gen_ai.input.messages": ASKED}),
    ),
    "ai": (
        ["planner"],
        vercel(1, None, "streamText", telemetry_functionId="planner", prompt=json.dumps({"prompt": PROMPT})),
        vercel(2, 1, "toolCall", toolCall_name="grep"),
        vercel(3, 1, "streamText.doStream", response_finishReason="stop", response_text=ANSWER),
        vercel(4, 1, "embed.doEmbed"),
    ),
    "mlflow": (
        ["planner"],
        mlflow(1, None, "AGENT", "planner", spanInputs={"question": PROMPT}),
        mlflow(2, 1, "TOOL", "grep"),
        mlflow(3, 1, "CHAT_MODEL", spanOutputs=CHOICE),
    ),
    "traceloop.tracer": (
        ["planner"],
        traceloop(1, None, "workflow", "planner"),
        traceloop(2, 1, "task", "prepare"),
        traceloop(3, 2, "tool", "grep"),
        span(
            4,
            1,
            {"llm.request.type": "chat", "gen_ai.prompt.0.role": "user", "gen_ai.prompt.0.content": PROMPT}
            | {"gen_ai.completion.0.content": ANSWER, "gen_ai.completion.0.finish_reason": "stop"},
        ),
    ),
    "strands.telemetry.tracer": (
        ["planner"],
        agent(
            1,
            events=[
                event("gen_ai.user.message", content=json.dumps([{"text": PROMPT}])),
                event("gen_ai.choice", message=ANSWER, finish_reason="end_turn"),
            ],
        ),
        span(2, 1, {"gen_ai.operation.name": "execute_event_loop_cycle"}),
        chat(3, 2),
        tool(4, 2),
    ),
    "gcp.vertex.agent": (
        ["planner"],
        span(1, name="invocation"),
        agent(2, 1),
        tool(3, 2),
        tool(4, 2, {"gen_ai.tool.name": "(merged tools)"}),
        answer(
            5,
            2,
            attributes={
                "gcp.vertex.agent.llm_request": json.dumps(
                    {"contents": [{"role": "user", "parts": [{"text": PROMPT}]}]}
                )
            },
        ),
    ),
    "openinference.instrumentation.llama_index": (
        ["AgentRunner"],
        span(1, None, {KIND: "AGENT"} | SAID, name="AgentRunner.chat"),
        span(2, 1, {KIND: "AGENT"}, name="AgentRunner._run_step"),
        span(3, 2, {KIND: "LLM"}, name="OpenAI._prepare_chat_with_tools"),
        span(4, 2, {KIND: "TOOL", "tool.name": "grep"}, name="FunctionTool.call"),
    ),
    "com.anthropic.claude_code.tracing": (
        ["claude_code"],
        span(1, None, {"user_prompt": PROMPT}, name="claude_code.interaction"),
        span(2, 1, {"tool_name": "grep"}, name="claude_code.tool"),
        span(3, 2, {"decision": "accept"}, name="claude_code.tool.blocked_on_user"),
        span(4, 2, {"success": True}, name="claude_code.tool.execution"),
        span(
            5, 1, {"stop_reason": "end_turn", "response.model_output": ANSWER}, name="claude_code.llm_request"
        ),
    ),
}


@pytest.mark.parametrize("scope", FRAMEWORKS)
def test_a_success_is_one_invocation_with_its_prompt_its_answer_and_its_tool(scope):
    roles, *spans = FRAMEWORKS[scope]
    sent = events(*spans, scope=scope)
    without_content = [each | {"private": ["input", "output", "attributes"]} for each in sent]
    now, stored_before, blind = runs_of(sent), runs_in(of_the_first_release(sent)), runs_of(without_content)
    for runs in (now, stored_before, blind):
        assert [(run["role"], run["stop_reason"]) for run in runs] == [(role, "completed") for role in roles]
        assert (told(runs)["ends"], told(runs)["tools"], told(runs)["failed"]) == (
            ["completed"],
            ["grep"],
            [],
        )
    for runs in (now, stored_before):
        assert (told(runs)["prompts"], told(runs)["answer"]) == ([PROMPT], ANSWER)


@pytest.mark.parametrize("scope", ["mlflow", "traceloop.tracer"])
def test_a_conventions_own_names_for_the_user_and_the_session_become_labels(scope):
    (run,) = runs_of(events(*FRAMEWORKS[scope][1:], scope=scope))
    assert (run["labels"]["user"], run["labels"]["conversation"]) == ("ann", "s")


def test_a_graphs_state_tells_of_an_answer_that_was_cut_off_where_the_calls_span_does_not():
    cut_off = {"type": "ai", "content": "Sle", "response_metadata": {"finish_reason": "length"}}
    graph = in_graph(1, None, "assistant", **{"mlflow.spanOutputs": json.dumps({"messages": [cut_off]})})
    said = told(runs_of(events(graph, chat(2, 1, 0, {"output.value": "Sle"}, status=OK))))
    assert (said["ends"], said["answer"]) == (["budget_exhausted"], "Sle")


def test_hidden_content_is_neither_an_answer_nor_a_prompt():
    hidden = {"input.value": "__REDACTED__", "output.value": "__REDACTED__"}
    said = told(runs_of(events(agent(1, attributes=hidden), chat(2, 1, 0, hidden, status=OK))))
    assert (said["ends"], said["prompts"], said["answer"]) == (["unknown"], [None], None)


@pytest.mark.parametrize("private", [[], ["output", "attributes"]])
def test_a_span_that_is_sent_as_a_plain_event_is_read_too_and_its_own_fields_stand(private):
    (sent,) = events(span(1))
    fields = {name: sent["data"][name] for name in ("trace_id", "span_id", "name", "start_time", "end_time")}
    fields |= {"kind": "agent", "output": ANSWER, "attributes": {"user.id": "ann"}}
    for given, reason in (({}, "completed"), ({"ending": "policy_stop"}, "policy_stop")):
        (run,) = runs_of([sent | {"data": fields | given, "private": private}])
        assert (run["stop_reason"], run["labels"]["user"]) == (reason, "ann")


def response(response_id, **more):
    return {"gen_ai.response.id": response_id, **more}


@pytest.mark.parametrize(
    ("calls", "count", "input_tokens"),
    [
        pytest.param([chat(2, 1, 5, response("r")), chat(3, 1, 5, response("r"))], 1, 5, id="side by side"),
        pytest.param([chat(2, 1, 5, response("r")), chat(3, 2, 5, response("r"))], 1, 5, id="nested"),
        pytest.param([chat(2, 1, 0, response("r")), chat(3, 1, 5, response("r"))], 1, 5, id="one has tokens"),
        pytest.param([chat(n, 1, 5, response("r")) for n in (2, 3, 4)], 1, 5, id="three"),
        pytest.param([chat(2, 1, 5, response("r")), chat(3, 1, 5, response("s"))], 2, 10, id="two calls"),
        pytest.param([chat(n, 1, 5, response("r"), lasts=1) for n in (2, 3)], 2, 10, id="an id used again"),
    ],
)
def test_a_model_call_counts_once_however_many_spans_it_has(calls, count, input_tokens):
    said = told(runs_of(events(agent(1), *calls)))
    assert (said["calls"], said["input_tokens"]) == (count, input_tokens)


def mcp(number, parent, **fields):
    return span(number, parent, {"mcp.method.name": "tools/call"}, name="tools/call grep", **fields)


CALLED = {"gen_ai.tool.call.id": "c"}


@pytest.mark.parametrize(
    ("calls", "tools", "failed"),
    [
        pytest.param([mcp(2, 1), span(3, 2), mcp(4, 3, kind=2)], ["grep"], [], id="client and server"),
        pytest.param([mcp(2, 1), mcp(3, 2, status=ERROR)], ["grep"], ["grep"], id="the server fails"),
        pytest.param(
            [tool(2, 1, {"gen_ai.tool.name": "fs_grep"}), mcp(3, 2)], ["fs_grep"], [], id="prefixed"
        ),
        pytest.param(
            [tool(2, 1, {"gen_ai.tool.name": "egrep"}), mcp(3, 2)], ["egrep", "grep"], [], id="another"
        ),
        pytest.param([tool(2, 1, CALLED), tool(3, 1, CALLED)], ["grep"], [], id="side by side"),
        pytest.param([tool(2, 1), tool(3, 1)], ["grep", "grep"], [], id="two calls"),
        pytest.param(
            [tool(2, 1), agent(3, 2), tool(4, 3, **raised("E"))], ["grep"] * 2, ["grep"], id="an agent's"
        ),
    ],
)
def test_a_tool_call_counts_once_however_many_spans_it_has(calls, tools, failed):
    said = told(runs_of(events(agent(1), *calls)))
    assert (said["tools"], said["failed"]) == (tools, failed)


def test_no_value_of_any_attribute_costs_a_span():
    random = Random(7)
    odd = [
        "",
        0,
        -1,
        1.5,
        True,
        [],
        [1],
        {"a": {}},
        "{",
        "[{}]",
        '"',
        "null",
        "x" * 2000,
        '{"messages": [1]}',
    ]
    more = ("attestream.run", "attestream.lease_s", "attestream.label.", "error.type", "llm.finish_reason")
    for scope, (_, *spans) in FRAMEWORKS.items():
        for _ in range(15):
            one = random.choice(spans)
            keys = [*(pair["key"] for pair in one["attributes"]), *more]
            spoilt = pairs({key: random.choice(odd) for key in random.sample(keys, 3)})
            history = History(*events(one | {"attributes": one["attributes"] + spoilt}, scope=scope))
            assert len(list(recorded_run(history.read(), run_id()).steps())) <= 1


@pytest.mark.parametrize(
    ("more", "ends"),
    [
        ({"gen_ai.request.max_tokens": 10}, "budget_exhausted"),
        ({"llm.invocation_parameters": '{"max_tokens": 10}'}, "budget_exhausted"),
        ({"llm.invocation_parameters": '{"max_tokens": 11}'}, "completed"),
        ({"gen_ai.request.max_tokens": 10, "llm.finish_reason": "stop"}, "completed"),
    ],
)
def test_a_call_that_wrote_all_its_tokens_and_gives_no_reason_was_cut_off(more, ends):
    call = chat(2, 1, 5, {"gen_ai.usage.output_tokens": 10, "output.value": ANSWER} | more)
    assert told(runs_of(events(agent(1), call)))["ends"] == [ends]
