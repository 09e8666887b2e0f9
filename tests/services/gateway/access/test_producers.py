"""Every way from a producer's token to another's content. Whatever is the other's holds the word Secret."""

import json
from itertools import takewhile

import pytest

from attestream import Ledger
from attestream_contracts.api.wire import COMPLETE_HEADER
from tests.support import spans
from tests.support.claims import decided, observed, opened, output, proposed, resolved
from tests.support.erasure import digests_in, private
from tests.support.history import cancel_requested, spawned_by, started, step, stopped
from tests.support.producers import work_together

CONTENT = {"input": "Secret", "task": "Secret", "context": "Secret", "export": {"folder": "Secret"}}


@pytest.fixture
def ours(bearer):
    return bearer("producer")


@pytest.fixture
def theirs(bearer):
    return bearer("producer")


def told(token, run):
    """All that the token can get of a run: by its routes, and by name with and without attachments."""
    answers = [token.get(f"runs/{run}{rest}", after="latest") for rest in ("", "/steps")]
    for name in ("run", "steps"):
        for headers in ({}, {COMPLETE_HEADER: "1"}):
            answers.append(token.request("POST", f"queries/{name}", headers, json={"run": run}))
    return "".join(answer.raise_for_status().text for answer in answers)


def test_of_anothers_run_it_gets_the_state_and_the_bounds(bearer, ours, theirs):
    bounds = {"model": "small", "budget": {"max_steps": 3}, "tools": {"block": ["rm"]}, "read_only": True}
    theirs.record(
        private(started("r", **CONTENT, **bounds, labels={"Secret": "Secret"}), "context"),
        private(
            step("r", "Secret", step_id="Secret", kind="tool", input="Secret", output="Secret"), "output"
        ),
        step("r", status="failed", error="Secret", own_key="Secret"),
        stopped("r", "Secret", claim="Secret", summary="Secret", result="Secret", missing=["Secret"]),
    )
    reader = bearer("reader")
    digests = digests_in(reader.get("log").text.splitlines())
    assert [word for word in ("Secret", *digests) if word in told(ours, "r")] == []
    assert {ours.get(path).status_code for path in ("runs/r/trace", f"attachments/{digests[0]}")} == {403}
    run, steps = ours.read("runs/r"), ours.read("runs/r/steps")["steps"]
    assert (run["state"], run["step_count"], run["contract"]) == ("stopped", 2, bounds)
    assert {"input", "task", "summary"} < set(run["withheld"])
    assert [(each["kind"], each["status"]) for each in steps] == [("tool", "completed"), ("note", "failed")]
    assert theirs.read("runs/r") == reader.read("runs/r") | {"withheld": []}
    assert theirs.read("runs/r/steps") == reader.read("runs/r/steps")


def test_it_cannot_ask_in_anothers_name(ours, theirs):
    theirs.record(started("r", input="Secret"))
    for producer in (theirs.id, None):
        asked = {"run": "r", "producer": producer, "after": "latest"}
        answer = ours.request("POST", "queries/run", {"Attestream-Caller": "admin x"}, json=asked)
        assert answer.json()["contract"] == {}
    assert ours.get("runs/r", producer=theirs.id).json()["code"] == "invalid_request"


def test_a_run_made_from_spans_is_no_producers(bearer, ours, theirs):
    sent = spans.request(spans.agent(1), spans.chat(2, 1))
    for span in sent["resourceSpans"][0]["scopeSpans"][0]["spans"]:
        span["attributes"].append({"key": "input.value", "value": {"stringValue": "Secret"}})
    theirs.request("POST", "/v1/traces", json=sent).raise_for_status()
    reader = bearer("reader")
    (run,) = reader.read("runs")["runs"]
    assert "Secret" in told(reader, run["id"])
    assert "Secret" not in told(ours, run["id"]) + told(theirs, run["id"])


