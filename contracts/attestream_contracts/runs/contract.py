"""A run's contract: the fields of its start, what a continuation inherits, and the bounds that they set.

The ledger flags each breach, and the SDK uses the same rules to prevent it.
"""

import re
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Raw

from attestream_contracts import jsontext
from attestream_contracts.errors import quoted
from attestream_contracts.log.data import Attachment, Flag, NamespaceSettings
from attestream_contracts.runs.events import Access, RunNotes, RunStarted, StepKind
from attestream_contracts.runs.outcome import StopReason

CONTRACT_FIELDS = RunStarted.__struct_fields__
_IN_PARTS = ("budget", "tools", "models", "expects")
_NEVER_INHERITED = frozenset({"input", "parent", "labels", "rerun_of"})

_ASKS_FOR_AGREEMENT = re.compile(r"\b(?:prove|confirm|show)\s+that\b")


class Contract(msgspec.Struct, frozen=True):
    fields: dict[str, Raw]
    """The inline fields, own and inherited, as they were sent."""
    attachments: dict[str, Attachment]
    terms: RunStarted
    """`fields`, typed."""
    imported: bool = False

    def has(self, field: str) -> bool:
        return field in self.fields or field in self.attachments


def is_import(inline: jsontext.Fields, attached: Container[str]) -> bool:
    """An import inherits nothing, may name an absent parent, and has no lease."""
    return "imported" in attached or ("imported" in inline and not jsontext.is_null(inline["imported"]))


def contract_of(
    fields: jsontext.Fields,
    attachments: Mapping[str, Attachment] | None = None,
    terms: RunStarted | None = None,
) -> Contract:
    """`terms` spares typing `fields` again, where the caller has done that."""
    given, attached = jsontext.without_nulls(fields), attachments or {}
    # Copies, because a Raw keeps alive the whole request or commit that it was cut from.
    kept = {name: given[name].copy() for name in CONTRACT_FIELDS if name in given}
    return Contract(
        kept,
        {name: attachment for name, attachment in attached.items() if name in CONTRACT_FIELDS},
        terms or jsontext.decode_typed(jsontext.encode(kept), RunStarted),
        imported=is_import(fields, attached),
    )


def inherit(child: Contract, parent: Contract, model_that_ran: str | None) -> RunNotes:
    """What `child` inherits and overrides. Of a field with parts, it overrides only those it gives."""
    offered = {name: value for name, value in parent.fields.items() if name not in _NEVER_INHERITED}
    if model_that_ran:
        offered.setdefault("model", jsontext.raw(model_that_ran))
    if "export" in offered:
        offered["export"] = jsontext.raw(
            {k: v for k, v in jsontext.decode_fields(offered["export"]).items() if k != "label"}
        )
    names = [name for name in CONTRACT_FIELDS if name in offered or name in parent.attachments]
    names = [name for name in names if name not in _NEVER_INHERITED]
    taken = [name for name in names if not child.has(name)]
    if (child.terms.input_mode or parent.terms.input_mode) in ("DIRECT", "RESUME"):
        taken = [name for name in taken if name != "task"]  # these modes forbid a task
    return RunNotes(
        inherited={name: offered[name] for name in taken if name in offered} | _completed(child, offered),
        attachments={
            name: msgspec.structs.replace(parent.attachments[name], inherited=True)
            for name in taken
            if name in parent.attachments
        },
        overridden=tuple(name for name in names if child.has(name)),
    )


def _completed(child: Contract, offered: jsontext.Fields) -> dict[str, Raw]:
    """The fields that the child gives only some parts of, each with the parent's other parts."""
    completed = {}
    for name in _IN_PARTS:
        if name in child.fields and name in offered:
            given = (jsontext.decode_fields(fields[name]) for fields in (child.fields, offered))
            own, parents = map(jsontext.without_nulls, given)
            if parents.keys() - own.keys():
                completed[name] = jsontext.raw(parents | own)
    return completed


class Breach(NamedTuple):
    flag: Flag
    message: str
    stop_reason: StopReason | None
    """How a run ends that is stopped for this. None for a warning."""


class Call(msgspec.Struct, frozen=True, gc=False):
    """A step that is about to run, and how many ran before it."""

    name: str
    kind: StepKind
    model: str | None
    mutates: bool
    steps_before: int
    tool_calls_before: int


def has_bounds(terms: RunStarted, settings: NamespaceSettings) -> bool:
    """If not, no step can be a breach."""
    return bool(terms.budget or terms.tools or terms.models or terms.read_only or settings.blocked_models)


