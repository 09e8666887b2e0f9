import pytest
from msgspec import UNSET
from msgspec.structs import replace

from attestream_contracts.annotations import MAX_SHOWN_ANNOTATIONS
from attestream_contracts.api.queries import GetRun, GetStats, ListAnnotations, ListRuns, SelectRuns
from attestream_projections.runs.lineage import LineageProjection
from tests.projections.folding import folded, pages
from tests.support import spans
from tests.support.history import History, configured, event, spawned_by, started, step, stopped

TRACED = spans.run_id(1)


def annotated(run, **data):
    return event("run.annotated", f"run/{run}", data)


def answers(events, *queries):
    with folded(LineageProjection, []) as store:
        for commit in History(*events).commits:
            store.fold([commit])
        return [store.answer("default", query) for query in queries]


def found(events, *labels):
    return [
        {run.id for run in page.runs} for page in answers(events, *(ListRuns(label=(it,)) for it in labels))
    ]


@pytest.mark.parametrize(
    ("run", "events"),
    [
        ("r", [started("r"), step("r")]),
        ("r", [started("r"), event("run.lost", "run/r", {"last_seq": 1})]),
        ("r", [started("r"), stopped("r", claim="complete")]),
        (TRACED, spans.events(spans.agent(1), spans.answer(2, 1))),
    ],
)
def test_an_annotation_is_shown_and_changes_nothing_else(run, events):
    before, stats = answers(events, GetRun(run=run), GetStats())
    added = annotated(run, note="Too curt.", score=0, name="tone", labels={"seen": "yes"}, by="ada")
    after, same_stats = answers([*events, added], GetRun(run=run), GetStats())
    assert [(it.note, it.score, it.name, it.by) for it in after.annotations] == [
        ("Too curt.", 0, "tone", "ada")
    ]
    assert after.added_labels == {"seen": "yes"}
    assert (replace(after, annotations=UNSET, added_labels=UNSET), same_stats) == (before, stats)


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (annotated("r", note=" ", name="tone"), "blank_value"),
        (annotated("r", score="good"), "invalid_data"),
        (annotated("r", note="x" * 10_001), "invalid_data"),
        (annotated("absent", score=1), "run_not_started"),
        (annotated(TRACED, score=1), "run_not_started"),
        (event("run.annotated", "profile/p", {"score": 1}), "wrong_chain"),
    ],
)
def test_an_annotation_that_makes_no_sense_is_refused(sent, code):
    assert History(started("r")).refusal(sent).code == code


def test_an_added_label_finds_its_run_alone_and_replaces_none_that_was_stated():
    events = [
        started("top", labels={"customer": "acme"}),
        started("child", parent=spawned_by("top")),
        started("other"),
        annotated("top", labels={"grade": "bad"}),
        annotated("top", labels={"grade": "good", "customer": "globex"}),
        annotated("child", labels={"customer": "globex"}),
        annotated("other", labels={"customer": "globex"}),
    ]
    assert found(events, "grade", "grade:good", "grade=bad", "customer=globex", "customer") == [
        *({"top"}, {"top"}, set()),
        *({"other"}, {"top", "child", "other"}),
    ]
    top, both, stats, chosen = answers(
        events,
        GetRun(run="top"),
        ListRuns(label=("customer=acme", "grade=good")),
        GetStats(by=("label:customer",)),
        SelectRuns(label=("customer=globex",)),
    )
    assert (top.labels, top.added_labels) == ({"customer": "acme"}, {"grade": "good"})
    assert [(run.id, run.added_labels) for run in both.runs] == [("top", {"grade": "good"})]
    assert {it.labels["customer"]: it.runs for it in stats.tallies} == {"acme": 2, "globex": 1}
    assert chosen.runs == []


def test_an_annotation_follows_its_run_when_later_spans_rename_it():
    call, agent = spans.events(spans.answer(2, 1), spans.agent(1))
    events = [call, annotated(spans.run_id(), note="Early.", labels={"seen": "yes"}), agent]
    events.append(annotated(TRACED, note="Late.", labels={"seen": "twice"}))
    [page] = answers(events, ListAnnotations(run=TRACED))
    assert [each.note for each in page.annotations] == ["Early.", "Late."]
    assert found(events, "seen=yes", "seen=twice") == [set(), {TRACED}]


@pytest.mark.parametrize(("run", "chain"), [("r", "run/r"), (TRACED, f"otel/{spans.TRACE}")])
def test_a_note_is_erased_with_its_run_and_a_later_one_stays(run, chain):
    events = [started("r"), *spans.events(spans.agent(1)), annotated(run, note="Ada is ill.", score=1)]
    events += event("content.erased", chain, {"reason": "asked"}), annotated(run, note="Checked.")
    gone, kept = answers(events, GetRun(run=run))[0].annotations
    assert (gone.note, gone.score, gone.erased.reason) == (None, 1, "asked")
    assert (kept.note, kept.erased) == ("Checked.", UNSET)


def test_a_run_shows_its_last_annotations_and_pages_have_all():
    scores = range(MAX_SHOWN_ANNOTATIONS + 5)
    history = History(started("r"), *(annotated("r", score=each) for each in scores))
    with folded(LineageProjection, history.commits) as store:
        paged = [
            it.score for page in pages(store, ListAnnotations(run="r", limit=7)) for it in page.annotations
        ]
        shown = [it.score for it in store.answer("default", GetRun(run="r")).annotations]
    assert (paged, shown) == (list(scores), list(scores[5:]))


def test_a_ledger_in_memory_shows_the_same():
    events = [started("r", labels={"a": "own"}), annotated("r", note="Gone.", labels={"a": "1", "b": "1"})]
    events += event("content.erased", "run/r", {"reason": "asked"}), annotated("r", labels={"b": "2"})
    assert [History(*events).run("r")] == answers(events, GetRun(run="r"))


def test_a_producer_reads_no_annotation_of_anothers_run():
    events = started("r"), annotated("r", note="Too curt.", labels={"seen": "yes"})
    [run] = answers(events, GetRun(run="r", producer="another"))
    assert (run.annotations, run.added_labels) == (UNSET, UNSET)


def test_keys_of_ones_own_named_note_and_score_can_still_be_private():
    history = History(configured(private_fields=["note", "score"]))
    assert history.facts().settings.private_fields == ["note", "score"]
