"""The one rule for outcomes, and the endings that finish reasons and exceptions give it."""

import pytest

from attestream_contracts.runs.outcome import normalise_reason
from attestream_contracts.spans.views import recorded_run
from tests.support.history import History
from tests.support.spans import ERROR, OK, agent, answer, chat, events, raised, run_id, span, tool

ASKS = '[{"role": "assistant", "parts": [{"type": "tool_call", "id": "c", "name": "grep"}]}]'
GUARDRAIL = {"openinference.span.kind": "GUARDRAIL"}
EMBEDS = {"gen_ai.operation.name": "embeddings"}
INTERRUPT = raised("langgraph.errors.GraphInterrupt", "Refund?", OK)


def recorded(*spans, of=1):
    return recorded_run(History(*events(*spans)).read(), run_id(of))


def reason(*spans):
    view = recorded(*spans).view
    assert normalise_reason(view.reported.reason) == view.stop_reason
    return view.stop_reason


@pytest.mark.parametrize(
    ("expected", "words"),
    [
        ("completed", "stop end_turn STOP FinishReason.STOP stop_sequence completed"),
        ("budget_exhausted", "length max_tokens MAX_TOKENS incomplete limit_turns"),
        ("policy_stop", "content_filter content-filter SAFETY refusal guardrail_intervened"),
        ("error", "error MALFORMED_FUNCTION_CALL"),
        ("unknown", "tool_calls tool-calls tool_use pause_turn other"),
    ],
)
def test_the_last_finish_reason_decides(expected, words):
    for word in words.split():
        assert reason(agent(1, status=OK), answer(2, 1), answer(3, 1, word)) == expected, word


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("user_cancelled", "asyncio.exceptions.CancelledError AbortError KeyboardInterrupt GeneratorExit"),
        ("budget_exhausted", "langgraph.errors.GraphRecursionError MaxTurnsExceeded UsageLimitExceeded"),
        ("policy_stop", "InputGuardrailTripwireTriggered ContentFilterError ModelRefusalError"),
        ("awaiting_input", "langgraph.errors.GraphInterrupt ApprovalRequired"),
        ("timed_out", "TimeoutError httpx.ReadTimeout DEADLINE_EXCEEDED"),
        ("completed", "langgraph.errors.ParentCommand"),
        ("error", "KeyError RateLimitExceeded InterruptedError RecursionError CommandError"),
        ("error", "shop.OrderCancellationFailed shop.CancelledOrderError"),
    ],
)
def test_an_exception_is_read_by_its_class(expected, names):
    for name in names.split():
        assert reason(agent(1, **raised(name, "max_tokens, or so")), answer(2, 1)) == expected, name


@pytest.mark.parametrize(
    ("expected", "steps"),
    [
        pytest.param("unknown", [chat(2, 1, 7, status=OK)], id="a call that says nothing"),
        pytest.param("unknown", [answer(2, 1, text=ASKS)], id="stop, while it asks for a tool"),
        pytest.param("unknown", [answer(2, 1), chat(3, 1)], id="an answer, then a call without one"),
        pytest.param("unknown", [chat(2, 1, 0, {"output.value": "Sle"})], id="a stream that was left"),
        pytest.param("completed", [chat(2, 1, 0, {"output.value": "Sleet."}, status=OK)], id="only text"),
        pytest.param("completed", [chat(2, 1, status=ERROR, lasts=1), answer(3, 1)], id="a retry"),
        pytest.param("completed", [answer(2, 1), chat(3, 1, 0, EMBEDS)], id="an embedding afterwards"),
        pytest.param("completed", [answer(2, 1), span(3, 1, status=ERROR)], id="a failure that was caught"),
        pytest.param("completed", [answer(2, 1), chat(3, 2)], id="a wrapper that knows the ending"),
        pytest.param(
            "budget_exhausted", [answer(2, 1), answer(3, 2, "length")], id="a wrapper that does not"
        ),
        pytest.param("unknown", [chat(2, 1), tool(3, 1), answer(4, 3)], id="a tool's own call"),
        pytest.param("unknown", [chat(2, 1), tool(3, 1), agent(4, 3), answer(5, 4)], id="a tool's agent"),
        pytest.param("unknown", [chat(2, 1), span(3, 1, GUARDRAIL), answer(4, 3)], id="a guardrail's call"),
        pytest.param("completed", [chat(2, 1), agent(3, 1), answer(4, 3)], id="a sub-agent that answers"),
        pytest.param("error", [answer(2, 1), agent(3, 1), agent(4, 3, status=ERROR)], id="one that fails"),
        pytest.param("error", [span(2, 1, status=ERROR), answer(3, 2)], id="a turn that fails after it"),
        pytest.param(
            "awaiting_input", [span(2, 1, lasts=1, **INTERRUPT), answer(9, 1)], id="a paused branch"
        ),
        pytest.param(
            "policy_stop", [answer(2, 1), span(3, 1, GUARDRAIL, **raised("ModerationError"))], id="rail"
        ),
    ],
)
def test_a_status_of_ok_proves_nothing_and_the_steps_decide(expected, steps):
    assert reason(agent(1, status=OK), *steps) == expected


def test_the_verdict_quotes_the_error_and_names_its_step():
    crash = raised("RuntimeError", "database write failed")
    caught = tool(2, 1, lasts=1, **raised("KeyError"))
    run = recorded(agent(1, **crash), caught, answer(4, 1), span(5, 1, name="save", **crash))
    assert run.view.summary == "RuntimeError: database write failed (at step 'save')"
    assert (bytes(run.view.result), bytes(list(run.steps())[-1]["error"])) == (
        b"null",
        b'"database write failed"',
    )
    assert (
        recorded(agent(1, **crash), caught, answer(4, 1)).view.summary
        == "RuntimeError: database write failed"
    )


def test_control_flow_by_exception_is_no_failed_step():
    handed_over = recorded(agent(1, status=OK), chat(2, 1), tool(3, 1, **raised("ParentCommand")))
    paused = recorded(agent(1), chat(2, 1), tool(3, 1, **raised("GraphInterrupt")))
    shown = [
        (run.view.stop_reason, run.view.trace_status, [bytes(step[name]) for name in ("kind", "status")])
        for run in (handed_over, paused)
        for step in run.steps(after=1)
    ]
    assert shown == [
        ("completed", "trace-supported", [b'"tool"', b'"completed"']),
        ("awaiting_input", "trace-supported", [b'"note"', b'"attempted"']),
    ]


def test_a_hand_over_is_no_ending_while_the_agent_that_took_over_may_be_missing():
    assert reason(agent(1, 9), tool(3, 1, **raised("ParentCommand"))) == "unknown"


def test_the_input_is_the_users_last_prompt_and_the_result_the_last_answer():
    history = '[{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello."},'
    history += '{"role": "assistant", "content": "Hi."}, {"role": "user", "content": "Weather?"}]'
    first = answer(2, 1, "tool_calls", ASKS, attributes={"gen_ai.input.messages": history})
    view = recorded(
        agent(1, attributes={"input.value": '{"resume": true, "goto": []}'}), first, answer(3, 1)
    ).view
    assert (bytes(view.contract["input"]), bytes(view.result), view.summary) == (
        b'"Weather?"',
        b'"Sleet."',
        "Sleet.",
    )
