"""LangGraph and LangChain, whose spans carry each step's `metadata`."""

import re
from hashlib import blake2b

from attestream_contracts.messages.message import unpacked
from attestream_contracts.spans.conventions.endings import ending_of_output
from attestream_contracts.spans.conventions.seen import Object, Seen, as_object, text_in

_SCOPE = "openinference.instrumentation.langchain"
_AGENT = "langchain_create_agent"
_GRAPHS = ("langgraph", _AGENT, "deepagents")
_JUMP = re.compile(r'"jump_to": ?"end"')
_RESPONSE_ID = re.compile(r'"id": ?"((?:chatcmpl-|resp_|msg_)[\w-]{1,200})"')
_TOOLS_PARSER = re.compile(r"(?:Pydantic|JsonOutput(?:Key)?)ToolsParser")
_LIMITER = re.compile(r"\w{,80}CallLimitMiddleware")


def read(span: Seen) -> None:
    if "metadata" not in span.attributes and span.name != "LangGraph" and span.scope != _SCOPE:
        return
    metadata = as_object(unpacked(span.attributes.get("metadata")))
    task = text_in(metadata, "langgraph_checkpoint_ns")
    is_graph = task is None and (span.name == "LangGraph" or metadata.get("ls_integration") in _GRAPHS)
    if not (task or is_graph or span.scope == _SCOPE):
        return
    output = span.output.get("output.value") if isinstance(span.output, dict) else span.output
    output = output if isinstance(output, str) else ""
    span.note(conversation=span.fields.get("conversation") or text_in(metadata, "thread_id"))
    if task:
        span.note(graph_task=blake2b(task.encode(errors="replace"), digest_size=8).hexdigest())
    if span.kind == "agent" and not span.name.endswith("AgentExecutor"):
        # OpenInference calls anything an agent that has the word in its name.
        span.note(kind="tool" if span.fields.get("tool") else "other")
    if span.kind == "tool":
        span.note(call_id=text_in(metadata, "lc_tool_call_id"))
    elif span.kind == "model":
        span.note(call_id=span.fields.get("call_id") or ((found := _RESPONSE_ID.search(output)) and found[1]))
    elif is_graph:
        span.note(kind="agent")
    if output and span.kind in ("agent", "other"):
        _read_output(span, output, metadata, is_graph)


def _read_output(span: Seen, output: str, metadata: Object, is_graph: bool) -> None:
    jumps_to_the_end = bool(span.fields.get("graph_task")) and _JUMP.search(output)
    if _TOOLS_PARSER.fullmatch(span.name) and output not in ("null", "[]"):
        span.note(ending="completed")  # the tool that the model asked for was the form of its answer
    elif jumps_to_the_end and _LIMITER.match(span.name):
        span.note(ending="budget_exhausted")
    elif jumps_to_the_end and span.name.endswith((".before_agent", ".before_model")):
        span.note(ending="unknown")  # as a guardrail does, and as a cache may
    elif is_graph and (ending := ending_of_output(span)) in ("budget_exhausted", "policy_stop"):
        span.note(ending=ending)  # MLflow keeps the finish reason only here
    elif is_graph or span.fields.get("graph_task"):
        # A graph returns its state when it is paused too. Only one with a thread can be resumed.
        is_unpausable = is_graph and metadata.get("ls_integration") == _AGENT and "thread_id" not in metadata
        may_answer = is_unpausable or '"structured_response"' in output
        span.note(ending="completed" if may_answer and given_answer(output) is not None else "returned")


def given_answer(output: object) -> object:
    """The answer in an agent's final state, if it is a structure or a tool's result."""
    state = as_object(unpacked(output))
    last = as_object(messages[-1]) if isinstance(messages := state.get("messages"), list) and messages else {}
    message = as_object(last.get("data"))
    if message.get("tool_calls"):  # a structure that is there is an earlier turn's
        return None
    from_a_tool = message.get("type") == "tool" and message.get("status") == "success"
    return state.get("structured_response", message.get("content") if from_a_tool else None)
