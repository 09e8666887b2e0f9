"""The conventions that many frameworks share: OpenTelemetry's for GenAI and MCP, and OpenInference."""

from attestream_contracts.spans.conventions.seen import Seen, text_in
from attestream_contracts.spans.events import SpanKind

_OPERATIONS: dict[str, SpanKind] = {
    **dict.fromkeys(("invoke_agent", "invoke_workflow", "invoke_swarm", "invoke_graph"), "agent"),
    **dict.fromkeys(("chat", "generate_content", "text_completion", "embeddings", "call_llm"), "model"),
    **dict.fromkeys(("create_agent", "retrieval", "invoke_node", "execute_event_loop_cycle"), "other"),
    "execute_tool": "tool",
}
_OPENINFERENCE: dict[str, SpanKind] = {"AGENT": "agent", "LLM": "model", "EMBEDDING": "model", "TOOL": "tool"}
_ASIDE = {"embeddings", "retrieval", "EMBEDDING", "RETRIEVER", "RERANKER", "GUARDRAIL", "EVALUATOR"}
_NAMES = {
    "agent": ("gen_ai.agent.name", "agent.name", "gen_ai.workflow.name"),
    "tool": ("gen_ai.tool.name", "tool.name"),
    "model": (
        *("gen_ai.request.model", "gen_ai.response.model", "llm.request.model_name", "llm.model_name"),
        *("llm.response.model_name", "embedding.model_name"),
    ),
    "response_model": ("gen_ai.response.model", "llm.response.model_name"),
    "provider": ("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system"),
    "conversation": ("gen_ai.conversation.id", "session.id"),
    "call_id": ("gen_ai.response.id", "gen_ai.tool.call.id", "tool_call.id", "tool.id"),
}
_MCP_CALL = "tools/call"


def read(span: Seen) -> None:
    for field, keys in _NAMES.items():
        if text := text_in(span.attributes, *keys):
            span.fields[field] = text
    first_word, _, target = span.name.partition(" ")
    span.note(kind=_kind(span, first_word))
    if span.kind != "other" and (_OPERATIONS.get(first_word) == span.kind or first_word == _MCP_CALL):
        span.note(**{span.kind: span.fields.get(span.kind) or target or None})
    if span.text("gen_ai.operation.name") in _ASIDE or span.text("openinference.span.kind") in _ASIDE:
        span.note(aside=True)


def _kind(span: Seen, first_word: str) -> SpanKind | None:
    if span.text("mcp.method.name") == _MCP_CALL:
        return "tool"
    if kind := _OPERATIONS.get(span.text("gen_ai.operation.name") or ""):
        return kind
    if declared := span.text("openinference.span.kind"):
        return _OPENINFERENCE.get(declared.upper(), "other")
    # A name alone, such as "chat", says nothing of a span that does not follow the conventions.
    if first_word in _OPERATIONS and any(key.startswith("gen_ai.") for key in span.attributes):
        return _OPERATIONS[first_word]
    return "tool" if span.text(*_NAMES["tool"]) else "model" if span.text(*_NAMES["model"]) else None
