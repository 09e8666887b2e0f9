"""Selecting runs by id or by label, in one answer, so that it is true of one position in the log."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from sqlite3 import Connection

from attestream_contracts.api.queries import SelectRuns
from attestream_contracts.runs.labels import Labels, below, contradicts
from attestream_contracts.runs.selection import Selected, Selection
from attestream_contracts.spans.decide import chain_of_run, trace_of_run
from attestream_projections.runs import ancestry, span_labels, spans, tables

_COLUMNS = "SELECT id, state, links.parent FROM links CROSS JOIN facets USING (run)"


def select_runs(db: Connection, namespace: str, query: SelectRuns) -> Selection:
    found = _labelled(db, namespace, query.label) | _named(db, namespace, query)
    found |= _with_ids(db, namespace, _reruns_of(db, namespace, found))
    labelled = span_labels.traces_having(db, namespace, query.label)
    traces = {*labelled, *filter(None, map(trace_of_run, found))}
    others = {run for it in traces for run in ancestry.runs_of_trace(db, namespace, it)} - found.keys()
    shared = sorted(f"otel/{trace}" for trace in set(labelled).intersection(map(trace_of_run, others)))
    mixed = set(map(chain_of_run, _strangers(ancestry.labels_in(db, namespace), query, found, others)))
    mixed.update(f"otel/{it}" for it in span_labels.traces_contradicting(db, namespace, query.label, traces))
    copies = list(_with_copies(db, namespace, found))
    return Selection(_parents_first(found), sorted(others), copies, shared, sorted(mixed))


def _with_copies(db: Connection, namespace: str, chosen: Collection[str]) -> Iterator[str]:
    """A continuation is told of those before it at its start, and a child of why it is cancelled."""
    continuing = set(below(chosen, partial(ancestry.children, db, namespace, only_continuations=True)))
    for run_id in below(chosen, partial(ancestry.children, db, namespace))[len(chosen) :]:
        run = tables.require_run(db, namespace, run_id).run
        has_reason = run.cancel and run.cancel.reason and run.cancel.origin in chosen
        if has_reason or (run_id in continuing and not run.erased):
            yield run_id


def _strangers(labels: Labels, query: SelectRuns, chosen: Iterable[str], others: set[str]) -> Iterable[str]:
    if query.alone or not others:
        return others
    if not query.runs:
        return (run for run in others if contradicts(labels.of(run), query.label))
    ours = {label for run in chosen for label in labels.of(run).items()}
    keys = {key for key, _ in ours}
    return (run for run in others if any(it[0] in keys and it not in ours for it in labels.of(run).items()))


def _labelled(db: Connection, namespace: str, labels: tuple[str, ...]) -> dict[str, Selected]:
    if not labels:
        return {}
    select, *values = ancestry.having(namespace, *labels)
    return _selected(db, f"run IN ({select}) ORDER BY started, run", *values)


def _named(db: Connection, namespace: str, query: SelectRuns) -> dict[str, Selected]:
    runs = [
        tables.require_run(db, namespace, spans.current_id(db, namespace, run)).run.id for run in query.runs
    ]
    return _with_ids(
        db, namespace, runs if query.alone else below(runs, partial(ancestry.children, db, namespace))
    )


def _reruns_of(db: Connection, namespace: str, chosen: Collection[str]) -> list[str]:
    """They hold copies of what their originals said, and so may the runs below them."""
    reruns = [rerun for run in chosen for rerun in ancestry.reruns(db, namespace, run)]
    return below(
        reruns, lambda run: ancestry.reruns(db, namespace, run) + ancestry.children(db, namespace, run)
    )


def _with_ids(db: Connection, namespace: str, runs: Iterable[str]) -> dict[str, Selected]:
    found: dict[str, Selected] = {}
    for run in runs:
        found |= _selected(db, "links.namespace = ? AND id = ?", namespace, run)
    return found


def _selected(db: Connection, where: str, *values: str) -> dict[str, Selected]:
    rows = db.execute(f"{_COLUMNS} WHERE {where}", values)
    return {run: Selected(run, chain_of_run(run), state, parent) for run, state, parent in rows}


def _parents_first(found: dict[str, Selected]) -> list[Selected]:
    children = defaultdict[str | None, list[str]](list)
    for run in found.values():
        children[run.parent if run.parent in found else None].append(run.id)
    in_trees = below(children[None], children.get)
    return [found[run] for run in dict.fromkeys((*in_trees, *found))]  # a cycle has no root
