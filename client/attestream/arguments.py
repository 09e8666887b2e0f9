"""The keywords of the SDK's calls, and the `data` of events that they become. Values are captured here."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypedDict

import msgspec

from attestream_contracts.capture import capture, text
from attestream_contracts.log.attachments import ATTACHABLE
from attestream_contracts.runs import events
from attestream_contracts.runs.events import InputMode, StepKind, ValidationMode
from attestream_contracts.runs.usage import read_usage

log = logging.getLogger("attestream")

Private = Collection[str] | bool | None
"""Fields to keep out of the entry, as attachments that can be erased. True stands for all content."""


class Contract(TypedDict, total=False):
    """What a run is for, and what it may do. The manual explains each."""

    id: str | None
    task: object
    context: object
    role: str | None
    model: str | None
    max_steps: int | None
    max_tool_calls: int | None
    max_depth: int | None
    max_tokens: int | None
    max_cost_usd: float | None
    allow_tools: Collection[str] | None
    block_tools: Collection[str] | None
    approve_tools: Collection[str] | None
    approval_timeout_s: float | None
    approval_wait_s: float | None
    allow_models: Collection[str] | None
    block_models: Collection[str] | None
    read_only: bool | None
    expect_steps: Collection[str] | None
    expect_tools: Collection[str] | None
    input_mode: InputMode | None
    validation_mode: ValidationMode | None
    export: str | bool | None
    profile: str | None
    lease_s: float | None
    labels: Mapping[str, object] | None
    private: Private


class Usage(TypedDict, total=False):
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    reasoning_tokens: int
    cost_usd: float


def check_keywords(options: Mapping[str, object], known: type) -> None:
    for name in options.keys() - known.__optional_keys__:  # type: ignore[attr-defined]
        raise TypeError(f"unexpected keyword argument {name!r}")


_OWN_FIGURES = frozenset(events.Usage.__struct_fields__)
_VALUES = ("task", "context", "input_mode", "validation_mode", "lease_s")
_TEXTS = ("role", "model", "profile")
_LIMITS = ("max_steps", "max_tool_calls", "max_depth", "max_tokens", "max_cost_usd")
_NAME_LISTS = {
    "allow_tools": ("tools", "allow"),
    "block_tools": ("tools", "block"),
    "approve_tools": ("tools", "approve"),
    "allow_models": ("models", "allow"),
    "block_models": ("models", "block"),
    "expect_steps": ("expects", "steps"),
    "expect_tools": ("expects", "tools"),
}


def names(given: object) -> list[str]:
    """One name is a list of one, not of its letters. A function stands for its name."""
    many = given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    listed = [text(capture(getattr(name, "__name__", name))) for name in many if name is not None]
    return sorted(listed) if isinstance(given, set | frozenset) else listed


def start_data(input: object, options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    data = {} if input is None else {"input": capture(input)}
    data |= {name: capture(given[name]) for name in _VALUES if name in given}
    data |= {name: text(given[name]) for name in _TEXTS if name in given}
    if "read_only" in given:
        data["read_only"] = bool(given["read_only"])
    if budget := {name: capture(given[name]) for name in _LIMITS if name in given}:
        data["budget"] = budget
    for keyword, (field, key) in _NAME_LISTS.items():
        if keyword in given:
            data.setdefault(field, {})[key] = names(given[keyword])
    if "approval_timeout_s" in given:
        data.setdefault("tools", {})["approval_timeout_s"] = capture(given["approval_timeout_s"])
    if export := given.get("export"):
        data["export"] = {} if export is True else {"folder": text(export)}
    if isinstance(labels := capture(given.get("labels")), dict):
        data["labels"] = {name: text(value) for name, value in labels.items() if value is not None}
    return data


def step_data(name: str, kind: StepKind, input: object, model: str | None, mutates: bool) -> dict[str, Any]:
    data: dict[str, Any] = {"name": text(name) or "unnamed", "kind": capture(kind)}
    if input is not None:
        data["input"] = capture(input)
    if model:
        data["model"] = text(model)
    if mutates:
        data["mutates"] = True
    return data


def usage_data(usage: object) -> Any:
    """Our own figures as they were given, or a provider's as ours. None if there are none to be read."""
    if usage is None or (type(usage) is dict and usage.keys() <= _OWN_FIGURES):
        return capture(usage)
    if figures := read_usage(usage):
        return msgspec.to_builtins(figures)
    log.warning("a step is recorded without its usage: no figure was found in the %s", type(usage).__name__)
    return None


def report_data(claim: str | None, summary: object, result: object, missing: Sequence[str]) -> dict[str, Any]:
    return captured(claim=claim, summary=summary, result=result, missing=names(missing) or None)


def private_names(private: Private) -> list[str]:
    if not private:
        return []
    return list(ATTACHABLE) if private is True else names(private)


def private_of_start(private: Private) -> list[str] | None:
    """A start names all of them, so that the ledger can pass them down. None leaves that to the parent."""
    return None if private is None else [name for name in private_names(private) if name != "error"]


def private_fields(data: dict[str, Any], wanted: list[str]) -> list[str]:
    """A name that could be no attachment is passed on: the ledger's refusal is better than a leak."""
    failed = isinstance(data.get("result"), dict) and "error" in data["result"]
    quoting = ["summary", "result"] if failed else ["error"]  # an error's message can quote a private value
    named = dict.fromkeys(wanted + quoting)
    return [name for name in named if name in data or name not in (*ATTACHABLE, "error")]


def texts(**fields: object) -> dict[str, Any]:
    return {name: text(value) for name, value in fields.items() if value is not None}


def captured(**fields: object) -> dict[str, Any]:
    return {name: capture(value) for name, value in fields.items() if value is not None}
