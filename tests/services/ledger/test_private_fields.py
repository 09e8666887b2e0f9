import json

from attestream_services.ledger import decisions, writer
from attestream_services.runtime.jetstream.streams import BLOBS
from tests.support.erasure import digests_in, private
from tests.support.history import axis_changed, configured, spawned_by, started, step, stopped
from tests.support.services import codes


async def test_the_setting_holds_from_its_place_in_a_request_and_reaches_no_entry(ledger):
    await ledger.record(
        started("before", task="open"),
        configured(private_fields=["task", "summary"]),
        axis_changed(imported={"note": "secret"}),
        started("a", task="secret"),
        stopped("a", summary={"finding": "secret"}),
        started("b", parent={"run": "a"}),
        configured(private_fields=[]),
        started("after", task="open"),
    )
    await ledger.start("attachments")
    lines = await ledger.lines(content=True)
    assert (b"".join(lines).count(b"open"), b"".join(lines).count(b"secret")) == (2, 0)
    contents = [(await ledger.client.attachment("default", digest))[1] for digest in digests_in(lines)]
    assert [json.loads(each) for each in contents] == [
        {"note": "secret"},
        "secret",
        {"finding": "secret"},
        "secret",
    ]


async def test_a_retry_is_a_duplicate_whichever_way_the_setting_has_changed(ledger):
    inline, attached = (started(run, input="value") | {"id": "1"} for run in "ab")
    await ledger.record(inline, configured(private_fields=["input"]), attached)
    stored = await ledger.stored(BLOBS)
    for fields in (["input"], []):
        await ledger.record(configured(private_fields=fields))
        assert [each.duplicate for each in await ledger.record(inline, attached)] == [True, True]
        others = (each | {"data": {"input": "other"}} for each in (inline, attached))
        assert codes(await ledger.append(*others)) == ["id_conflict"] * 2
    assert await ledger.stored(BLOBS) == stored


async def test_many_attachments_are_spread_over_commits(ledger, monkeypatch):
    monkeypatch.setattr(decisions, "MAX_COMMIT_ATTACHMENTS", 2)
    receipts = await ledger.record(started("r"), *(private(step("r", output=n), "output") for n in range(3)))
    assert [each.position for each in receipts] == ["1", "1", "1", "2"]


async def test_no_entry_names_an_object_that_may_have_gone_as_an_orphan(ledger, monkeypatch):
    monkeypatch.setattr(writer, "ORPHAN_AGE_S", 0)
    assert codes(await ledger.append(private(started("r", input="i"), "input"))) == ["overloaded"]
    assert (await ledger.lines(), await ledger.stored(BLOBS)) == ([], 0)


async def test_the_private_fields_of_a_run_reach_all_below_it_in_one_request(ledger):
    resent = step("next", input="secret") | {"id": "1"}
    await ledger.record(
        started("early", parent=spawned_by("root")),
        private(started("root", input="secret"), "input"),
        step("early", input="secret"),
        stopped("root"),
        started("next", parent={"run": "root"}, input="secret"),
        resent,
    )
    assert len(digests_in(await ledger.lines())) == 4
    await ledger.restart("ledger")
    again, _ = await ledger.record(resent, step("early", input="secret"))
    assert (again.duplicate, len(digests_in(await ledger.lines()))) == (True, 5)
