"""Spans in the shapes that Google ADK 2.17 and Claude Code export, and the runs that they give."""

import json
from random import Random

import pytest

from attestream_contracts.jsontext import encode
from attestream_contracts.messages.reading import arguments_in, errors_in, result_in
from attestream_services.formats.otlp.logs import OrdinaryLog, log_events
from attestream_services.formats.otlp.wire import json_batches
from tests.support.recordings import runs_of, told, without_seq
from tests.support.spans import (
    ERROR,
    agent,
    chat,
    events,
    log_record,
    logs_request,
    pairs,
    raised,
    span,
    tool,
)

PROMPT, ANSWER = "Weather?", "Sleet."
UNCONFIRMED = '{"error": "This tool call requires confirmation, please approve or reject."}'


def in_any_order(sent):
    runs = runs_of(sent)
    for seed in range(4):
        assert without_seq(runs_of(sent, Random(seed))) == without_seq(runs)
    return runs


def adk(*spans):
    return in_any_order(events(*spans, scope="gcp.vertex.agent"))


def turn(name="planner", **fields):
    return span(1, None, {"gen_ai.operation.name": "invoke_workflow", "gen_ai.workflow.name": name}, **fields)


def gemini(number, parent, said=None):
    """It says `stop` whether it answers or asks for a tool."""
    attributes = {"gen_ai.request.model": "gemini-2.5-flash", "gen_ai.response.finish_reasons": ["stop"]}
    content = {"input.value": PROMPT, "output.value": said} if said else {}
    return chat(number, parent, 5, attributes | content, lasts=0)


def called(number, parent, name, **attributes):
    named = {f"gen_ai.tool.{key.replace('_', '.')}": value for key, value in attributes.items()}
    return tool(number, parent, {"gen_ai.tool.name": name} | named, lasts=0)


def test_a_turn_of_one_agent_is_one_run():
    runs = adk(turn(), agent(2, 1), gemini(3, 2), called(4, 2, "grep"), gemini(5, 2))
    assert [(run["role"], run["stop_reason"]) for run in runs] == [("planner", "completed")]


@pytest.mark.parametrize(
    ("last", "ends", "tools"),
    [
        (called(4, 2, "grep"), "unknown", ["grep"]),
        (called(4, 2, "grep", call_result=UNCONFIRMED), "awaiting_input", []),
        (
            called(4, 2, "grep", type="LongRunningFunctionTool", call_id="<not specified>"),
            "awaiting_input",
            [],
        ),
        (called(4, 2, "exit_loop"), "completed", ["exit_loop"]),
        (called(4, 2, "set_model_response"), "completed", []),
    ],
)
def test_a_stop_that_a_tool_follows_was_no_answer(last, ends, tools):
    said = told(adk(turn(), agent(2, 1), gemini(3, 2), last))
    assert (said["ends"], said["tools"]) == ([ends], tools)


@pytest.mark.parametrize("root", [turn(), span(1, name="invocation")], ids=["schema 2", "schema 1"])
def test_a_transfer_is_one_invocation_with_the_users_prompt_and_the_last_answer(root):
    first = agent(2, 1, lasts=3), gemini(3, 2, "Ask her."), called(4, 2, "transfer_to_agent")
    runs = adk(root, *first, agent(6, 1, "expert"), gemini(7, 6, ANSWER))
    assert {run["stop_reason"] for run in runs} == {"completed"}
    assert (told(runs)["prompts"], told(runs)["answer"]) == ([PROMPT], ANSWER)


def test_the_agents_of_a_sequence_are_its_children():
    inner = agent(3, 2, "finder"), gemini(4, 3, "Wet."), agent(5, 2, "writer"), gemini(6, 5, ANSWER)
    outer, *children = runs = adk(turn(), agent(2, 1), *inner)
    assert [run["parent"] for run in children] == [outer["id"]] * 2
    assert (told(runs)["prompts"], told(runs)["answer"]) == ([PROMPT], ANSWER)


def test_a_workflow_that_crashes_after_its_agent_answered_has_failed():
    crash = raised("ValueError", "no rows")
    node = span(4, 1, {"gen_ai.operation.name": "invoke_node"}, name="invoke_node save", **crash)
    runs = adk(turn("flow", **crash), agent(2, 1), gemini(3, 2, ANSWER), node)
    assert [(run["role"], run["stop_reason"]) for run in runs] == [
        ("flow", "error"),
        ("planner", "completed"),
    ]
    assert runs[0]["summary"] == "ValueError: no rows (at step 'invoke_node save')"


