"""What is told, and to which addresses. Nothing here opens a socket."""

import json
from ipaddress import ip_network

import pytest
from msgspec.structs import replace

from attestream_contracts.errors import Refused
from attestream_contracts.webhooks.alerts import body_of
from attestream_contracts.webhooks.hooks import Webhook, may_connect, read_url
from attestream_projections.runs import changes
from attestream_projections.runs.lineage import LineageProjection
from attestream_services.projector.webhooks.courier import MAX_WAIT_S, wait_after
from tests.projections.folding import folded
from tests.support import spans
from tests.support.history import History, event, spawned_by, started, step, stopped

HOOK = Webhook(
    id="h",
    origin="",
    created_at="2026-05-22T10:00:00Z",
    on=("lost", "failed", "flagged", "cost", "approval"),
    cost_usd=1.0,
)


def alerts(*events, after=0, hook=HOOK):
    with folded(LineageProjection, History(*events).commits) as store:
        return changes.alerts_after(store.db, "default", after, hook)[0]


def told(*events, **options):
    return sorted((each.occasion, each.data["run"]) for each in alerts(*events, **options))


@pytest.mark.parametrize(
    "address",
    [
        *("127.0.0.1", "127.9.9.9", "0.0.0.0", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1"),
        *("100.64.0.1", "224.0.0.1", "255.255.255.255", "::1", "::", "fe80::1%eth0", "fd00::1", "fec0::1"),
        *("ff0e::1", "::ffff:127.0.0.1", "::10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::1", "2001::1"),
    ],
)
def test_an_address_that_is_not_public_needs_leave(address):
    assert not may_connect(address, [])


def test_leave_reaches_only_as_far_as_its_network():
    allowed = [ip_network("10.1.0.0/16")]
    assert all(may_connect(each, allowed) for each in ("10.1.2.3", "::ffff:10.1.2.3", "11.0.0.1", "2600::1"))
    assert not any(may_connect(each, allowed) for each in ("10.2.0.1", "127.0.0.1", "fd00::1"))


@pytest.mark.parametrize(
    "url",
    [
        *("", "hidden", "ftp://a.test/hidden", "http:///hidden", "http://u:hidden@a.test", "http://[hidden"),
        *("http://a.test:hidden", "http://a.test/hidden\r\nX: 1", "http://a..test/hidden", "http://a.test:0"),
        f"http://a.test/{'hidden' * 400}",
    ],
    ids=lambda url: url[:30],
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(Refused, match="write https://") as refusal:
        read_url(url)
    assert "hidden" not in str(refusal.value)


def test_each_occasion_is_told_and_nothing_else():
    assert told(
        *(started("fine"), step("fine", usage={"cost_usd": 1.0}), stopped("fine")),
        *(started("cancelled"), stopped("cancelled", "user_cancelled")),
        *(started("failed"), stopped("failed", "timed_out")),
        *(started("lost"), event("run.lost", "run/lost", {"last_seq": 1})),
        *(started("flagged", tools={"block": ["rm"]}), step("flagged", "rm", kind="tool")),
        *(started("dear"), step("dear", usage={"cost_usd": 1.01})),
        *(started("old", imported={"from": "a file"}), stopped("old", "error")),
    ) == [("cost", "dear"), ("failed", "failed"), ("flagged", "flagged"), ("lost", "lost")]


def test_each_request_for_approval_is_told_while_it_waits_and_without_its_arguments():
    asked = [
        event("run.approval_requested", "run/r", {"approval_id": name, "tool": "refund", "input": "hidden"})
        for name in "ab"
    ]
    events = started("r", tools={"approve": ["refund"]}), *asked
    assert sorted(each.data["approval_id"] for each in alerts(*events, after=2)) == ["a", "b"]
    decided = event("run.approval_decided", "run/r", {"approval_id": "a", "decision": "reject", "by": "x"})
    (alert,) = alerts(*events, decided)
    body = body_of(alert, HOOK, "default", "")
    assert (json.loads(body)["type"], alert.data["approval_id"]) == ("approval.waiting", "b")
    assert b"hidden" not in body


def test_a_tree_that_overspends_together_is_told_once_by_its_top():
    tree = [
        started("top", budget={"max_cost_usd": 1.5}),
        *(started(n, parent=spawned_by("top")) for n in "ab"),
    ]
    spent = step("a", usage={"cost_usd": 1.2}), step("b", usage={"cost_usd": 0.6})
    assert told(*tree, *spent, after=3) == [("cost", "top"), ("flagged", "top")]


def test_what_befell_a_parent_before_the_cursor_is_not_told_when_its_child_changes():
    before = (
        started("top", tools={"block": ["rm"]}),
        step("top", "rm", kind="tool"),
        started("child", parent=spawned_by("top")),
        stopped("top", "error"),
    )
    assert told(*before, stopped("child", "error"), after=4) == [("failed", "child")]
    assert told(*before, step("child", usage={"cost_usd": 2}), after=4) == [("cost", "top")]
    assert told(*before, stopped("child")) == [("failed", "top"), ("flagged", "top")]


def test_a_run_from_spans_is_told_of_and_a_span_before_its_parent_is_no_flag():
    early = spans.events(spans.tool(2, 1))
    assert told(*early) == []
    failed = spans.events(spans.agent(1, **spans.raised("KeyError", "hidden")))
    assert told(*early, *failed) == [("failed", spans.run_id(1))]


@pytest.mark.parametrize(("added_at", "is_told"), [("10:00:20.5", True), ("10:00:31.5", False)])
def test_spans_that_ended_before_the_webhook_was_added_are_history(added_at, is_told):
    hook = replace(HOOK, created_at=f"2026-05-22T{added_at}Z")
    failed = spans.events(spans.agent(1, start=1, lasts=30, **spans.raised("KeyError")))
    assert told(*failed, hook=hook) == [("failed", spans.run_id(1))] * is_told
    assert told(started("spooled"), stopped("spooled", "error"), hook=hook) == [("failed", "spooled")]


def test_an_id_stays_the_same_as_the_run_goes_on_and_differs_by_webhook():
    events = started("r"), step("r", usage={"cost_usd": 2})
    (first,), (later,) = alerts(*events), alerts(*events, step("r", usage={"cost_usd": 2}), stopped("r"))
    assert first.id_for(HOOK) == later.id_for(HOOK) != first.id_for(replace(HOOK, id="other"))


def test_a_page_of_changes_never_splits_a_commit_or_skips_a_run(monkeypatch):
    monkeypatch.setattr(changes, "MAX_CHAINS", 2)
    with folded(LineageProjection, History(*map(started, "abcde"), stopped("a")).commits) as store:
        pages, after = [], 0
        for _ in range(4):
            runs, _, after = changes.changed_after(store.db, "default", after)
            pages.append("".join(run.id for run in runs))
    assert (pages, after) == (["bc", "de", "a", ""], 6)


def test_a_body_has_no_content_and_slack_reads_no_markup_in_it():
    (alert,) = alerts(
        started("top", labels={"customer": "<!channel> & *co*"}),
        started("a/b", task="hidden", parent=spawned_by("top")),
        stopped("a/b", "error: hidden", summary="hidden", result="hidden", claim="hidden"),
    )
    standard, slack = (
        body_of(alert, replace(HOOK, format=f), "default", "http://g") for f in ("standard", "slack")
    )
    assert b"hidden" not in standard + slack
    body, message = json.loads(standard), json.loads(slack)
    assert (body["type"], body["data"]["link"]) == ("run.failed", "http://g/#/default/runs/a~2Fb")
    assert (body["data"]["stop_reason"], list(body["data"]["labels"])) == ("error", ["customer"])
    assert "&lt;!channel&gt; &amp;" in message["text"]
    assert [each["text"]["type"] for each in message["blocks"] if "channel" in str(each)] == ["plain_text"]


def test_the_wait_doubles_up_to_a_limit_and_heeds_the_receiver():
    assert all(2**n <= wait_after(n + 1, 0) <= 1.25 * 2**n for n in range(8))
    assert (wait_after(10**6, 0), wait_after(1, 90), wait_after(1, 1e99)) == (MAX_WAIT_S, 90, MAX_WAIT_S)
