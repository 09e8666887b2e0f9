"""Notes, scores and labels that are added to a run. No run's fold reads them, so they change no outcome."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode, raw
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Record
from attestream_contracts.log.erasure import covers
from attestream_contracts.log.kind import Submission
from attestream_contracts.log.sealing import erased_view
from attestream_contracts.runs.events import RunAnnotated
from attestream_contracts.runs.views import Annotation, RunView
from attestream_contracts.spans.decide import owner_of_run, span_run_id, trace_of_run

MAX_SHOWN_ANNOTATIONS = 20
MAX_SHOWN_ADDED_LABELS = 100


def check_annotation(sent: Submission) -> None:
    """One for a run made from spans moves to its trace's chain, with which it is held, proved and erased."""
    if not isinstance(event := sent.event, RunAnnotated):
        return
    if not (event.note or "").strip() and event.score is None and not event.labels:
        raise Refused(Code.BLANK_VALUE, "an annotation needs a note, a score or a label")
    run_id = sent.chain.id
    if sent.chain.kind == "run" and (trace := trace_of_run(run_id)):
        sent.chain = sent.chain._replace(kind="otel", id=trace)
        sent.event = replace(event, span_id=owner_of_run(run_id) or None)
        sent.inline["span_id"] = raw(sent.event.span_id)
        sent.encoded = encode(sent.inline)


def annotations_in(records: Iterable[Record[Any]]) -> Iterator[tuple[str, Annotation]]:
    """Each with the id of the run that it names. Of a run made from spans, that may lead to another."""
    for record in records:
        if isinstance(event := record.event, RunAnnotated):
            entry = record.entry
            kind, _, name = entry.subject.partition("/")
            said = event.by, event.note, event.name, event.score, event.labels or {}
            run_id = span_run_id(name, event.span_id) if kind == "otel" else name
            yield run_id, Annotation(entry.seq, entry.time, entry.authid, *said)


def add_annotations(run: RunView, records: Iterable[Record[Any]]) -> None:
    """From a run's whole chain. `run` has its inherited labels."""
    every = [each for _, each in annotations_in(records)]
    last = every[-MAX_SHOWN_ANNOTATIONS:]
    run.annotations = tuple(erased_annotation(run.erased, it) if run.erased else it for it in last) or UNSET
    added = sorted({key: value for each in every for key, value in each.labels.items()}.items())
    run.added_labels = {
        key: value for key, value in added[:MAX_SHOWN_ADDED_LABELS] if key not in run.labels
    } or UNSET


def erased_annotation(erased: Erased, annotation: Annotation) -> Annotation:
    return erased_view(erased, annotation) if covers(erased, annotation.seq) else annotation
