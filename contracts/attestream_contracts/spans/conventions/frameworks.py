"""Where each framework departs from the shared conventions, or has its own."""

import re

from attestream_contracts.messages.message import unpacked, unquoted
from attestream_contracts.messages.reading import result_in
from attestream_contracts.spans.conventions.endings import (
    finish_reasons,
    has_output_tokens,
    has_used_all_tokens,
)
from attestream_contracts.spans.conventions.seen import Seen, as_object, text_in
from attestream_contracts.spans.events import Ending, SpanKind

_VERCEL_AGENT = re.compile(r"ai\.(?:generate|stream)(?:Text|Object)")
_MLFLOW: dict[str, SpanKind] = {
    **dict.fromkeys(("LLM", "CHAT_MODEL", "EMBEDDING"), "model"),
    "AGENT": "agent",
    "TOOL": "tool",
}
_TRACELOOP: dict[str, SpanKind] = {"workflow": "agent", "agent": "agent", "tool": "tool", "task": "other"}
_ADK_SCOPE = "gcp.vertex.agent"
_ADK_TOOLS: dict[str, Ending] = {"transfer_to_agent": "handed_over", "exit_loop": "completed"}
_ADK_UNCONFIRMED = "This tool call requires confirmation"
_CLAUDE_CODE: dict[str, SpanKind] = {
    **dict.fromkeys(("tool", "tool.execution"), "tool"),
    "interaction": "agent",
    "llm_request": "model",
}
_LLAMAINDEX_AGENT = re.compile(r"(\w{,80}Agent(?:Workflow|Runner)?)\.(?:run|a?(?:stream_)?chat)")
_LLAMAINDEX_TOOL = re.compile(r"\w{,80}Tool\.(?:a?call|__call__)")
_LLAMAINDEX_CALL_EVENTS = ("LLMChatStartEvent", "LLMCompletionStartEvent")


def openai_agents(span: Seen) -> None:
    """Through OpenInference, which wraps a whole trace in an `AGENT` that has no name and is always OK."""
    if span.scope != "openinference.instrumentation.openai_agents":
        return
    if span.kind == "agent" and span.text("agent.name", "graph.node.id"):
        span.note(agent=span.text("agent.name", "graph.node.id"))
        span.note(takes_over=span.text("graph.node.parent_id") and True)
    elif span.kind == "agent":
        span.note(kind="other")
    elif span.kind == "tool" and not span.fields.get("tool") and span.name.startswith("handoff"):
        span.note(kind="other", ending="handed_over")
    elif span.kind == "tool" and span.output is None and "input" in span.fields:
        span.note(ending="unknown")  # it waits for an approval, or returned None
    elif span.kind == "model" and not (span.said or finish_reasons(span)) and has_output_tokens(span):
        # Content is off, and each tool that it asked for would have a span.
        span.note(ending="budget_exhausted" if has_used_all_tokens(span) else "returned")


def pydantic_ai(span: Seen) -> None:
    if span.scope != "pydantic-ai" and span.families.isdisjoint(("pydantic_ai", "agent_name")):
        return
    if span.kind == "other" and span.text("agent_name") and span.name.endswith(" run"):  # before version 1.0
        span.note(kind="agent", agent=span.text("agent_name"))
    span.note(conversation=span.text("pydantic_ai.root_conversation_id"))
    if span.text("pydantic_ai.tool.deferral.name"):
        span.note(ending="awaiting_input")
    if span.kind == "model" and span.scope == "pydantic-ai" and not finish_reasons(span):
        span.note(ending="unknown")
    if span.kind != "agent" or not span.text("agent_name"):
        return
    result = as_object(unpacked(span.output))
    if {"calls", "approvals"} <= result.keys() and (result["calls"] or result["approvals"]):
        span.note(ending="awaiting_input")
    elif span.output is not None:
        span.note(ending="completed")
    elif '"content":' in (span.text("pydantic_ai.all_messages") or ""):
        span.note(ending="unknown")  # content is on, so a run that had ended would have its result here


def vercel(span: Seen) -> None:
    if "ai" not in span.families or not (operation := span.text("ai.operationId")):
        return
    span.note(model=span.fields.get("model") or span.text("ai.model.id"))
    span.note(provider=span.text("ai.model.provider"), response_model=span.text("ai.response.model"))
    span.note(call_id=span.text("ai.toolCall.id", "ai.response.id"))
    ids = (f"ai.telemetry.metadata.{name}Id" for name in ("conversation", "session", "thread"))
    span.note(conversation=span.fields.get("conversation") or span.text(*ids))
    span.label("user", span.text("ai.telemetry.metadata.userId"))
    if _VERCEL_AGENT.fullmatch(operation):
        span.note(kind="agent", agent=span.text("ai.telemetry.functionId"))
    elif operation == "ai.toolCall":
        span.note(kind="tool", tool=span.text("ai.toolCall.name"))
    elif operation.endswith((".doGenerate", ".doStream", ".doEmbed")):
        span.note(kind="model", aside=operation.endswith(".doEmbed") or None)