def step_breaches(terms: RunStarted, call: Call, settings: NamespaceSettings) -> Iterator[Breach]:
    if call.kind == "tool" and (why := _denial(call.name, terms.tools)):
        yield Breach(Flag.TOOL_BLOCKED, f"tool {quoted(call.name)} {why}", "tool_blocked")
    if model := model_of(terms, call):
        yield from _model_breaches(model, terms, settings)
    if call.mutates and terms.read_only:
        message = f"{quoted(call.name)} changes something, and the run is read-only"
        yield Breach(Flag.READ_ONLY_VIOLATED, message, "policy_stop")
    if budget := terms.budget:
        if budget.max_steps is not None and call.steps_before >= budget.max_steps:
            message = f"the run has used its max_steps of {budget.max_steps}"
            yield Breach(Flag.OVER_MAX_STEPS, message, "budget_exhausted")
        limit = budget.max_tool_calls
        if call.kind == "tool" and limit is not None and call.tool_calls_before >= limit:
            message = f"the run has used its max_tool_calls of {limit}"
            yield Breach(Flag.OVER_MAX_TOOL_CALLS, message, "budget_exhausted")


def model_of(terms: RunStarted, call: Call) -> str | None:
    """A model call that names no model used the run's, or else the one that it is named after."""
    return call.model or (terms.model or call.name if call.kind == "model" else None)


def start_breaches(
    contract: Contract, depth_left: int | None, settings: NamespaceSettings
) -> Iterator[Breach]:
    if depth_left is not None and depth_left < 0:
        yield Breach(
            Flag.OVER_MAX_DEPTH, "the run is nested deeper than max_depth allows", "budget_exhausted"
        )
    if contract.terms.model:
        yield from _model_breaches(contract.terms.model, contract.terms, settings)
    for message in _mode_faults(contract):
        yield Breach(Flag.INPUT_MODE_VIOLATED, message, "policy_stop")
    if contract.terms.input_mode == "NON_LEADING_EPISTEMIC" and _task_leads(contract):
        yield leading_task(contract.terms)


def leading_task(terms: RunStarted) -> Breach:
    stops: StopReason | None = "policy_stop" if terms.validation_mode == "ERROR" else None
    return Breach(Flag.LEADING_TASK, "the task repeats the input, or says what to conclude", stops)


def depth_left_for(terms: RunStarted, parents_depth_left: int | None) -> int | None:
    """`max_depth` counts levels of spawned runs. A continuation stays on its parent's level."""
    own = terms.budget.max_depth if terms.budget else None
    if terms.parent and terms.parent.relation == "spawned" and parents_depth_left is not None:
        return parents_depth_left - 1 if own is None else min(own, parents_depth_left - 1)
    return parents_depth_left if own is None else own


def _denial(name: str, access: Access | None) -> str | None:
    if access and name in (access.block or ()):
        return "is blocked for this run"
    if access and access.allow is not None and name not in access.allow:
        return "is not among those that this run allows"
    return None


def _model_breaches(model: str, terms: RunStarted, settings: NamespaceSettings) -> Iterator[Breach]:
    blocked_for_all = model in (settings.blocked_models or ())
    if why := "is blocked in this namespace" if blocked_for_all else _denial(model, terms.models):
        yield Breach(Flag.MODEL_BLOCKED, f"model {quoted(model)} {why}", "policy_stop")


def _mode_faults(contract: Contract) -> Iterator[str]:
    mode = contract.terms.input_mode
    if mode is None:
        return
    for field, wanted in (("input", mode != "RESUME"), ("task", mode not in ("DIRECT", "RESUME"))):
        if contract.has(field) != wanted:
            yield f"input_mode {mode} {'needs' if wanted else 'forbids'} the field {field}"
    if mode == "RESUME" and not contract.has("parent"):
        yield "input_mode RESUME needs a parent"
    if mode == "NON_LEADING_EPISTEMIC" and contract.terms.validation_mode not in ("WARN", "ERROR"):
        yield f"input_mode {mode} needs validation_mode WARN or ERROR"


def _task_leads(contract: Contract) -> bool:
    task, given = (
        " ".join(jsontext.text_of(contract.fields[name]).casefold().split())
        if name in contract.fields
        else ""
        for name in ("task", "input")
    )
    return bool(task) and (task == given or bool(_ASKS_FOR_AGREEMENT.search(task)))
