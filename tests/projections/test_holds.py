"""Holds: what the ledger takes, what is listed, and what each covers."""

import pytest

from attestream_contracts.api.queries import GetCovers, ListHolds
from attestream_contracts.holds.cover import held_refusal
from tests.projections.test_ancestry import C9, FAMILY, asking
from tests.support import spans
from tests.support.erasure import private
from tests.support.history import History, spawned_by, started, stopped
from tests.support.holds import placed, released

TRACE = f"otel/{spans.TRACE}"


def covered(*events):
    history = History(*events)
    with asking(history.commits) as ask:
        found = ask(GetCovers(subjects=tuple(history.records))).covered
    return {subject: holds for subject, holds in found.items() if not subject.startswith("hold/")}


@pytest.mark.parametrize(
    ("before", "sent", "code"),
    [
        ([], placed(), "invalid_data"),
        ([], placed(labels=[]), "invalid_data"),
        ([], placed(labels=[""]), "invalid_data"),
        ([], placed(labels=["01-02"]), "invalid_data"),
        ([], placed(run=""), "invalid_data"),
        ([], placed(run="r", labels=["k"]), "invalid_data"),
        ([], placed(run="r", reason=" "), "blank_value"),
        ([], placed(run="r", reason="x" * 1001), "invalid_data"),
        ([], placed(run="r") | {"subject": "run/r"}, "wrong_chain"),
        ([], released(), "hold_not_active"),
        ([placed(run="r")], placed(run="s"), "hold_exists"),
        ([placed(run="r")], released(reason=None), "blank_value"),
        ([placed(run="r"), released()], released(), "hold_not_active"),
    ],
)
def test_a_hold_that_makes_no_sense_is_refused(before, sent, code):
    assert History(*before).refusal(sent).code == code


def test_the_list_has_the_holds_in_force_and_on_request_the_others():
    events = [
        placed("a", run="r"),
        released("a"),
        placed("b", run="r"),
        released("b"),
        placed("b", labels=["k"]),
    ]
    with asking(History(*events).commits) as ask:
        assert [(hold.id, hold.run, hold.labels) for hold in ask(ListHolds()).holds] == [("b", None, ["k"])]
        ended = ask(ListHolds(released=True)).holds[0]
        assert (ended.state, ended.placed.reason, ended.released.reason) == (
            "released",
            "Case 114",
            "Settled",
        )
        assert ask(GetCovers(subjects=("hold/a", "hold/b"))).covered == {"hold/b": ["b"]}


def test_a_hold_on_a_run_covers_all_below_it_and_nothing_above():
    assert covered(*FAMILY, placed(run="other")) == {"run/other": ["h"], "run/below other": ["h"]}
    assert len(covered(*FAMILY, placed(run="root"))) == 5


def test_a_hold_on_a_label_covers_runs_that_inherit_it_and_that_start_later():
    assert list(covered(placed(labels=["customer=c-9", "team"]), *FAMILY)) == [
        "run/root",
        "run/child",
        "run/next",
    ]


def test_a_run_is_held_until_its_last_hold_is_released():
    events = [started("r", labels=C9), placed("a", run="r"), placed("b", labels=["customer"])]
    assert covered(*events) == {"run/r": ["a", "b"]}
    assert covered(*events, released("a")) == {"run/r": ["b"]}
    assert covered(*events, released("a"), released("b")) == {}


def test_a_hold_covers_the_children_of_a_run_that_has_not_come():
    assert covered(started("child", parent=spawned_by("root")), placed(run="root")) == {"run/child": ["h"]}


def test_a_held_continuation_keeps_the_attachment_that_it_has_inherited():
    line = [
        private(started("a", task="t"), "task"),
        stopped("a"),
        started("b", parent={"run": "a"}),
        stopped("b"),
    ]
    assert list(covered(*line, started("c", parent={"run": "b"}), placed(run="c"))) == ["run/a", "run/c"]


def test_one_held_run_keeps_the_chain_of_its_trace():
    trace = spans.events(spans.agent(1), spans.agent(2, 1))
    assert covered(*trace, placed(run=spans.run_id(2))) == {TRACE: ["h"]}


def test_a_hold_on_the_run_of_a_trace_outlasts_that_run():
    first, agent = spans.events(spans.chat(2, 1), spans.agent(1))
    below = started("sdk", parent=spawned_by(spans.run_id(1)))
    assert covered(first, placed(run=spans.run_id()), agent, below) == {TRACE: ["h"], "run/sdk": ["h"]}


def test_a_refusal_names_the_holds():
    refusal = held_refusal({"run/a": ["case-2"], "run/b": ["case-1", "case-2"]})
    assert refusal.message.startswith("'run/a' and 1 more are under the holds 'case-1', 'case-2'; ")
    assert not refusal.retryable


def test_a_hold_on_a_user_covers_a_run_that_served_that_user_among_others():
    trace = spans.events(spans.span(1), *(spans.chat(n, 1, attributes={"user.id": f"u-{n}"}) for n in (2, 3)))
    assert covered(*trace, placed("a", labels=["user=u-3"]), placed("b", labels=["user=u-4"])) == {
        TRACE: ["a"]
    }
