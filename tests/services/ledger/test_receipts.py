import asyncio
import json

import pytest
from msgspec.structs import replace

from attestream.transport.link import Unreachable
from attestream_contracts.limits import MAX_MESSAGE_BYTES
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.streams import LOG
from tests.support.api import verified
from tests.support.history import axis_changed, cancel_requested, event, spawned_by, started, step, stopped
from tests.support.services import codes


def with_ids(*events):
    return [each | {"id": str(number)} for number, each in enumerate(events)]


async def test_a_receipt_names_the_line_that_the_broker_holds(ledger):
    receipts = await ledger.record(started("r"), step("r"), started("other"), stopped("r"))
    entries = verified(await ledger.lines())
    places = [("run/r", 1), ("run/r", 2), ("run/other", 1), ("run/r", 3)]
    assert [(each.subject, each.seq) for each in receipts] == places
    assert [(entries[each.hash]["subject"], entries[each.hash]["seq"]) for each in receipts] == places
    commit = await ledger.nats.jetstream().get_msg(LOG, int(receipts[0].position))
    assert commit.subject == "attest.log.default.run.r"
    assert commit.data.splitlines() == await ledger.lines("run/r")
    assert "Nats-Msg-Id" not in commit.headers


async def test_a_plain_nats_client_appends_and_its_data_stays_as_sent(ledger):
    data = b'{"price":1.10,"big":123456789012345678901234567890}'
    sent = b'{"type":"x.sale","subject":"shop/a b","data":%b}' % data
    answer = await ledger.nats.request("attest.append.acme", sent, timeout=30)
    (receipt,) = json.loads(answer.data)["results"]
    (line,) = await ledger.lines(namespace="acme")
    assert data[:-1] in (await ledger.lines(namespace="acme", content=True))[0]
    assert verified([line])[receipt["hash"]]["authid"] == "anonymous"
    assert await ledger.lines(namespace="default") == []


async def test_a_duplicate_gets_its_first_receipt_for_ever_and_stores_nothing(ledger):
    events = with_ids(started("r"), step("r", a=1, b=2), stopped("r"))
    first = [(await ledger.record(each))[0] for each in events]
    again = [replace(receipt, duplicate=True) for receipt in first]
    assert await ledger.record(*events) == again
    await ledger.restart("ledger")
    events[1]["data"] = {"b": 2.0, "a": 1, "name": "work"}
    assert await ledger.record(*events) == again
    assert await ledger.stored(LOG) == 3


async def test_a_duplicate_within_one_request_is_stored_once(ledger):
    start, work = with_ids(started("r"), step("r"))
    receipts = await ledger.record(start, work, work, step("r"))
    assert [(each.seq, each.duplicate) for each in receipts] == [
        (1, False),
        (2, False),
        (2, True),
        (3, False),
    ]


async def test_an_id_with_other_content_is_a_conflict_unless_its_source_differs(ledger):
    start, work = with_ids(started("r"), step("r", "one"))
    await ledger.record(start, work)
    other = work | {"data": {"name": "two"}}
    assert codes(await ledger.append(other, other | {"source": "elsewhere"})) == ["id_conflict", None]


async def test_a_retryable_error_holds_back_its_own_chain_only_and_a_retry_keeps_the_order(ledger):
    await ledger.record(started("parent"))
    child = with_ids(
        started("child", parent={"run": "parent"}), event("x.note", "run/child"), stopped("child")
    )
    results = await ledger.append(*child, step("parent"))
    assert codes(results) == ["parent_not_stopped", "earlier_event_failed", "earlier_event_failed", None]
    assert all(each.error.retryable for each in results[:3])
    receipts = await ledger.record(stopped("parent"), *child)
    assert [each.seq for each in receipts[1:]] == [1, 2, 3]


async def test_the_client_holds_a_chain_back_across_its_batches(ledger, monkeypatch):
    monkeypatch.setattr("attestream.transport.client.MAX_BATCH_EVENTS", 1)
    events = [step("r"), started("r"), started("other")]
    results = [each async for each in ledger.client.append_events("default", events)]
    assert codes(results) == ["run_not_started", "earlier_event_failed", None]


async def test_a_request_means_what_it_would_one_event_at_a_time(ledger):
    results = await ledger.append(
        axis_changed(),
        started("a", profile="default"),
        axis_changed(new_value="4"),
        stopped("a"),
        started("b", parent={"run": "a"}),
        started("x", parent=spawned_by("y")),
        started("y", parent=spawned_by("x")),
    )
    assert codes(results) == [None] * 6 + ["parent_cycle"]
    entries = verified(await ledger.lines())
    start, stop, child = (entries[results[number].hash]["data"]["$ledger"] for number in (1, 3, 4))
    assert (start["profile"]["hash"], stop["profile"]["hash"]) == (results[0].hash, results[2].hash)
    assert child["parent"]["hash"] == results[3].hash


async def test_a_long_request_is_cut_into_commits_that_fit_a_message(ledger):
    receipts = await ledger.record(started("r"), *[step("r", output="x" * 60_000)] * 30)
    assert [each.seq for each in receipts] == list(range(1, 32))
    for position in {each.position for each in receipts}:
        assert len((await ledger.nats.jetstream().get_msg(LOG, int(position))).data) <= MAX_MESSAGE_BYTES


async def test_a_cancel_request_is_announced_and_shows_on_later_receipts(ledger):
    notices = await ledger.nats.subscribe("attest.view.default.cancel.a~2Eb")
    await ledger.nats.flush()
    (before,) = await ledger.record(started("a.b"))
    await ledger.record(cancel_requested("a.b", by="ana"))
    (after,) = await ledger.record(step("a.b"))
    assert (before.cancel_requested, after.cancel_requested) == (False, True)
    assert json.loads((await notices.next_msg(30)).data)["by"] == "ana"


async def test_a_change_of_settings_applies_to_the_next_event(ledger):
    (before,) = await ledger.record(started("a", model="m"))
    changes = {"changes": {"blocked_models": ["m"]}}
    await ledger.record(event("namespace.configured", "settings/namespace", changes))
    (after,) = await ledger.record(started("b", model="m"))
    assert (before.flags, after.flags) == ((), ("model_blocked",))


@pytest.mark.parametrize("landed", [True, False])
async def test_a_commit_that_timed_out_ends_up_stored_once(ledger, monkeypatch, landed):
    append = Log.append

    async def time_out_once(*args):
        monkeypatch.setattr(Log, "append", append)
        if landed:
            await append(*args)
        raise Unreachable("no answer")

    monkeypatch.setattr(Log, "append", time_out_once)
    receipts = await ledger.record(started("r"), step("r"))
    assert [each.hash for each in receipts] == list(verified(await ledger.lines()))
    assert not any(each.duplicate for each in receipts)


async def test_chains_that_left_the_cache_go_on_where_they_ended(ledger, monkeypatch):
    monkeypatch.setattr("attestream_services.ledger.cache.MAX_CACHED_WEIGHT", 0)
    monkeypatch.setattr("attestream_services.ledger.cache.MIN_CACHED_CHAINS", 1)
    for make in (started, step, step, stopped):
        await asyncio.gather(*(ledger.record(make(run)) for run in "abc"))
    assert len(verified(await ledger.lines())) == 12
