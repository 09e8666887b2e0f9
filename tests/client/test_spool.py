import json
import sqlite3
import stat
import sys
import threading
from collections import Counter
from contextlib import closing
from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attestream.delivery import critical, spool
from attestream.delivery.outbox import Outbox
from attestream.delivery.recorder import Encoder, Item
from attestream.delivery.spool import Spool
from attestream.transport.settings import Settings

ENCODER = Encoder("test", mask=False, redact=None)


def item(type, run="r", **data):
    return Item(f"run.{type}", f"run/{run}", data, uuid4().hex, 0.0)


def add(spool, *items, owner="me"):
    spool.add("home", "default", owner, items, ENCODER)


def kept(spool):
    return [json.loads(event.line) for event in spool.take(["home"], "default", 0, ())]


@given(st.lists(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 900)), max_size=9), max_size=9))
def test_a_full_spool_keeps_starts_and_stops_and_its_gaps_are_exact(writes):
    spool = Spool(None, 2500)
    add(spool, item("started", "a"), item("started", "b"))
    for number, steps in enumerate(writes):
        add(spool, *(item("step", run, name="x" * size) for run, size in steps), owner=f"process {number}")
    add(spool, item("stopped", "a"), item("stopped", "b"))
    events = kept(spool)
    for run in "ab":
        first, *middle, last = (event for event in events if event["subject"] == f"run/{run}")
        assert (first["type"], last["type"]) == ("run.started", "run.stopped")
        told = sum(event["data"].get("count", 1) for event in middle)
        assert told == sum(each == run for steps in writes for each, _ in steps)
    assert sum(len(event.line) for event in spool.take(["home"], "default", 0, ())) <= 2500


def test_the_rest_of_a_run_whose_start_was_dropped_pushes_nothing_out():
    spool = Spool(None, 1000)
    for run in range(20):
        for each in (item("started", run), item("step", run), item("stopped", run)):
            add(spool, each)
    events = kept(spool)
    types = Counter(event["type"] for event in events)
    assert {event["subject"] for event in events} == {f"run/{run}" for run in range(types["run.started"])}
    assert types["run.stopped"] >= 2
    assert spool.account("me").dropped == 60 - len(events) + types["run.gap"]


def test_what_may_be_on_its_way_is_never_dropped_or_changed():
    spool = Spool(None, 600)
    add(spool, item("started"), *(item("step") for _ in range(9)))
    sent = kept(spool)
    add(spool, *(item("step") for _ in range(9)))
    assert kept(spool)[: len(sent)] == sent


def test_a_gap_goes_where_the_steps_that_it_stands_for_would_have_gone():
    spool = Spool(None, 1000)
    for ledger, mark in (("home", ";run=" + "a" * 12), ("home", ""), ("other", "")):
        spool.add(
            ledger, "default", "me", [Item("run.step", "run/r", {"name": "x" * 999}, f"e{mark}", 0)], ENCODER
        )
    assert [(gap["id"][32:], gap["data"]["count"]) for gap in kept(spool)] == [
        (";run=" + "a" * 12, 1),
        ("", 1),
    ]


def test_a_refusal_that_two_senders_got_counts_once():
    spool = Spool(None, 1000)
    add(spool, item("step"))
    taken = spool.take(["home"], "default", 0, ())
    spool.remove([], taken)
    spool.remove([], taken)
    assert spool.account("me") == (0, 0, 1)


@pytest.fixture
def outbox():
    return Outbox(Settings(), ENCODER)


def spill(outbox, name):
    outbox.memory.append(item("step", name=name))
    outbox.spill("test")


def names_on_disk(outbox):
    return [event["data"]["name"] for event in kept(outbox.spools[0])]


def test_the_home_that_the_spool_makes_is_private(outbox):
    spill(outbox, "a")
    assert stat.S_IMODE(Settings().home.stat().st_mode) == 0o700


def test_a_spool_that_was_busy_for_a_while_gets_what_stayed_in_memory(outbox, monkeypatch):
    monkeypatch.setattr(spool, "BUSY_TIMEOUT_S", 0)
    spill(outbox, "a")
    with closing(sqlite3.connect(outbox.spools[0].path)) as other:
        other.execute("BEGIN EXCLUSIVE")
        spill(outbox, "b")
        assert outbox.spooled == 2
    spill(outbox, "c")
    assert (names_on_disk(outbox), outbox.spooled) == (["a", "b", "c"], 3)


def test_a_damaged_spool_is_set_aside(outbox, caplog):
    path = outbox.spools[0].path
    path.parent.mkdir(parents=True)
    path.write_text("not a database " * 100)
    spill(outbox, "a")
    outbox.save()
    assert names_on_disk(outbox) == ["a"]
    assert path.with_suffix(".damaged").read_text().startswith("not a database")
    assert "the spool is damaged" in caplog.text


def test_nothing_in_memory_overtakes_what_another_thread_has_just_spilled(outbox):
    spill(outbox, "a")
    outbox.memory.append(item("step"))
    assert outbox.next_batch(()) == ([], [])


def test_a_batch_can_be_taken_while_callers_record(outbox):
    def record():
        for _ in range(100_000):
            outbox.memory.append(step)

    step, interval = item("step"), sys.getswitchinterval()
    caller, taken = threading.Thread(target=record), 0
    sys.setswitchinterval(1e-6)
    try:
        caller.start()
        while caller.is_alive() or outbox.memory:
            if items := outbox.next_batch(())[0]:
                outbox.settle(items, waiting=[], refused=0)
                taken += len(items)
    finally:
        sys.setswitchinterval(interval)
    assert taken == 100_000


def test_a_thread_that_keeps_the_lock_does_not_keep_the_process(outbox, monkeypatch, caplog):
    monkeypatch.setattr(critical, "LOCK_WAIT_S", 0.01)
    with outbox.lock:
        other = threading.Thread(target=spill, args=(outbox, "a"))
        other.start()
        other.join()
    assert "cannot write 1 events" in caplog.text
