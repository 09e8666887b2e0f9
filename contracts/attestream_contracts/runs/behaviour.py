"""What a run did, less what is new each time that it does the same: times, ids and counts of tokens."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from attestream_contracts.differences import without
from attestream_contracts.log.data import Attachment
from attestream_contracts.messages.message import Message, plain, unpacked
from attestream_contracts.messages.providers import settings_in
from attestream_contracts.messages.reading import Side, arguments_in, messages_in, result_in
from attestream_contracts.runs.views import RunView, StepView
from attestream_contracts.times import parse_time

_COMPARED = ("name", "status", "model", "input", "output", "error", "not_run", "flags")
_CONTENT = ("input", "output", "attributes")
_SPAN_SETTINGS = ("gen_ai.request.", "llm.invocation_parameters")
_PROVIDERS_IDS = ("previous_response_id",)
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
    fields: Callable[[], dict[str, Any]]
    """Parses what is compared. Kept parsed, it would take many times its stored size."""
    digest: bytes
    """Of those fields. Equal digests spare the parsing; unequal ones may still be 1 and 1.0."""
    unread: frozenset[str]
    """The fields that are erased, or too large to have been fetched."""
    call: bytes
    """A digest of its kind, name and input."""
    alongside: bool = False
    """It was under way together with the act before it, so their order is chance."""


def acts_of(run: RunView, steps: Sequence[StepView], ignore: Collection[str]) -> Iterator[Act]:
    busy_until, asked_together = "", False
    for view in steps:
        step = {name: plain(value) for name, value in view.items() if name not in _CONTENT}
        kind, elapsed_ms = step["kind"], step.get("elapsed_ms")
        name = StepName(run.id, step["number"], kind, step["name"], step["status"], _as_float(elapsed_ms))
        fields = partial(_fields_of_step, view, ignore, from_spans=run.chain.startswith("otel/"))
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
    return _act(name, partial(without, fields, ignore), unread_of(run) & fields.keys(), ignore)


def ending_of(run: RunView) -> dict[str, Any]:
    said = {name: getattr(run, name) for name in ("state", "stop_reason", "completion_claim", "summary")}
    return said | {"result": plain(run.result), "missing": [each.label for each in run.missing]}


def unread_of(run: RunView) -> set[str]:
    """The fields of a run's start and stop that its view does not hold."""
    if run.erased:
        return {"input", "task", "context", "summary", "result", "missing"}
    held = {*run.contract, *(name for name, value in ending_of(run).items() if value is not None)}
    return run.attachments.keys() - held


def _act(
    step: StepName, fields: Callable[[], dict[str, Any]], unread: set[str], ignore: Collection[str]
) -> Act:
    parsed = fields()
    whole, call = _digest(parsed), _digest([step.kind, step.name, parsed.get("input")])
    return Act(step, fields, whole, frozenset(without(dict.fromkeys(unread), ignore)), call)


def _digest(value: object) -> bytes:
    return sha256(_sorted_json(value)).digest()


def _fields_of_step(view: StepView, ignore: Collection[str], *, from_spans: bool) -> dict[str, Any]:
    step = {name: plain(view.get(name)) for name in (*_COMPARED, "kind", "attributes")}
    fields = {name: step[name] for name in _COMPARED if step[name] not in (None, [])}
    kept: dict[str, Any] = without(fields | _content(step, from_spans=from_spans), ignore)
    return kept


def _as_float(number: Any) -> float | None:
    return float(bytes(number)) if isinstance(number, msgspec.Raw) else number


def _content(step: dict[str, Any], *, from_spans: bool) -> dict[str, Any]:
    given, got, settings = step.get("input"), step.get("output"), None
    attributes = step.get("attributes") if from_spans else None
    if step["kind"] == "model":
        given, got = _said(given, "user", attributes), _said(got, "assistant", attributes)
        named = attributes.items() if isinstance(attributes, dict) else ()
        settings = {name: unpacked(value) for name, value in named if name.startswith(_SPAN_SETTINGS)} or None
    elif step["kind"] == "tool" and from_spans:
        result = result_in(got, attributes)
        given, got = arguments_in(given, attributes), result and _without_ids(result)
    content = {"input": given, "output": got, "settings": settings}
    return {name: value for name, value in content.items() if value is not None}


def _said(value: Any, side: Side, attributes: object) -> Any:
    """A request or a reply as its messages, since a provider wraps them in ids and times of its own."""
    messages = messages_in(value, side, attributes)
    if not messages or any(each.media for each in messages):  # a message holds only the type of an image
        return value
    said = list(map(_without_ids, messages))
    request = unpacked(value) if side == "user" else None
    if not isinstance(request, dict) or messages[-1].data == request:  # of no known shape, so all is there
        return said
    settings = {name: each for name, each in settings_in(request).items() if name not in _PROVIDERS_IDS}
    if "messages" in settings:  # they were not what was read
        return value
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