@pytest.mark.parametrize(
    ("part", "ends", "answer"),
    [({"text": ANSWER}, "completed", ANSWER), ({"function_call": {"name": "grep"}}, "unknown", None)],
)
def test_a_call_without_content_ends_as_the_span_around_it_says(part, ends, answer):
    response = json.dumps({"content": {"parts": [part], "role": "model"}, "finish_reason": "STOP"})
    around = {"gen_ai.system": "gcp.vertex.agent", "gcp.vertex.agent.llm_response": response}
    said = told(adk(agent(1), span(2, 1, around, name="call_llm"), gemini(3, 2)))
    assert (said["ends"], said["answer"], said["calls"]) == ([ends], answer, 1)


def logged(*records):
    found = log_events(json_batches(encode(logs_request(*records)), "logs"))
    return [json.loads(encode(each)) for each in found if not isinstance(each, OrdinaryLog)]


def test_content_that_is_left_out_of_log_records_is_no_prompt_and_no_answer():
    records = (
        log_record(2, f"gen_ai.{name}", {"content": "<elided>"}) for name in ("user.message", "choice")
    )
    said = told(runs_of(events(agent(1), gemini(2, 1)) + logged(*records)))
    assert (said["ends"], said["prompts"], said["answer"]) == (["completed"], [None], None)


def claude(number, parent, name, fields=(), **attributes):
    return span(number, parent, attributes, name=f"claude_code.{name}", **dict(fields))


def response(number, source, text, at):
    attributes = {"event.name": "assistant_response", "query_source": source, "response": text}
    return log_record(number, "", at=at, attributes=attributes)


def test_claude_codes_sub_agent_is_a_run_and_its_answers_are_in_its_log_records():
    spans = events(
        claude(1, None, "interaction", user_prompt=PROMPT),
        claude(2, 1, "tool", tool_name="Agent"),
        claude(3, 2, "tool.execution", tool_name="Agent", success=True),
        claude(4, 3, "llm_request", stop_reason="end_turn"),
        claude(5, 1, "llm_request", stop_reason="end_turn"),
    )
    records = logged(
        response(1, "sdk", "Let me ask.", 1),
        response(3, "agent:builtin:general-purpose", "Wet.", 2),
        response(1, "sdk", ANSWER, 3),
        response(1, "generate_session_title", "A title", 4),
    )
    runs = runs_of(spans + records, Random(1))
    assert [(run["role"], run["result"]) for run in runs] == [("claude_code", ANSWER), ("sub-agent", "Wet.")]
    assert told(runs)["tools"] == ["Agent"]


def test_a_command_and_what_it_printed_are_the_tools_input_and_output():
    printed = {"events": [{"name": "tool.output", "attributes": pairs({"output": "a.txt"})}]}
    (sent,) = events(claude(1, None, "tool", printed, tool_name="Bash", full_command="ls"))
    assert (arguments_in(sent["data"]["input"]), result_in(sent["data"]["output"]).text) == ("ls", "a.txt")
    assert "a.txt" not in json.dumps(sent["data"]["attributes"])


def test_an_error_in_an_attribute_is_one_that_a_search_and_a_conversation_read():
    (sent,) = events(claude(1, None, "tool.execution", success=False, error="disk full"))
    assert list(errors_in(sent["data"]["attributes"])) == ["disk full"]


def test_the_summary_quotes_a_steps_error_where_the_agents_has_only_a_type():
    failed = {"error.type": "invalid_request_error"}
    call = claude(2, 1, "llm_request", {"status": ERROR}, error="prompt is too long", **failed)
    (run,) = runs_of(events(claude(1, None, "interaction", {"status": ERROR}, **failed), call))
    assert run["summary"] == "invalid_request_error: prompt is too long (at step 'claude_code.llm_request')"


def test_a_span_without_its_parent_joins_a_root_that_turns_out_to_be_a_workflow():
    stray, node = gemini(5, 9), span(4, 1, {"gen_ai.operation.name": "invoke_node"})
    assert [(run["role"], run["step_count"]) for run in adk(turn("flow"), stray, node)] == [("flow", 2)]