def mlflow(span: Seen) -> None:
    """Every value is JSON, and so a text has quotes."""
    if "mlflow.spanType" not in span.attributes:
        return

    def text(key: str) -> str | None:
        return text_in({key: unquoted(span.attributes.get(key))}, key)

    span_type = text("mlflow.spanType") or ""
    span.note(kind=_MLFLOW.get(span_type), model=text("mlflow.llm.model"), conversation=text("session.id"))
    span.note(provider=text("mlflow.llm.provider"))
    span.note(aside=span_type in ("EMBEDDING", "RETRIEVER", "GUARDRAIL", "EVALUATOR") or None)
    span.label("user", text("user.id"))


def traceloop(span: Seen) -> None:
    if "traceloop" not in span.families and "llm.request.type" not in span.attributes:
        return
    associated = "traceloop.association.properties."
    ids = (f"{associated}{name}_id" for name in ("conversation", "session", "chat", "thread"))
    span.note(conversation=span.fields.get("conversation") or span.text(*ids))
    span.label("user", span.text(f"{associated}user_id"))
    if request := span.text("llm.request.type"):
        span.note(kind="model", aside=request in ("embedding", "rerank") or None)
    elif kind := _TRACELOOP.get(span.text("traceloop.span.kind") or ""):
        is_wrapped = kind == "agent" and span.text("gen_ai.provider.name") == "langgraph"
        if is_wrapped or span.text("gen_ai.operation.name") == "create_agent":
            kind = "other"  # a graph's invocation is the `invoke_agent` span around this one
        span.note(kind=kind, **{kind: span.text("traceloop.entity.name")} if kind != "other" else {})


def strands(span: Seen) -> None:
    if "strands" in span.families:
        span.note(error_type=span.text("strands.cancellation.type"))
    if span.attributes.get("gen_ai.tool.status") == "error":
        span.note(status="error")


def google_adk(span: Seen) -> None:
    if "gcp" in span.families and not span.fields.get("conversation"):
        span.note(conversation=span.text("gcp.vertex.agent.session_id"))
    if span.fields.get("tool") in ("(merged tools)", "(merged)"):  # it repeats calls that ran side by side
        span.note(kind="other")
    if span.scope != _ADK_SCOPE:
        return
    if span.kind == "tool":
        _google_adk_tool(span)
    elif span.text("gen_ai.operation.name") == "invoke_agent":
        span.note(takes_over=True)  # the agents of one turn follow each other by transfers
    elif span.kind == "agent":
        span.note(kind="other", wraps=True)  # the runner calls each turn a workflow


def _google_adk_tool(span: Seen) -> None:
    tool, result = span.fields.get("tool") or "", result_in(span.output)
    if span.fields.get("call_id") == "<not specified>":  # no response has been made
        del span.fields["call_id"]
    if result and result.text.startswith(_ADK_UNCONFIRMED):
        span.note(ending="awaiting_input")
    elif span.text("gen_ai.tool.type") == "LongRunningFunctionTool" and "call_id" not in span.fields:
        span.note(ending="unknown")
    elif tool == "set_model_response":  # the form of the model's answer
        span.note(kind="other", ending="completed")
    else:
        span.note(ending=_ADK_TOOLS.get(tool))


def llamaindex(span: Seen) -> None:
    """A span is named after a method, and each of an agent's or a model's many methods has one."""
    if not span.scope.startswith(("openinference.instrumentation.llama_index", "llamaindex.")):
        return
    if agent := _LLAMAINDEX_AGENT.fullmatch(span.name):
        span.note(kind="agent", agent=agent[1])
        if span.scope.startswith("openinference.") and span.name.endswith(".run") and span.output is not None:
            span.note(ending="returned")  # its output is the workflow's last event, whatever that is
    elif span.kind == "agent" or "._prepare_" in span.name:
        span.note(kind="other")
    elif _LLAMAINDEX_TOOL.fullmatch(span.name):
        span.note(kind="tool")
    elif any(True for name in _LLAMAINDEX_CALL_EVENTS for _ in span.events(name)):
        span.note(kind="model")


def claude_code(span: Seen) -> None:
    if not span.name.startswith("claude_code."):
        return
    span.note(kind=_CLAUDE_CODE.get(span.name.removeprefix("claude_code."), "other"), agent="claude_code")
    span.note(tool=span.text("tool_name"), model=span.text("model"))
    if span.attributes.get("success") in (False, "false"):
        span.note(error_type=span.text("error_class") or "failed")
    if span.text("decision") in ("reject", "cancelled"):  # the part of a tool call that waits for permission
        span.note(kind="tool", error_type="PermissionDenied")
    # A sub-agent has no span but its tool's execution. If that fails, it stays the tool's failure.
    is_agent = span.name.endswith(".execution") and span.fields.get("tool") in ("Agent", "Task")
    if is_agent and "error_type" not in span.fields and span.fields.get("status") != "error":
        span.note(kind="agent", agent="sub-agent")
    elif span.name.startswith("claude_code.tool."):
        span.note(tool_part=True)


READERS = (
    openai_agents,
    pydantic_ai,
    vercel,
    mlflow,
    traceloop,
    strands,
    google_adk,
    llamaindex,
    claude_code,
)
