"""LangGraph's interrupts as requests for approval, and a rejection as the result of a LangChain tool."""

from collections.abc import Iterator
from functools import wraps
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool

from attestream.approvals import Answer
from attestream.endings import ApprovalRejected

_WORDS = dict.fromkeys(("approve", "approved", "accept", "yes", "y"), True)
_WORDS |= dict.fromkeys(("reject", "rejected", "deny", "no", "n"), False)


def questions_in(interrupt: Any, node: str, thread: str | None) -> Iterator[tuple[str, object, str]]:
    """Each tool, input and `call_id`. An interrupt that is not the middleware's is about its node."""
    call_id, value = f"{thread}/{interrupt.id}", interrupt.value
    actions = value.get("action_requests") if isinstance(value, dict) else None
    if isinstance(actions, list) and all(isinstance(each, dict) and "name" in each for each in actions):
        yield from ((each["name"], each.get("args"), f"{call_id}#{n}") for n, each in enumerate(actions))
    else:
        yield node, value, f"{call_id}#"


def answer_in(resume: object, thread: str | None, call_id: str) -> Answer | None:
    """`resume` answers the thread's one interrupt, or several by their ids."""
    asked_on, _, rest = call_id.rpartition("/")
    interrupt_id, _, index = rest.partition("#")
    if isinstance(resume, dict) and all(len(str(key)) == len(interrupt_id) for key in resume):
        resume = resume.get(interrupt_id)
    if asked_on != str(thread) or resume is None:
        return None
    if not index.isdigit():
        return Answer(resume if isinstance(resume, bool) else _WORDS.get(str(resume).strip().lower()))
    try:
        decision = resume["decisions"][int(index)]  # type: ignore[index]
        return Answer({"approve": True, "reject": False}.get(decision["type"]), decision.get("message"))
    except (LookupError, TypeError):  # the middleware will say what is wrong with it
        return None


def answer_for_rejected_tools() -> None:
    """A callback can keep a tool from running only by raising, which would end the whole agent."""
    run, arun = BaseTool.run, BaseTool.arun

    @wraps(run)
    def run_unless_rejected(tool: Any, *args: Any, **options: Any) -> Any:
        try:
            return run(tool, *args, **options)
        except ApprovalRejected as rejection:
            return _told(tool, options.get("tool_call_id"), rejection)

    @wraps(arun)
    async def arun_unless_rejected(tool: Any, *args: Any, **options: Any) -> Any:
        try:
            return await arun(tool, *args, **options)
        except ApprovalRejected as rejection:
            return _told(tool, options.get("tool_call_id"), rejection)

    BaseTool.run, BaseTool.arun = run_unless_rejected, arun_unless_rejected


def _told(tool: Any, call_id: str | None, rejection: ApprovalRejected) -> Any:
    if call_id is None:  # it was code that called, not a model
        raise rejection
    return ToolMessage(str(rejection), name=tool.name, tool_call_id=call_id, status="error")
