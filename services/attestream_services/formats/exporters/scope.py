"""What an export by label leaves out of its runs, because it is another customer's."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeVar

from msgspec.structs import replace

from attestream_contracts.jsontext import encode
from attestream_contracts.knowledge.fold import entries_of_runs
from attestream_contracts.log.entry import Record
from attestream_contracts.log.sealing import data_of
from attestream_contracts.runs.events import (
    CancelRequest,
    Carried,
    RunAnnotated,
    RunCancelRequested,
    RunNotes,
)
from attestream_contracts.runs.labels import below, has_labels
from attestream_contracts.runs.views import RunView
from attestream_contracts.spans.decide import span_run_id, trace_of_run
from attestream_contracts.spans.fold import RecordedTrace
from attestream_contracts.spans.placed import Placed

ValueT = TypeVar("ValueT")
RequestT = TypeVar("RequestT", CancelRequest, RunCancelRequested)

SHARED_CHAINS = ("otel/", "knowledge/")
"""How the subjects begin of the chains that several runs write to."""
_INHERITED_CONTENT = ("task", "context")


class Scope:
    """Some runs. What the ledger has copied into them from other runs is not theirs. Add them all first."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.chains: dict[str, None] = {}
        self._filters, self.runs = labels, set[str]()
        self._labels: dict[str, Mapping[str, str]] = {}
        """Of the runs that are made from spans."""
        self._heirs = {field: defaultdict[str, list[str]](list) for field in _INHERITED_CONTENT}
        """By field and parent: the continuations that have inherited it."""

    def add(self, run: RunView) -> None:
        self.add_spans_of(run)
        self.runs.add(run.id)
        for field in self._heirs.keys() & run.inherited:
            self._heirs[field][run.parent or ""].append(run.id)

    def add_spans_of(self, run: RunView) -> None:
        """Only those of its spans that have the labels themselves, if the run has not."""
        self.chains[run.chain] = None
        if trace_of_run(run.id):
            self._labels[run.id] = (run.added_labels or {}) | run.labels

    @cached_property
    def _foreign(self) -> dict[str, set[str]]:
        """By field: the runs that have it from outside, through any number of continuations."""
        return {name: set(below(heirs.keys() - self.runs, heirs.get)) for name, heirs in self._heirs.items()}

    def _foreign_in(self, run_id: str) -> list[str]:
        return [field for field, runs in self._foreign.items() if run_id in runs]

    def __contains__(self, run: RunView) -> bool:
        return run.id in self.runs

    def own_view(self, run: RunView) -> RunView:
        foreign = self._foreign_in(run.id)
        return replace(
            run,
            contract=_without(run.contract, foreign),
            carried=tuple(map(self._own_ending, run.carried)),
            cancel=run.cancel and self._own_request(run.cancel),
        )

    def own_record(self, record: Record) -> Record:
        """The very same record, if it holds nothing of another run."""
        if not isinstance(notes := record.notes, RunNotes):
            return record
        foreign = self._foreign_in(record.entry.subject.partition("/")[2])
        borrowed = [
            name for name in foreign if name in notes.attachments and notes.attachments[name].inherited
        ]
        own = replace(
            notes,
            inherited=_without(notes.inherited, foreign),
            attachments=_without(notes.attachments, borrowed),
            carried=tuple(map(self._own_ending, notes.carried)),
            cancel=notes.cancel and self._own_request(notes.cancel),
        )
        event = record.event
        has_foreign_reason = isinstance(event, RunCancelRequested) and self._own_request(event) != event
        if own == notes and not has_foreign_reason:
            return record
        fields = _without(record.fields(), ["reason"] * has_foreign_reason)
        return replace(record, entry=replace(record.entry, data=data_of(encode(fields), own)), notes=own)

    def _own_ending(self, ending: Carried) -> Carried:
        if ending.run not in self.runs:
            return replace(ending, task=None, summary=None)
        return replace(ending, task=None) if ending.run in self._foreign["task"] else ending

    def _own_request(self, request: RequestT) -> RequestT:
        return (
            request
            if request.origin is None or request.origin in self.runs
            else replace(request, reason=None)
        )

    def own_entries(self, records: Sequence[Record]) -> set[int]:
        """The `seq` of each entry of a shared chain that is not, and may not be, another customer's."""
        if records[0].entry.subject.startswith("knowledge/"):
            return entries_of_runs(records, self.runs)
        trace, by_run = RecordedTrace(records), defaultdict[str, list[Placed]](list)
        for placed in trace.tree.changed.values():
            by_run[span_run_id(trace.id, placed.owner)].append(placed)
        own = {span for run in trace.runs for span in self._own_spans(run, by_run[run])}
        spans = {record.entry.seq: getattr(record.event, "span_id", None) for record in records}
        if all(placed.span.id in own for run in trace.runs for placed in by_run[run]):
            return set(spans)  # with the spans around the runs, such as a web request's
        # An annotation of the whole trace may speak of any customer in it.
        notes = {record.entry.seq for record in records if isinstance(record.event, RunAnnotated)}
        return {seq for seq, span in spans.items() if span in own or (span is None and seq not in notes)}

    def _own_spans(self, run_id: str, spans: Sequence[Placed]) -> Iterator[str]:
        """Where a run's spans differ in a label, one without it may speak of any of them."""
        if (labels := self._labels.get(run_id)) is None:
            return
        given = [placed.labels for placed in spans]
        disputed = {key for each in given for key, value in each.items() if labels.get(key) != value}
        agreed = _without(labels, disputed)
        for placed, own in zip(spans, given, strict=True):
            if has_labels(agreed | own, self._filters):
                yield placed.span.id


def _without(fields: Mapping[str, ValueT], names: Collection[str]) -> dict[str, ValueT]:
    return {name: value for name, value in fields.items() if name not in names}
