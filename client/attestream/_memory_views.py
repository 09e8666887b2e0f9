"""A run and its steps, read from the entries of a ledger in memory. A test holds them to the projections'."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Raw

from attestream._records import as_python
from attestream_contracts.entry import Record
from attestream_contracts.events import Missing, RunGap, RunStep, RunStopped
from attestream_contracts.jsontext import Fields, raw, text_of, value_of, without_nulls
from attestream_contracts.notes import Attachment
from attestream_contracts.outcome import flatten_summary
from attestream_contracts.run import NOT_RUN, Run, kind_and_status, summary_of
from attestream_contracts.views import NULL, Reported, RunView, StepView, UsageTotals


def _contents(attachments: Mapping[str, Attachment], attached: Fields) -> dict[str, Raw]:
    return {name: attached[attachment.digest] for name, attachment in attachments.items()}


def _flags(records: Sequence[Record]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(flag for record in records for flag in record.notes.flags))


def step_views(records: Sequence[Record], attached: Fields) -> list[StepView]:
    entries: dict[int | None, list[Record]] = {}
    for record in records:
        if isinstance(record.event, RunStep):
            entries.setdefault(record.notes.step, []).append(record)
    return [_step_view(each, attached) for each in entries.values()]


def _step_view(records: Sequence[Record], attached: Fields) -> StepView:
    given: StepView = {}
    attachments: dict[str, Attachment] = {}
    for record in records:
        given |= without_nulls(record.fields()) | _contents(record.notes.attachments, attached)
        attachments |= record.notes.attachments
    first, last = records[0], records[-1]
    assert isinstance(last.event, RunStep)
    kind, status = kind_and_status(last.event, last.notes)
    known: dict[str, object] = {
        "number": last.notes.step,
        "kind": kind,
        "status": status,
        "seq": last.entry.seq,
    }
    known |= {"time": first.entry.time, "updated_at": last.entry.time}
    return (
        given
        | {name: raw(value) for name, value in known.items()}
        | {
            "flags": raw(_flags(records)),
            "attachments": raw(attachments),
        }
    )


def run_view(run_id: str, run: Run, records: Sequence[Record], attached: Fields) -> RunView:
    """Without `label` and `trace_file`: nothing is exported."""
    start, terms = records[0], run.contract.terms
    steps = as_python(step_views(records, attached), list[dict[str, Any]])
    ran = [step for step in steps if step.get("model") and step["status"] not in NOT_RUN]
    models = dict.fromkeys(step["model"] for step in ran)
    inherited = [*start.notes.inherited, *(n for n, a in start.notes.attachments.items() if a.inherited)]
    view = RunView(
        id=run_id,
        chain=f"run/{run_id}",
        state="cancelling" if run.cancel else "running",
        started_at=start.entry.time,
        updated_at=records[-1].entry.time,
        role=terms.role,
        model=terms.model or next(iter(models), None),
        profile=terms.profile,
        labels=terms.labels or {},
        cancel=run.cancel,
        parent=terms.parent.run if terms.parent else None,
        relation=(terms.parent.relation or "continues") if terms.parent else None,
        contract=run.contract.fields | _contents(run.contract.attachments, attached),
        inherited=tuple(sorted(inherited)),
        overridden=tuple(sorted(start.notes.overridden)),
        carried=start.notes.carried,
        depth_left=run.depth_left,
        profile_at_start=start.notes.profile,
        attachments=run.contract.attachments,
        step_count=run.step_count,
        events_dropped=sum(record.event.count for record in records if isinstance(record.event, RunGap)),
        usage=_usage(steps),
        usage_by_model={model: _usage([step for step in ran if step["model"] == model]) for model in models},
        flags=_flags(records),
    )
    return _stopped(view, records[run.stop.head.seq - 1], attached) if run.stop else view


def _usage(steps: Sequence[Mapping[str, Any]]) -> UsageTotals:
    reports = [step["usage"] for step in steps if "usage" in step]
    totals = {name: sum(each.get(name) or 0 for each in reports) for name in UsageTotals.__struct_fields__}
    return msgspec.convert(totals | {"cost_usd": round(totals["cost_usd"], 10)}, UsageTotals)


def _stopped(view: RunView, record: Record, attached: Fields) -> RunView:
    stop, notes = record.event, record.notes
    assert isinstance(stop, RunStopped)
    assert notes.outcome
    fields = record.fields() | _contents(notes.attachments, attached)
    summary = summary_of(stop, notes)
    if "summary" in notes.attachments:
        summary = flatten_summary(value_of(fields["summary"])) or text_of(fields["summary"])
    listed = [Missing(item) if isinstance(item, str) else item for item in stop.missing or ()]
    named = {(item.kind, item.label) for item in listed}
    return msgspec.structs.replace(
        view,
        **msgspec.structs.asdict(notes.outcome),
        state="stopped",
        stopped_at=record.entry.time,
        reported=Reported(stop.reason, stop.claim),
        summary=summary,
        result=fields.get("result", NULL),
        missing=(*listed, *(item for item in notes.missing if (item.kind, item.label) not in named)),
        profile_at_stop=notes.profile,
        attachments=view.attachments | notes.attachments,
    )
