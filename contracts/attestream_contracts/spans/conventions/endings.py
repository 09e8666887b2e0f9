"""How a span ended, from providers' finish reasons and frameworks' exceptions."""

import re

from attestream_contracts.messages.message import answer_of, unpacked
from attestream_contracts.spans.conventions.seen import MAX_FIELD_CHARS, Seen, as_object, text_in
from attestream_contracts.spans.events import Ending

_FINISH_REASONS: dict[Ending, str] = {
    "completed": "stop end_turn stop_sequence complete completed eos eos_token",
    "budget_exhausted": """length max_tokens max_output_tokens model_length model_context_window_exceeded
        incomplete limit_turns limit_output_tokens limit_total_tokens""",
    "policy_stop": """content_filter content_filtered refusal guardrail_intervened safety recitation blocklist
        prohibited_content spii image_safety error_toxic""",
    "awaiting_input": "interrupt",
    "user_cancelled": "cancelled canceled abort aborted user_cancel",
    "timed_out": "timeout",
    "error": "error failed malformed_function_call malformed_tool_use malformed_model_output",
}
_BY_FINISH_REASON = {word: ending for ending, words in _FINISH_REASONS.items() for word in words.split()}
_FINISH_ATTRIBUTES = (
    *("gen_ai.response.finish_reasons", "gen_ai.response.finish_reason", "gen_ai.response.stop_reason"),
    *("llm.finish_reason", "llm.response.finish_reason", "llm.response.stop_reason"),
    *("ai.response.finishReason", "ai.finishReason", "stop_reason"),
)
_TOKEN_LIMITS = (
    *("gen_ai.request.max_tokens", "ai.settings.maxOutputTokens"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens"),
)
_STOPS_FOR_TOOLS = re.compile("gemini|ollama")
"""Providers and models whose finish reason is the same after an answer and after asking for a tool."""

# By the name of the class, without its module. The first three are control flow, and no failure.
_EXCEPTIONS: dict[Ending, str] = {
    "awaiting_input": "GraphInterrupt|NodeInterrupt|InterruptException|ApprovalRequired|CallDeferred"
    "|WaitingForEvent",
    "handed_over": "ParentCommand|Command",
    "returned": "WorkflowDone|Stop(?:Async)?Iteration",
    "user_cancelled": r"(?i:(?:Operation|Task|Run)?cancel(?:l?ed|lation)(?:Error|Exception)?)"
    r"|WorkflowCancelledByUser|(?:APIUser)?AbortError|KeyboardInterrupt|GeneratorExit",
    "budget_exhausted": r"GraphRecursionError|Max(?:Turns|Tokens|Steps|Iterations)\w*|AgentMaxStepsError"
    r"|\w*(?:Usage|Calls?|Token)LimitExceeded\w*|BudgetExceeded\w*|LengthFinishReasonError|IncompleteToolCall",
    "policy_stop": r"\w*(?:TripwireTriggered|ContentFilter|ContentPolicy|Refusal|Moderation|PIIDetection)\w*",
    "timed_out": r"(?i:\w*(?:timed?_?out|deadline_?exceeded)\w*)",
}
# Some instrumentations give only a message. It may quote anything, so it is read only where they put these.
_MESSAGES: dict[Ending, str] = {
    "budget_exhausted": r"(?i:max turns (?:\(\d+\) )?exceeded)|Model token limit"
    r"|Error getting response: .*reason='max_output_tokens'",
    "policy_stop": r"(?:Tool \w+ g|G)uardrail tripwire triggered|Error in agent run: .{,16}Model refused to"
    r"|Error getting response: .*reason='content_filter'",
    "user_cancelled": r"\w+ span cancelled",
    "timed_out": r"Error (?:in agent run|getting response): .{,16}Request timed out",
}
_BY_EXCEPTION = {ending: re.compile(names) for ending, names in _EXCEPTIONS.items()}
_BY_MESSAGE = {ending: re.compile(start) for ending, start in _MESSAGES.items()}
_NAMED_FIRST = re.compile(r"[\w.]+(?=[:(]|$)")
_MAX_CLASS_CHARS = 100

CONTROL_FLOW = ("awaiting_input", "handed_over", "returned")


def ending_of_finish_reason(reason: str) -> Ending:
    """One that is not in the table, such as `tool_calls`, gives no answer."""
    word = reason.rpartition(".")[2].lower().replace("-", "_").removeprefix("finish_reason_")
    return _BY_FINISH_REASON.get(word, "unknown")


def ending_of_class(name: str) -> Ending | None:
    """Of an exception, by the name of its class."""
    return next((ending for ending, names in _BY_EXCEPTION.items() if names.fullmatch(name)), None)


def finish_reasons(span: Seen) -> list[str]:
    given = next((span.attributes[key] for key in _FINISH_ATTRIBUTES if key in span.attributes), None)
    reasons = given if isinstance(given, list) else [given or (span.said and span.said[-1].finish_reason)]
    return [reason for reason in reasons if reason and isinstance(reason, str)]


def ending_of_output(span: Seen) -> Ending | None:
    """Of a model call or an agent."""
    endings = [ending_of_finish_reason(reason) for reason in finish_reasons(span)]
    if other := next((ending for ending in endings if ending != "completed"), None):
        return other
    if (span.said and span.said[-1].tool_calls) or span.attributes.get("response.has_tool_call") is True:
        return "unknown"
    if endings:
        maker = f"{span.fields.get('provider')} {span.fields.get('model')}"
        is_in_doubt = span.kind == "model" and not span.said and _STOPS_FOR_TOOLS.search(maker)
        return "returned" if is_in_doubt else "completed"
    if has_used_all_tokens(span):
        return "budget_exhausted"
    # A stream that is left early has text too. Its usage would have come last.
    whole = span.kind == "agent" or span.fields.get("status") == "ok" or has_output_tokens(span)
    return "completed" if whole and answer_of(span.said) else None


def has_output_tokens(span: Seen) -> bool:
    return bool(span.fields.get("usage", {}).get("output_tokens"))


def has_used_all_tokens(span: Seen) -> bool:
    """Where a call gives no finish reason, only this shows that it was cut off."""
    if span.kind != "model" or not has_output_tokens(span):
        return False
    asked = span.attributes | as_object(unpacked(span.attributes.get("llm.invocation_parameters")))
    limits = (limit for name in _TOKEN_LIMITS if type(limit := asked.get(name)) is int)
    return any(0 < limit <= span.fields["usage"]["output_tokens"] for limit in limits)


def error_type(span: Seen) -> str | None:
    raised = list(span.events("exception"))
    named = (text_in(raised[-1], "exception.type") or "exception") if raised else None
    return span.text("error.type") or named


def error_message(span: Seen) -> str | None:
    """Without the traceback that some append."""
    raised = next(reversed(list(span.events("exception"))), {})
    message = text_in(raised, "exception.message") or text_in(span.otel, "status_message")
    return (message or span.text("error", "error.message") or "").partition("Traceback (most")[
        0
    ].strip() or None


def ending_of_exception(span: Seen) -> Ending | None:
    """Only an explicit `ok` outweighs an error that the span recorded, and control flow is told even then."""
    status, raised = span.fields.get("status"), span.fields.get("error_type")
    if status != "error" and raised is None:
        return None
    message = (error_message(span) or "")[:MAX_FIELD_CHARS]
    named = raised or ((found := _NAMED_FIRST.match(message)) and found[0]) or ""
    known = ending_of_class(named.rpartition(".")[2][:_MAX_CLASS_CHARS])
    if status == "ok":
        return known if known in CONTROL_FLOW else None
    return known or next((ending for ending, start in _BY_MESSAGE.items() if start.match(message)), "error")
