"""LangGraph and LangChain, whose spans carry each step's `metadata`."""

import re
from hashlib import blake2b

from attestream_contracts.messages.message import unpacked
from attestream_contracts.spans.conventions.seen import Seen, as_object, text_in

_GRAPHS = ("langgraph", "langchain_create_agent", "deepagents")
_RESPONSE_ID = re.compile(r'"id": ?"((?:chatcmpl-|resp_|msg_)[\w-]{1,200})"')
_TOOLS_PARSER = re.compile(r"(?:Pydantic|JsonOutput(?:Key)?)ToolsParser")
_LIMITER = re.compile(r"\w*CallLimitMiddleware")


def read(span: Seen) -> None:
    metadata = as_object(unpacked(span.attributes.get("metadata")))
    task = text_in(metadata, "langgraph_checkpoint_ns")
    is_graph = task is None and (span.name == "LangGraph" or metadata.get("ls_integration") in _GRAPHS)
    if not (task or is_graph or span.scope == "openinference.instrumentation.langchain"):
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
        _read_output(span, output, is_graph)


def _read_output(span: Seen, output: str, is_graph: bool) -> None:
    if _TOOLS_PARSER.fullmatch(span.name) and output not in ("null", "[]"):
        span.note(ending="completed")  # the tool that the model asked for was the form of its answer
    elif _LIMITER.match(span.name) and '"jump_to": "end"' in output:
        span.note(ending="budget_exhausted")
    elif is_graph or span.fields.get("graph_task"):
        # A graph returns its state when it is paused too, and that may hold an earlier turn's answer.
        span.note(ending="completed" if structured_response(output) is not None else "returned")


def structured_response(output: object) -> object:
    """The answer in the state of an agent that was asked for a structure, if its last turn gave one."""
    if not isinstance(output, str) or '"structured_response"' not in output:
        return None
    state = as_object(unpacked(output))
    last = as_object(messages[-1]) if isinstance(messages := state.get("messages"), list) and messages else {}
    return None if as_object(last.get("data")).get("tool_calls") else state.get("structured_response")
