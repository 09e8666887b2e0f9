"""What a run did, less what is new each time that it does the same: times, ids and counts of tokens."""

from collections.abc import Collection, Iterator, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from attestream_contracts.differences import without
from attestream_contracts.log.data import Attachment
from attestream_contracts.messages.message import Message, plain
from attestream_contracts.messages.reading import Side, arguments_in, messages_in, result_in
from attestream_contracts.runs.views import RunView, StepView
from attestream_contracts.times import parse_time

_COMPARED = ("name", "status", "model", "input", "output", "error", "not_run", "flags")
_CONVERSATION_KEYS = ("messages", "input", "contents")
_INSTRUCTION_KEYS = ("system", "instructions", "system_instruction")
_sorted_json = msgspec.json.Encoder(order="sorted").encode


class StepName(msgspec.Struct, frozen=True):
    """A step. A spawned run stands before its own steps, with the kind `run` and the number 0."""

    run: str
    number: int
    kind: str
    name: str
    status: str
    elapsed_ms: float | None = None


class Act(NamedTuple):
    step: StepName
    fields: dict[str, Any]
    """What is compared."""
    unread: frozenset[str]
    """The fields that are erased, or too large to have been fetched."""
    call: bytes
    """A digest of its kind, name and input."""
    alongside: bool = False
    """It was under way together with the act before it, so their order is chance."""


def acts_of(run: RunView, steps: Sequence[StepView], ignore: Collection[str]) -> Iterator[Act]:
    busy_until, asked_together = "", False
    for view in steps:
        step = {name: plain(value) for name, value in view.items()}
        kind, elapsed_ms = step["kind"], step.get("elapsed_ms")
        name = StepName(run.id, step["number"], kind, step["name"], step["status"], _as_float(elapsed_ms))
        fields = {key: step[key] for key in _COMPARED if step.get(key) not in (None, [])}
        fields |= _content(step, from_spans=run.chain.startswith("otel/"))
        attachments = msgspec.json.decode(view["attachments"], type=dict[str, Attachment])
        unread = {key for key in attachments if key not in view}
        if "attributes" in unread or (run.erased and "erased" in view):
            unread |= {"input", "output", "error", "not_run"}
        is_asked = kind == "tool" and "tool_call_id" in step  # one reply can ask for several tools at once
        alongside = kind != "note" and (
            parse_time(step["time"]).key < busy_until or (is_asked and asked_together)
        )
        yield _act(name, fields, unread & set(_COMPARED), ignore)._replace(alongside=alongside)
        busy_until = "" if kind == "note" else max(busy_until, parse_time(step["updated_at"]).key)
        asked_together = is_asked


def act_of_spawned(run: RunView, ignore: Collection[str]) -> Act:
    name = StepName(run.id, 0, "run", run.role or "", run.stop_reason or run.state)
    fields = {"name": name.name, "input": plain(run.contract.get("input")), **ending_of(run)}
    return _act(name, fields, unread_of(run) & fields.keys(), ignore)


def ending_of(run: RunView) -> dict[str, Any]:
    said = {name: getattr(run, name) for name in ("state", "stop_reason", "completion_claim", "summary")}
    return said | {"result": plain(run.result), "missing": [each.label for each in run.missing]}


def unread_of(run: RunView) -> set[str]:
    """The fields of a run's start and stop that its view does not hold."""
    if run.erased:
        return {"input", "task", "context", "summary", "result", "missing"}
    held = {*run.contract, *(name for name, value in ending_of(run).items() if value is not None)}
    return run.attachments.keys() - held


def _act(step: StepName, fields: dict[str, Any], unread: set[str], ignore: Collection[str]) -> Act:
    fields = without(fields, ignore)
    call = sha256(_sorted_json([step.kind, step.name, fields.get("input")])).digest()
    return Act(step, fields, frozenset(without(dict.fromkeys(unread), ignore)), call)


def _as_float(number: Any) -> float | None:
    return float(bytes(number)) if isinstance(number, msgspec.Raw) else number


def _content(step: dict[str, Any], *, from_spans: bool) -> dict[str, Any]:
    given, got = step.get("input"), step.get("output")
    attributes = step.get("attributes") if from_spans else None
    if step["kind"] == "model":
        given, got = _said(given, "user", attributes), _said(got, "assistant", attributes)
    elif step["kind"] == "tool" and from_spans:
        result = result_in(got, attributes)
        given, got = arguments_in(given, attributes), result and _without_ids(result)
    return {name: value for name, value in (("input", given), ("output", got)) if value is not None}


def _said(value: Any, side: Side, attributes: object) -> Any:
    """A request or a reply as its messages, since a provider wraps them in ids and times of its own."""
    messages = messages_in(value, side, attributes)
    if not messages or any(each.media for each in messages):  # a message holds only the type of an image
        return value
    said = list(map(_without_ids, messages))
    request = value if side == "user" and isinstance(value, dict) else {}
    if not any(isinstance(request.get(key), list) for key in _CONVERSATION_KEYS):
        return said
    settings = {
        key: each for key, each in request.items() if key not in _CONVERSATION_KEYS + _INSTRUCTION_KEYS
    }
    return {"messages": said, **settings}


def _without_ids(message: Message) -> dict[str, Any]:
    fields = {
        "role": message.role,
        "name": message.name,
        "text": message.text if message.data is None else None,
        "tool_calls": [{"name": call.name, "arguments": call.arguments} for call in message.tool_calls],
        "failed": message.failed,
        "reasoning": message.reasoning,
        "finish_reason": message.finish_reason,
    }
    data = {} if message.data is None else {"data": message.data}
    return {name: value for name, value in fields.items() if value} | data