@pytest.mark.parametrize("attached", [(), ("task", "context")])
def test_what_a_continuation_inherits_or_is_told_stays_the_others(bearer, ours, theirs, attached):
    theirs.record(private(started("a", **CONTENT), *attached), stopped("a", summary="Secret"))
    ours.record(started("b", parent={"run": "a"}), stopped("b", summary="Of b"))
    ours.record(private(started("c", parent={"run": "b"}, task="Ours")), stopped("c", summary="Of c"))
    ours.record(started("d", parent={"run": "c"}))
    reader = bearer("reader")
    digests = digests_in(reader.get("log").text.splitlines())
    for run in "bcd":
        assert [word for word in ("Secret", *digests) if word in told(ours, run)] == []
        assert reader.read(f"runs/{run}")["contract"]["context"] == "Secret"
    last = ours.read("runs/d")
    carried = [(each["run"], each.get("task"), each.get("summary")) for each in last["carried"]]
    assert carried == [("a", None, None), ("b", None, "Of b"), ("c", "Ours", "Of c")]
    assert (last["contract"]["task"], "context" in last["withheld"]) == ("Ours", True)


def test_a_cancels_reason_is_for_whoever_started_the_run_that_was_asked(guarded, bearer, ours, theirs):
    theirs.record(started("r"))
    ours.record(started("below", parent=spawned_by("r")))
    with guarded.http.stream("GET", ours.url("notices"), headers=ours.headers) as notices:
        bearer("operator").record(cancel_requested("r", by="ana", reason="Secret"))
        lines = notices.iter_lines()
        heard = list(takewhile(lambda line: "below" not in line, lines))
    (notice,) = (
        json.loads(line.removeprefix("data: ")) for line in heard if "cancel" in line and "{" in line
    )
    assert (notice["run"], notice["cancel"].keys()) == ("r", {"seq", "requested_at", "by"})
    ours.record(stopped("below", "user_cancelled"))
    for run in ("r", "below"):
        polled = ours.request("POST", "queries/cancellation", json={"run": run}).json()
        assert polled == ours.read(f"runs/{run}/cancellation")
        assert polled["cancel"]["by"] == "ana"
        assert "Secret" not in told(ours, run) + json.dumps(polled)
    assert {theirs.read(f"runs/r{rest}")["cancel"]["reason"] for rest in ("", "/cancellation")} == {"Secret"}


def test_a_proposal_is_for_whoever_made_it_also_once_it_is_decided(bearer, ours, theirs, namespace):
    theirs.record(proposed("p", output(namespace=namespace), task="Secret"))
    bearer("operator").record(decided("p", "reject"))
    assert theirs.read("knowledge/kb/proposals/p")["task"] == "Secret"
    by_name = ours.request("POST", "queries/proposal", json={"knowledge": "kb", "proposal": "p"})
    for answer in (ours.get("knowledge/kb/proposals/p"), by_name):
        assert (answer.status_code, "Secret" in answer.text) == (404, False)


def test_no_refusal_quotes_what_another_has_sent(ours, theirs):
    taken = step("r", "Secret") | {"id": "1"}
    theirs.record(started("r", **CONTENT), taken, stopped("r", "Secret", summary="Secret"))
    theirs.record(opened("i", "Secret"), observed("o", "Secret", "Secret"), proposed("p", {}, task="Secret"))
    attempts = [started("r"), step("r") | {"id": "1"}, stopped("r"), proposed("p", {})]
    answer = ours.post(*attempts, opened("i"), observed("o"), resolved("i", "o"))
    assert ["error" in result for result in answer.json()["results"]] == [True] * 7
    assert "Secret" not in answer.text


def test_two_producers_work_together_and_neither_reads_the_other(guarded, bearer, ours, theirs, namespace):
    def connect(token):
        return Ledger(url=guarded.http_url, token=token.text, namespace=namespace, strict=True)

    with connect(theirs) as first, connect(ours) as second, connect(bearer("operator")) as operator:
        work_together(first, second, operator)
