"""What leaves the ledger's memory is not read from the broker again, and is not forgotten."""

import pytest
from rpds import HashTrieMap

from attestream_services.ledger import cache, chains
from tests.support.api import verified
from tests.support.approvals import decided, guarded, refunded, requested
from tests.support.history import started, step, stopped
from tests.support.services import codes

RUNS = "abcd"


@pytest.fixture
def read_again(monkeypatch):
    """Makes the cache tiny, and gives the lines that the ledger then reads from the broker."""
    for name, value in {"MAX_CACHED_WEIGHT": 0, "MIN_CACHED_CHAINS": 1, "MAX_ENTRIES_IN_MEMORY": 100}.items():
        monkeypatch.setattr(cache, name, value)
    monkeypatch.setattr(cache, "_disk", cache._Disk())
    lines, read_record = [], chains.read_record
    monkeypatch.setattr(
        chains, "read_record", lambda line, *rest: lines.append(line) or read_record(line, *rest)
    )
    return lines


def named(run, number, **data):
    return step(run, step_id=str(number), **data) | {"id": f"step-{number}"}


async def fill(ledger):
    for run in RUNS:
        first = named(run, 0, kind="tool", status="failed")
        await ledger.record(
            started(run, input="Why?"), first, *(named(run, number) for number in range(1, 300))
        )


async def check_that_all_is_remembered(ledger):
    for run in RUNS:
        again, conflict, update, stop = await ledger.append(
            named(run, 7),
            named(run, 8, output="other"),
            step(run, step_id="0"),
            stopped(run, claim="complete"),
        )
        assert (again.seq, again.duplicate, *codes([conflict])) == (9, True, "id_conflict")
        (child,) = await ledger.record(started(f"{run}+", parent={"run": run}))
        entries = verified(await ledger.lines())
        assert entries[update.hash]["data"]["$ledger"] == {"step": 1, "kind": "tool", "status": "failed"}
        assert entries[stop.hash]["data"]["$ledger"]["outcome"]["trace_status"] == "trace-conflicted"
        assert entries[child.hash]["data"]["$ledger"]["parent"]["hash"] == stop.hash


async def test_long_runs_that_take_turns_are_never_read_again(ledger, read_again):
    await fill(ledger)
    for number in range(300, 305):
        for run in RUNS:
            await ledger.record(named(run, number))
    await check_that_all_is_remembered(ledger)
    assert read_again == []


async def test_a_restarted_ledger_reads_a_long_run_once(ledger, read_again):
    await fill(ledger)
    await ledger.restart("ledger")
    await check_that_all_is_remembered(ledger)
    assert len(read_again) == len(RUNS) * 301


@pytest.mark.parametrize(("room", "rest_s"), [(8192, 60), (100_000, 60), (200_000, 0)])
async def test_when_its_disk_is_full_the_cache_only_forgets(ledger, read_again, monkeypatch, room, rest_s):
    monkeypatch.setattr(cache, "MAX_DISK_BYTES", room)
    monkeypatch.setattr(cache, "DISK_REST_S", rest_s)
    await fill(ledger)
    await check_that_all_is_remembered(ledger)
    assert read_again


async def test_a_read_that_its_disk_fails_refuses_no_event(ledger, read_again):
    await fill(ledger)
    await ledger.record(named("a", 300))
    cache._disk._db.execute("DROP TABLE items")
    await check_that_all_is_remembered(ledger)
    assert read_again


def test_a_copy_that_is_behind_sees_no_newer_value():
    early = cache._spill(HashTrieMap({"step": "attempted"}), 10)
    late = cache._spill(early.insert("step", "failed").insert("new", "completed"), 20)
    assert (early.get("step"), early.get("new")) == ("attempted", None)
    assert (late.get("step"), late.get("new")) == ("failed", "completed")


@pytest.mark.parametrize("long_chain_entries", [1, 1000], ids=["spilled", "read again"])
async def test_an_approval_and_its_use_outlast_the_ledgers_memory(
    ledger, read_again, monkeypatch, long_chain_entries
):
    monkeypatch.setattr(cache, "LONG_CHAIN_ENTRIES", long_chain_entries)
    for make in (guarded, requested, decided):
        for run in "ab":
            await ledger.record(make(run))
    flags = [(await ledger.record(refunded(run)))[0].flags for run in "abab"]
    assert flags == [(), (), ("unapproved_tool",), ("unapproved_tool",)]
    assert bool(read_again) == (long_chain_entries > 1)
