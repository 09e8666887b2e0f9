"""The surfaces of a run: each a pure function of what the ledger holds, and the reads that feed it."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

import msgspec
from msgspec import Raw

from attestream.transport.reading import RunRecord, as_python, attachments_of, filled, get_run, get_steps
from attestream_contracts.api.queries import GetLineage, Query, ReadLines
from attestream_contracts.chains.records import as_erased, read_disclosed
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import raw
from attestream_contracts.log.data import Attachment, Erased
from attestream_contracts.log.entry import Damage
from attestream_contracts.log.erasure import covers
from attestream_contracts.runs.events import Outcome, RunAlive, RunNotes, RunStep
from attestream_contracts.runs.views import Lineage, RunView, StepPage, StepView
from attestream_contracts.spans.decide import trace_of_run
from attestream_contracts.times import parse_time

AnswerT = TypeVar("AnswerT")
Item = dict[str, Any]
_ENDING = ("state", "stop_reason", "completion_claim")
_PATH_KEYS = ("path", "filePath", "file_path", "file", "filename")
_STATE_OPENS, _STATE_CLOSES = "\n## Traceable State\n\n```json\n", "\n```\n"


class Readable(Protocol):
    async def read(self, query: Query[AnswerT]) -> AnswerT: ...
    def lines(self, query: ReadLines) -> AsyncIterator[tuple[list[bytes], str]]: ...


class Sources(NamedTuple):
    """Only what a surface `needs` is fetched."""

    run: RunRecord
    steps: list[Item]
    tree: Lineage | None
    parent: RunRecord | None
    statuses: list[Item]


class Shown(NamedTuple):
    facts: Item
    items: list[Item] | None = None


class Surface(NamedTuple):
    show: Callable[[Sources], Shown]
    needs: tuple[str, ...] = ()
    from_first: bool = False
    """With no offset a list shows its last items, unless this is set."""


def _pick(source: Item | msgspec.Struct, *names: str) -> Item:
    return {name: source.get(name) if isinstance(source, dict) else getattr(source, name) for name in names}


def _tool_calls(sources: Sources) -> list[Item]:
    return [step for step in sources.steps if step["kind"] == "tool"]


def _missing(run: RunRecord) -> list[Item]:
    return [{"kind": each.kind, "missing": each.label, "reason": each.reason} for each in run.missing]


def _outcome(sources: Sources) -> Shown:
    facts = _pick(sources.run, *_ENDING, "trace_status", "reported", "summary", "cancel", "flags")
    return Shown(facts, _missing(sources.run))


def _summary(sources: Sources) -> Shown:
    facts = _pick(sources.run, *_ENDING, "role", "model", "summary", "usage", "step_count")
    facts["steps"] = dict(Counter(step["status"] for step in sources.steps))
    return Shown(facts | {"tool_calls": len(_tool_calls(sources)), "missing": len(sources.run.missing)})


def _conversation_brief(sources: Sources) -> Shown:
    run, parent = sources.run, sources.parent
    facts = {"input": run.contract.get("input"), "answer": run.summary}
    return Shown(facts | {"parents_answer": parent and parent.summary}, _missing(run))


def _request_summary(sources: Sources) -> Shown:
    return Shown({}, [{"field": name, "value": value} for name, value in sources.run.contract.items()])


def _request_contract(sources: Sources) -> Shown:
    run, fields = sources.run, sources.run.contract.items()
    origins = dict.fromkeys(run.inherited, "inherited") | dict.fromkeys(run.overridden, "overridden")
    items = [{"field": key, "origin": origins.get(key, "explicit"), "value": value} for key, value in fields]
    return Shown({}, items)


def _timeline(sources: Sources) -> Shown:
    steps = (
        {**_pick(step, "time", "seq"), "event": f"{step['kind']} {step['status']}", "detail": step["name"]}
        for step in sources.steps
    )
    events = [*sources.statuses, *steps]
    return Shown({}, sorted(events, key=lambda event: (parse_time(event["time"]).key, event["seq"] or 0)))


def _tools_with(*fields: str) -> Callable[[Sources], Shown]:
    names = ("number", "name", "status", *fields)
    return lambda sources: Shown({}, [_pick(call, *names) for call in _tool_calls(sources)])


def _tool_summary(sources: Sources) -> Shown:
    tools: dict[str, Item] = {}
    for call in _tool_calls(sources):
        name, status = call["name"], call["status"]
        tool = tools.setdefault(name, {"tool": name, "calls": 0, "statuses": {}, "elapsed_ms": 0})
        tool["calls"] += 1
        tool["statuses"][status] = tool["statuses"].get(status, 0) + 1
        tool["elapsed_ms"] = round(tool["elapsed_ms"] + call.get("elapsed_ms", 0), 3)
    return Shown({}, list(tools.values()))


def _file_summary(sources: Sources) -> Shown:
    reads: Counter[str] = Counter()
    for call in _tool_calls(sources):
        if "readfile" in "".join(filter(str.isalpha, call["name"].lower())) and call["status"] == "completed":
            path = call.get("input")
            if isinstance(path, dict):
                path = next((path[key] for key in _PATH_KEYS if key in path), None)
            if isinstance(path, str):
                reads[path] += 1
    return Shown({}, [{"file": path, "reads": number} for path, number in reads.items()])


def _lineage(sources: Sources) -> Shown:
    run, nodes = sources.run, sources.tree.nodes if sources.tree else ()
    children = [_pick(node, "id", "relation", "label", *_ENDING) for node in nodes if node.parent == run.id]
    return Shown(_pick(run, "label", "parent", "relation"), children)


def _carry_handoff(sources: Sources) -> Shown:
    names = ("run", "stop_reason", "completion_claim", "task", "summary")
    carried = [_pick(each, *names) for each in sources.run.carried]
    return Shown({"context": sources.run.contract.get("context")}, carried)


SURFACES = {
    "summary": Surface(_summary, ("steps",)),
    "outcome": Surface(_outcome),
    "conversation-brief": Surface(_conversation_brief, ("parent",)),
    "request-summary": Surface(_request_summary, from_first=True),
    "request-contract": Surface(_request_contract, from_first=True),
    "timeline": Surface(_timeline, ("steps", "statuses")),
    "status-history": Surface(lambda sources: Shown({}, sources.statuses), ("statuses",)),
    "tool-ledger": Surface(_tools_with("elapsed_ms", "input"), ("steps",)),
    "tool-forensics": Surface(_tools_with("input", "output", "error", "not_run", "flags"), ("steps",)),
    "tool-summary": Surface(_tool_summary, ("steps",)),
    "file-summary": Surface(_file_summary, ("steps",)),
    "lineage": Surface(_lineage, ("tree",)),
    "carry-handoff": Surface(_carry_handoff),
    # A continuation's start holds what its whole line carried, so the nearest package is its own.
    "latest-carry-package": Surface(_carry_handoff),
}
FROM_THE_TRACE = ("rendered-output", "traceable-markdown", "state-json")


async def read_surface(session: Readable, run_id: str, surface: Surface) -> Shown:
    async def ask(query: Query[Any]) -> Any:
        """Where a field's content is erased, its place says so."""
        answer = await session.read(query)
        if isinstance(answer, StepPage):
            answer.steps[:] = map(step_with_erasures_named, answer.steps)
        return run_with_erasures_named(answer) if isinstance(answer, RunView) else answer

    needs = surface.needs
    run = await get_run(ask, run_id)
    steps = await get_steps(ask, run_id) if "steps" in needs else []
    tree = await ask(GetLineage(run=run_id)) if "tree" in needs else None
    statuses = await _statuses(session, run) if "statuses" in needs else []
    try:
        parent = await get_run(ask, run.parent) if "parent" in needs and run.parent is not None else None
    except Refused as refusal:
        if refusal.code != Code.NOT_FOUND:
            raise
        parent = None
    return surface.show(Sources(run, steps, tree, parent, statuses))


