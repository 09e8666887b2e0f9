"""What a producer may read: the content of the runs that it started, and of others the state and the bounds.

`as_asked_by` names the producer in a query, on HTTP and NATS alike, and whoever answers applies `may_read`.
What others are shown is listed, so that a new field is withheld until it is added here.
"""

from typing import Any, TypeVar

from msgspec.structs import replace

from attestream_contracts.api.access import Caller
from attestream_contracts.api.monitor_reads import check_proof_query
from attestream_contracts.api.queries import ADMINS_QUERIES, GetLedgerId, GetRates, GetSettings, Query
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import raw
from attestream_contracts.runs.events import CancelRequest, Carried, RunStarted
from attestream_contracts.runs.fold import Run
from attestream_contracts.runs.views import RunView, StepView

QueryT = TypeVar("QueryT", bound=Query[Any])

_BOUNDS = (
    *("role", "model", "profile", "parent", "lease_s", "rerun_of"),
    *("budget", "tools", "models", "read_only", "expects", "input_mode", "validation_mode"),
)
_STATE = (
    *("id", "chain", "state", "started_at", "stopped_at", "updated_at", "role", "model", "profile"),
    *("stop_reason", "completion_claim", "trace_status", "error_type"),
    *("unattended", "parent", "relation", "rerun_of", "went_live", "inherited", "overridden"),
    *("depth_left", "imposed", "step_count", "has_failed_step", "events_dropped", "flags", "erased"),
    *("usage", "usage_by_model", "tree_usage"),
)
_CONTENT = tuple(
    name
    for name in dict.fromkeys(RunStarted.__struct_fields__ + RunView.__struct_fields__)
    if name not in (*_BOUNDS, *_STATE, "contract", "cancel", "withheld")
)
_STEP_STATE = ("number", "kind", "status", "seq", "time", "updated_at", "flags")
_CARRIED_CONTENT = ("task", "summary")


def may_read(producer: str | None, started_by: str | None) -> bool:
    """`producer` is None for every other role.

    Runs made from spans have no starter, since whoever sends a parent span takes in the spans below it.
    """
    return producer is None or producer == started_by


def as_asked_by(caller: Caller | None, query: QueryT) -> QueryT:
    """A query without the field `producer` is closed to producers."""
    if caller and query.name in ADMINS_QUERIES and caller.role not in ("admin", "service"):
        raise Refused(
            Code.FORBIDDEN, f"this needs the role admin, and that of {caller.authid} is {caller.role}"
        )
    check_proof_query(caller, query)
    if caller is None or caller.role != "producer" or isinstance(query, GetLedgerId | GetRates | GetSettings):
        return query
    if "producer" not in query.__struct_fields__:
        raise Refused(Code.FORBIDDEN, f"this needs the role reader, and that of {caller.authid} is producer")
    return replace(query, producer=caller.authid)


def shown_run(producer: str | None, run: Run) -> RunView:
    if producer is None:
        return run.view()
    if may_read(producer, run.started_by):
        view, withheld = run.view(), run.foreign
    else:
        view, withheld = RunView(**{name: getattr(run, name) for name in _STATE}), _CONTENT
    return replace(
        view,
        contract={name: value for name, value in run.contract.items() if name not in withheld},
        attachments={name: item for name, item in view.attachments.items() if name not in withheld},
        carried=tuple(_shown_ending(ending, withheld) for ending in view.carried),
        cancel=shown_cancel(producer, run, run.cancel),
        trace_file=None if "export" in withheld else view.trace_file,
        withheld=withheld,
    )


def _shown_ending(ending: Carried, withheld: tuple[str, ...]) -> Carried:
    return replace(ending, **{name: None for name in _CARRIED_CONTENT if _of(name, ending.run) in withheld})


def shown_step(producer: str | None, run: Run, step: StepView) -> StepView:
    """`attach` counts another's steps against the budget by their kind and status."""
    if may_read(producer, run.started_by):
        return step
    return {name: step[name] for name in _STEP_STATE} | {"attachments": raw({})}


def shown_cancel(producer: str | None, run: Run, request: CancelRequest | None) -> CancelRequest | None:
    """A reason belongs to the run that was asked. Anyone can spawn below that run, and be passed a copy."""
    if request is None or may_read(producer, None if request.origin else run.started_by):
        return request
    return without_reason(request)


def without_reason(request: CancelRequest) -> CancelRequest:
    """As a notice tells it to producers, all of whom hear it."""
    return replace(request, reason=None)


def foreign_parts(run: Run, parent: Run | None) -> tuple[str, ...]:
    """What a continuation holds of runs that others started. It stays foreign all the way down the line."""
    parts = [name for name in run.inherited if name in _CONTENT]
    parts += (_of(name, each.run) for each in run.carried for name in _CARRIED_CONTENT if getattr(each, name))
    if parent is None or parent.started_by != run.started_by:
        return tuple(parts)
    foreign = {*parent.foreign, *(_of(name, parent.id) for name in parent.foreign)}
    return tuple(part for part in parts if part in foreign)


def _of(name: str, run_id: str) -> str:
    return f"{name} of {run_id}"
