"""From the producer's words to the recorded outcome."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attestream_contracts.runs.outcome import (
    STOP_REASONS,
    Evidence,
    flatten_summary,
    normalise_claim,
    normalise_reason,
    reconcile,
)

REASONS = {
    "completed": [
        *("completed_normally", "Complete.", " FINISHED ", "summary produced", "did it as requested"),
        *("found and reported", "read sufficient", "sufficient per contract", "taskCompleted"),
        *("success", "Done!", "ok", "The task succeeded", "all done", "completed successfully"),
        *("completed with 0 errors", "finished: 12 passed, 0 failed", "completed, errors: 0"),
        *("completed error-free", "completed within the token budget", "finished before the timeout"),
        *("Completed the budget report", "finished, fixed the crash", "completed 5/5", "100% complete"),
        *("completed with warnings", "finished with exit code 0", "completed, coverage 85%"),
    ],
    "budget_exhausted": [
        *("BUDGET_EXHAUSTED", "budgetExhausted", "budget-exhausted-sufficient-evidence", "over budget"),
        *("finished: budget exhausted", "no budget left", "max_tokens", "finished, max iterations reached"),
        *("hit the step limit", "did not finish because the budget ran out"),
    ],
    "tool_blocked": ["the tool was blocked", "blocked from using tools", "completed, but a tool was blocked"],
    "awaiting_input": ["needs input", "Input required", "awaiting user input", "waiting for input"],
    "user_cancelled": ["user_canceled", "cancel", "aborted", "stopped by the user", "CancelledError"],
    "policy_stop": ["stopped by policy", "the policy made it stop"],
    "insufficient_grounding": [
        *("insufficient_evidence_for_full_proof", "not enough evidence", "could not fully prove it"),
    ],
    "timed_out": ["Timeout", "TimeoutError", "DEADLINE_EXCEEDED", "no response, timed out", "timedout"],
    "error": [
        *("failed to complete", "completed with errors", "complete failure", "finished: HTTPError"),
        *("finished with exit code 1", "error: no such file", "completed, step 0 failed", "crashing"),
        *("finished with failures", "completed with exceptions"),
    ],
    "unknown": [
        *("", "banana", "answered_directly", "end_turn", "完了", "not completed", "didn’t finish", "not ok"),
        *("incomplete", "in-complete", "unfinished", "completed: false", "completed?", "nothing done"),
        *("50% complete", "completed 3 of 5", "completed 3/5", "almost finished", "partially completed"),
        *("step 1 completed, still running", "finished (length)", "finished, rate limited", "to be done"),
        *("finished: out of memory", "will be completed", "finished unsuccessfully", "completed: null"),
        *("not completed without errors", "half finished, no failures", "no errors"),
        # A negation rules out `completed`, but a failure that is denied is no failure.
        *("completed without any tool errors", "completed with no errors or timeouts", "not cancelled"),
        *("the tool was not blocked", "finished, budget not exhausted", "no further reads needed"),
    ],
}
CLAIMS = {
    "complete": [True, "complete", "Completed", "verified", "success", "done", "handoff note is ready"],
    "partial": ["partial", "partial_evidence_only", "partly verified", "mostly complete", "80% complete"],
    "unresolved": [
        *(None, False, "", "unresolved", "incomplete", "not complete", "not verified", "unconfirmed"),
        *("insufficient", "A friendly greeting was handled.", "mostly failed", "almost nothing verified"),
        *("not even partially", "confirmed failure", "probably complete"),
    ],
}
NEGATIONS = ["not", "no", "never", "Never", "NOT", "without", "isn't", "couldn’t", "cannot", "unable to"]


def cases(table):
    return [(text, meaning) for meaning, texts in table.items() for text in texts]


def test_each_stop_reason_passes_through():
    assert tuple(map(normalise_reason, STOP_REASONS)) == STOP_REASONS


@pytest.mark.parametrize("reason", REASONS)
def test_stop_reasons_as_people_phrase_them(reason):
    assert {text: normalise_reason(text) for text in REASONS[reason]} == dict.fromkeys(
        REASONS[reason], reason
    )


@pytest.mark.parametrize("claim", CLAIMS)
def test_claims_as_people_phrase_them(claim):
    assert {text: normalise_claim(text) for text in CLAIMS[claim]} == dict.fromkeys(CLAIMS[claim], claim)


@given(st.sampled_from(REASONS["completed"] + CLAIMS["complete"][1:]), st.sampled_from(NEGATIONS), st.data())
def test_a_negation_anywhere_is_never_a_success(success, negation, data):
    words = success.split()
    words.insert(data.draw(st.integers(0, len(words))), negation)
    text = data.draw(st.sampled_from([" ", "_", "-", ", ", "\n"])).join(words)
    assert normalise_reason(text) != "completed"
    assert normalise_claim(text) != "complete"


@pytest.mark.parametrize(
    "text", ["completed without errors", "finished, no failures", "The job was completed with no errors."]
)
def test_a_success_that_only_denies_a_failure_is_a_success(text):
    assert (normalise_reason(text), normalise_claim(text)) == ("completed", "complete")


def test_a_failure_beside_a_success_is_never_a_success():
    failures = [text for text, reason in cases(REASONS) if reason not in ("completed", "unknown")]
    texts = [
        f"{one}; {other}" for pair in product(failures, ["completed"]) for one, other in (pair, pair[::-1])
    ]
    assert [text for text in texts if normalise_reason(text) == "completed"] == []


def test_text_that_is_too_long_to_read_is_never_a_success():
    rambling = "completed " + "and so on " * 500
    assert (normalise_reason(rambling), normalise_claim(rambling)) == ("unknown", "unresolved")
    assert normalise_reason(f"crashed, {rambling}") == "error"


@given(st.text())
def test_any_text_gets_a_reason_that_is_then_left_alone(text):
    reason, claim = normalise_reason(text), normalise_claim(text)
    assert (normalise_reason(reason), normalise_claim(claim)) == (reason, claim)


def test_only_complete_is_lowered_and_it_survives_only_beside_completed():
    lowered = {reason: reconcile("complete", reason, Evidence()) for reason in STOP_REASONS}
    assert lowered == dict.fromkeys(STOP_REASONS, "unresolved") | {
        "completed": "complete",
        "budget_exhausted": "partial",
        "insufficient_grounding": "partial",
    }
    for claim, reason in product(("partial", "unresolved"), STOP_REASONS):
        assert reconcile(claim, reason, Evidence(work_unfinished=True)) == claim


@pytest.mark.parametrize(
    ("summary", "text"),
    [
        ({"verified": ["a", "b"], "open_items": "c", "count": 3}, "VERIFIED\n- a\n- b\nOPEN ITEMS: c"),
        ([" a ", "", None, True, ["b", "c"]], "- a\n- - b\n- c"),
        ({"to--do_": {"next": "x", "none": []}}, "TO DO \nNEXT: x"),
        ({"only": {"numbers": 1}}, ""),
    ],
)
def test_a_structured_summary_is_flattened(summary, text):
    assert flatten_summary(summary) == text
