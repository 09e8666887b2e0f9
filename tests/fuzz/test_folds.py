"""Every projection, on histories of every kind of chain that hold whatever odd value the ledger accepts."""

import json
from contextlib import closing, suppress
from datetime import UTC, datetime
from itertools import pairwise

import pytest

from attestream_contracts.errors import Refused
from attestream_contracts.jsontext import encode
from attestream_projections import attachments
from attestream_projections.attachments import AttachmentsProjection
from attestream_projections.knowledge import KnowledgeProjection
from attestream_projections.notary import NotaryProjection, Tree
from attestream_projections.profiles import AxesProjection
from attestream_projections.runs import supervision
from attestream_projections.runs.lineage import LineageProjection
from attestream_projections.runs.supervision import SupervisionProjection
from attestream_projections.tracefile.projection import TracesProjection
from attestream_projections.tracking import TrackingProjection
from tests.fuzz.mutating import JSON, mutated, rounds
from tests.projections.folding import OfflineStore
from tests.support import claims, holds, spans
from tests.support.erasure import erased, private
from tests.support.forging import root_of
from tests.support.history import (
    History,
    axis_changed,
    cancel_requested,
    configured,
    event,
    policy_changed,
    spawned_by,
    started,
    step,
    stopped,
)

USAGE = {"input_tokens": 3, "output_tokens": 1, "cost_usd": 0.5}
AT = {"time": "2026-05-22T09:00:00Z"}
STORIES = [
    [
        started("r", input="Why?", export={"folder": "f"}, profile="default", budget={"max_steps": 1}) | AT,
        started("child", parent=spawned_by("r"), lease_s=5, labels={"a": "b"}, expects={"tools": ["grep"]}),
        private(step("r", kind="tool", step_id="1", status="attempted", input="x"), "input"),
        step("r", step_id="1", model="m", usage=USAGE, elapsed_ms=2, output={"a": 1}) | AT,
        cancel_requested("r", by="ana", reason="Enough."),
        event("run.lost", "run/child", {"last_seq": 1}),
        event("run.gap", "run/r", {"count": 2}),
        stopped("r", claim="partial", summary="Fine.", missing=[{"label": "a"}], result=1) | AT,
        started("next", parent={"run": "r"}, role="analyst"),
    ],
    [axis_changed(old_value="2", evidence_refs=["a"]) | AT, policy_changed(old_content="One.") | AT],
    [
        *(each | AT for each in claims.EVERY_TYPE[:-1]),
        claims.proposed("p2", claims.output(claims.insert("k"), claims.insert("l")), task=claims.WINDOW),
        claims.decided("p2"),
        claims.proposed("p3", claims.output(claims.supersede("k", "k2"), claims.retract("l"))),
        claims.decided("p3") | AT,
    ],
    spans.events(spans.chat(2, 1, 7), spans.agent(1, status=spans.OK), spans.agent(3, 1), spans.tool(4, 3)),
    [configured(erase_after_days=1, private_fields=["output"]), erased("d" * 64)],
    [holds.placed(run="r"), holds.released(), holds.placed(labels=["a=b"])],
]
ASKED = {
    "run": ["r", "child", "next", spans.run_id(1)],
    "profile": ["default"],
    "axis": ["risk_tolerance"],
    "policy": ["workflow_policy"],
    "tracking": ["inbox"],
    "knowledge": ["kb"],
    "proposal": ["p1", "p2", "p3"],
    "subjects": [("run/r", "run/child", "hold/h", f"otel/{spans.TRACE}")],
    "digests": [("d" * 64,)],
}
PROJECTIONS = {
    "lineage": LineageProjection,
    "traces": TracesProjection,
    "axes": AxesProjection,
    "tracking": TrackingProjection,
    "knowledge": KnowledgeProjection,
    "supervisor": SupervisionProjection,
    "attachments": AttachmentsProjection,
    "notary": NotaryProjection,
}


def history_of(random):
    """The stories interleaved, each in its own order, with a third of the events changed."""
    history, turns = History(), [iter(story) for story in STORIES]
    turns = [turn for turn, story in zip(turns, STORIES, strict=True) for _ in story]
    random.shuffle(turns)
    for turn in turns:
        sent = json.dumps(next(turn)).encode()
        for text in [mutated(random, sent, JSON), sent] if random.random() < 0.33 else [sent]:
            with suppress(Refused):
                history.add(text)
                break
    return history


def answers(store):
    for shape in store.projection.answerers:
        needed = [name for name in ASKED if name in shape.__struct_fields__]
        needed = [name for name in needed if name != "run" or "profile" not in needed]
        for choice in range(max((len(ASKED[name]) for name in needed), default=1)):
            query = shape(**{name: ASKED[name][choice % len(ASKED[name])] for name in needed})
            try:
                yield query, encode(store.answer("default", query))
            except Refused as refusal:
                if refusal.code not in ("not_found", "run_read_only"):
                    raise
    if store.projection.name == "supervisor":
        yield (
            "watches",
            sorted((chain, encode(watch)) for chain, watch, _ in supervision.changed_since(store.db, None)),
        )
        yield "owed", sorted(chain for chain, *_ in supervision.owed_cancels(store.db, 100))
    if store.projection.name == "attachments":
        yield "due", attachments.due(store.db, datetime(2027, 1, 1, tzinfo=UTC))
    if store.projection.name == "notary":
        yield "root", Tree(store.db, "default").root()


def fold(name, folder, commits, cuts):
    """With a restart at each cut."""
    for start, end in pairwise([0, *cuts, None]):
        with closing(OfflineStore(PROJECTIONS[name], folder / "store.sqlite3")) as store:
            store.fold(commits[start:end])
            store.settle()
            assert store.cursor.left_out == 0
            if end is None:
                found = dict(answers(store))
                store.reset()
    return found


@pytest.fixture(scope="module")
def histories():
    return [history_of(random) for random, _ in rounds(0.05)]


@pytest.mark.parametrize("name", PROJECTIONS)
def test_all_that_the_ledger_accepts_is_folded_and_answered_the_same_in_any_batches(
    name, histories, tmp_path
):
    for history, (random, naming) in zip(histories, rounds(0.05), strict=True):
        commits = history.commits
        with naming:
            whole = fold(name, tmp_path, commits, [])
            assert whole
            assert fold(name, tmp_path, commits, sorted(random.sample(range(len(commits)), 3))) == whole
            assert name != "notary" or whole["root"] == root_of(history.lines)