def state_in(trace: str) -> Raw:
    """The JSON of a trace file's Traceable State."""
    return Raw(trace.partition(_STATE_OPENS)[2].partition(_STATE_CLOSES)[0].encode())


async def _statuses(session: Readable, run: RunRecord) -> list[Item]:
    """The run's entries but for its steps and signs of life: a view keeps only the last state."""
    if trace_of_run(run.id):  # no entry starts or stops a run that is made from spans, so there is no `seq`
        started = _status(run.started_at, None, "run.started", run.contract)
        stopped = _status(run.stopped_at, None, "run.stopped", _pick(run, *Outcome.__struct_fields__))
        return [started, stopped] if run.state == "stopped" else [started]
    statuses = []
    async for lines, _ in session.lines(ReadLines(subject=run.chain, disclosed=True)):
        for line in lines:
            with suppress(Damage):  # `chain verify` is what reports it
                record = read_disclosed(line)
                if run.erased and covers(run.erased, record.entry.seq):
                    record = as_erased(record, run.erased)
                if not isinstance(record.event, RunStep | RunAlive):
                    outcome = record.notes.outcome if isinstance(record.notes, RunNotes) else None
                    detail = outcome or as_python(record.fields(), dict[str, Any])
                    statuses.append(_status(record.entry.time, record.entry.seq, record.entry.type, detail))
    return statuses


def _status(time: str | None, seq: int | None, event: str, detail: object) -> Item:
    return {"time": time, "seq": seq, "event": event, "detail": detail}


def run_with_erasures_named(run: RunView) -> RunView:
    return filled(run, _stand_ins(run.attachments))


def step_with_erasures_named(step: StepView) -> StepView:
    erased = step_erasure(step)
    return ({"output": raw(erased.stand_in)} if erased else {}) | _stand_ins(attachments_of(step)) | step


def step_erasure(step: StepView) -> Erased | None:
    with suppress(KeyError, msgspec.ValidationError):  # a producer may have a key of that name
        return msgspec.json.decode(step["erased"], type=Erased)
    return None


def _stand_ins(attachments: Mapping[str, Attachment]) -> dict[str, Raw]:
    return {name: raw(item.erased.stand_in) for name, item in attachments.items() if item.erased}
