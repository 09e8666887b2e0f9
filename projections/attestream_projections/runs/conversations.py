"""Which runs make up a conversation, and in what order they speak."""

from sqlite3 import Connection
from typing import NamedTuple

from attestream_contracts.api.producer_reads import may_read
from attestream_contracts.api.queries import GetConversation, ListMessages
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.runs.fold import Run
from attestream_contracts.spans.decide import owner_of_run, trace_of_run
from attestream_contracts.times import parse_time
from attestream_projections.runs import ancestry, spans, tables


class Part(NamedTuple):
    """A run's prompt and steps, or its answer. Parts sort in the order in which they are told."""

    time: str
    key: int
    is_ending: bool
    run: str


class _Member(NamedTuple):
    started: str
    key: int
    spawned_by: str | None


def parts_of(db: Connection, namespace: str, query: ListMessages | GetConversation) -> list[Part]:
    if isinstance(query, GetConversation):
        return _of_conversation(db, namespace, query)
    run = tables.require_run(db, namespace, spans.current_id(db, namespace, query.run)).run
    if not may_read(query.producer, run.started_by):
        message = f"this producer did not start run {quoted(query.run)}; its messages need the role reader"
        raise Refused(Code.FORBIDDEN, message)
    return [Part("", 0, is_ending, run.id) for is_ending in (False, True)]


def _of_conversation(db: Connection, namespace: str, query: GetConversation) -> list[Part]:
    """An agent's sub-agents talk to it and not to the user, so they are left out.

    Other runs below it speak between its steps and its answer: all those of a run that only wraps them, and
    one to which it handed the user over.
    """
    members = _members(db, namespace, query)
    below: dict[str | None, list[str]] = {}
    for run_id, member in members.items():
        below.setdefault(member.spawned_by if member.spawned_by in members else None, []).append(run_id)

    def load(run_id: str) -> Run:
        return tables.require_run(db, namespace, run_id).run

    parts, waiting = list[Part](), below.get(None, [])
    while waiting:
        started, key, _ = members[run_id := waiting.pop()]
        ended = started
        if children := below.get(run_id):
            run = load(run_id)
            heard = [each for each in children if _is_wrapper(run) or _takes_over(load(each), run)]
            waiting += heard
            ended = max(started, _ending(run)) if heard else started
        parts += Part(started, key, False, run_id), Part(ended, key, True, run_id)
    return sorted(parts)


def _members(db: Connection, namespace: str, query: GetConversation) -> dict[str, _Member]:
    select, *values = ancestry.having(namespace, f"conversation={query.conversation}")
    rows = db.execute(
        "SELECT id, started_by, started, run, iif(relation = 'spawned', facets.parent, NULL)"
        f" FROM facets JOIN links USING (run) WHERE run IN ({select}) AND rerun_of IS NULL",
        values,
    )
    if members := {
        run_id: _Member(*rest) for run_id, starter, *rest in rows if may_read(query.producer, starter)
    }:
        return members
    whose = "" if query.producer is None else " that this producer started"
    raise Refused(
        Code.NOT_FOUND,
        f"no run{whose} in namespace {namespace!r} has {quoted(query.conversation)} as its label "
        "conversation; list the runs with that label to find the id",
    )


def _is_wrapper(run: Run) -> bool:
    """The run of a trace's spans outside its agents is one, whatever it calls."""
    if trace_of_run(run.id) and not owner_of_run(run.id):
        return True
    return not (run.usage_by_model or run.usage.input_tokens or run.usage.output_tokens)


def _takes_over(child: Run, run: Run) -> bool:
    """It was given the run's own prompt, and its result is the run's."""
    prompt = run.contract.get("input")
    return prompt is not None and (child.contract.get("input"), child.result) == (prompt, run.result)


def _ending(run: Run) -> str:
    """It sorts after the start of any run in the same instant."""
    return f"{parse_time(run.stopped_at).key}~" if run.stopped_at else "~"
