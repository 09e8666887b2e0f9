"""The real sender, in this process."""

import asyncio
import gc
import threading

import pytest

from attestream import AsyncLedger, BoundExceeded, Ledger, Refused, RunCancelled, Unreachable
from attestream.delivery import outbox, recorder, sender, worker
from attestream.delivery.destination import Destination
from attestream.transport.settings import Settings
from tests.client.reading import entries, outcome, story
from tests.support import history, wait_until

GOOD_REASON = "Three releases went out cleanly."


def test_reads_see_what_was_just_recorded_as_it_was_then(connect):
    ledger, value = connect(), {"items": [1]}
    with ledger.run("task", role="analyst") as run, ledger.run() as child:
        run.step("small", output=value)
        value["items"].append(2)
        run.step("large", output="x" * 700_000)
    ledger.change_axis("risk_tolerance", 3, reason=GOOD_REASON)
    assert [step["output"] for step in ledger.steps(run.id)] == [{"items": [1]}, "x" * 700_000]
    assert [each.id for each in ledger.runs(role="analyst")] == [run.id]
    assert [node.id for node in ledger.lineage(child.id).nodes] == [run.id, child.id]
    assert "analyst" in ledger.trace(run.id)
    assert [change.new_value for change in ledger.axis_history()] == ["3"]


async def test_the_async_ledger_has_the_same_shape(stack, namespace):
    async with AsyncLedger(
        nats_url=stack.nats_url, namespace=namespace, strict=True, handle_sigterm=False
    ) as ledger:
        async with ledger.run(role="analyst") as run, run.tool("read"):
            await run.step("work")
            assert ledger.stats.unsent == 0
        async with ledger.continue_run(run) as child, ledger.attach() as attached:
            attached.step("joined")
        with pytest.raises(Refused):
            await ledger.change_axis("risk_tolerance", 3, reason="n/a")
        assert [await ledger.flush(), await ledger.flush()] == [False, True]
        assert (await ledger.get_run(child.id)).role == "analyst"
        assert [step["name"] for step in await ledger.steps(child.id)] == ["joined"]


async def test_the_plain_ledger_works_inside_a_running_loop_as_in_a_notebook(connect):
    ledger = connect(strict=True)
    with ledger.run() as run:
        run.step("cell")
    assert ledger.flush()
    assert outcome(ledger, run)[0] == "completed"


def test_a_refusal_is_logged_once_counted_and_holds_nothing_up(connect, caplog, api):
    ledger = connect()
    with ledger.run() as run:
        for _ in range(3):
            run.step("bad", elapsed_ms=-1)
        run.step("good")
    assert not ledger.flush()
    assert (ledger.stats, caplog.text.count("the ledger refused")) == ((6, 0, 3, 0), 1)
    assert story(api, run.id) == ["good", "completed"]


def test_the_events_of_a_refused_start_do_not_wait_for_it(connect):
    ledger = connect()
    with ledger.run(lease_s=0) as run:
        run.step("work")
    assert not ledger.flush()
    assert ledger.stats == (3, 0, 3, 0)


def test_a_chain_that_waits_for_its_start_holds_up_no_other_and_keeps_its_order(connect, api):
    ledger = connect()
    for name in "ab":
        ledger.emit("run.step", "run/early", {"name": name})
        with ledger.run() as other:
            pass
        assert outcome(ledger, other)[0] == "completed"
        ledger.close()
    api.record(history.started("early"))
    ledger.emit("run.step", "run/early", {"name": "c"})
    assert ledger.flush()
    assert story(api, "early") == ["a", "b", "c"]


def test_a_new_thread_takes_over_a_waiting_chain_from_one_that_is_still_retiring(connect, api, monkeypatch):
    monkeypatch.setattr(outbox, "FIRST_HOLD_S", 600)
    ledger, deliver, retiring = connect(), worker.Worker._deliver, threading.Event()

    async def deliver_late(self):
        if self is old and self._retiring:
            await asyncio.to_thread(retiring.wait, 30)
        elif self is not old:
            await asyncio.wrap_future(old.ended)
        await deliver(self)

    ledger.emit("run.step", "run/early", {"name": "a"})
    ledger.runs()
    old = ledger._recorder._worker
    monkeypatch.setattr(worker.Worker, "_deliver", deliver_late)
    ledger.close()
    api.record(history.started("early"))
    ledger.emit("run.step", "run/early", {"name": "b"})
    retiring.set()
    assert ledger.flush()
    assert story(api, "early") == ["a", "b"]


def test_without_a_ledger_only_reads_and_strict_recording_raise():
    with Ledger(handle_sigterm=False) as ledger:
        assert ledger.flush(0)
        with ledger.run() as run:
            run.step("work")
        assert not ledger.flush(0.1)
        for read in (ledger.get_run, ledger.continue_run, ledger.attach):
            with pytest.raises(Unreachable, match="attestream up"):
                read(run.id)
        assert ledger.stats == (3, 3, 0, 0)
    with (
        Ledger(strict=True, handle_sigterm=False) as ledger,
        pytest.raises(Unreachable, match="in the spool"),
    ):
        ledger.run()


def test_a_strict_call_that_could_not_begin_is_not_left_attempted(connect, relay):
    ledger = connect(nats_url=relay.url, strict=True)
    run = ledger.run()
    relay.cut()
    with pytest.raises(Unreachable), run.tool("deploy"):
        pytest.fail("the body ran")
    relay.restore()
    assert ledger.flush()
    assert ledger.steps(run.id)[0]["status"] == "skipped"
    run.stop("error")


def test_threads_that_record_through_outages_lose_and_reorder_nothing(connect, relay, api, monkeypatch):
    monkeypatch.setattr(sender, "MAX_MEMORY_EVENTS", 100)
    ledger, done, counts = connect(nats_url=relay.url), threading.Event(), {}

    def record(name):
        with ledger.run(id=name) as run:
            counts[name] = 0
            while not done.wait(0.002):
                run.step(str(counts[name]))
                counts[name] += 1

    threads = [threading.Thread(target=record, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    try:
        for _ in range(2):
            stored = len(entries(api, "a"))
            wait_until(lambda stored=stored: len(entries(api, "a")) > stored + 20)
            relay.cut()
            wait_until(lambda: ledger.stats.unsent > 150)
            relay.restore()
    finally:
        done.set()
    for thread in threads:
        thread.join()
    assert ledger.flush(30)
    for name, count in counts.items():
        assert story(api, name) == [*map(str, range(count)), "completed"]


def test_events_whose_answer_never_came_are_spooled_and_stored_once(connect, relay, api, monkeypatch):
    monkeypatch.setattr(worker, "MAX_MEMORY_AGE_S", 0.1)
    ledger = connect(nats_url=relay.url)
    with ledger.run() as run:
        assert ledger.flush()
        relay.withhold_answers()
        run.step("unanswered")
        wait_until(lambda: story(api, run.id) and ledger._recorder.settings.client_paths.spool_file.exists())
        assert not ledger.flush(0.1)
        relay.cut()
        relay.restore()
    assert ledger.flush()
    assert story(api, run.id) == ["unanswered", "completed"]


def test_an_unwritable_home_keeps_events_in_memory_until_the_ledger_is_back(
    connect, relay, api, tmp_path, caplog
):
    (tmp_path / "file").touch()
    relay.cut()
    ledger = connect(nats_url=relay.url, home=tmp_path / "file" / "home")
    with ledger.run() as run:
        run.step("work")
    ledger.close()
    assert "3 unsent events will end with this process" in caplog.text
    relay.restore()
    assert ledger.flush()
    assert story(api, run.id) == ["work", "completed"]


def test_nothing_unmasked_or_unredacted_touches_the_disk():
    def redact(event):
        event["data"].pop("input", None)

    with Ledger(redact=redact, handle_sigterm=False) as ledger, ledger.run("Ann Example") as run:
        run.step("log in", output={"password": "hunter2"})
    stored = b"".join(path.read_bytes() for path in Settings().home.rglob("*") if path.is_file())
    assert [word in stored for word in (b"log in", b"hunter2", b"Ann Example")] == [True, False, False]


def test_a_hook_that_hangs_holds_up_neither_recording_nor_flush(connect):
    release = threading.Event()
    ledger = connect(redact=lambda _: release.wait() and None)
    with ledger.run("task"):
        pass
    assert not ledger.flush(0.05)
    release.set()
    assert ledger.flush()


def test_a_strict_generator_that_is_collected_on_the_senders_thread_does_not_hang_it(connect):
    def stream():
        with ledger.run(id="dropped", parent=None):
            yield

    held = [stream()]
    ledger = connect(strict=True, redact=lambda event: held.clear() if event["type"] == "x.drop" else None)
    next(held[0])
    ledger.emit("x.drop", "run/dropped", 1)
    assert outcome(ledger, "dropped")[0] == "unknown"


def test_a_ledger_that_nothing_refers_to_sends_the_rest_and_ends_its_thread(stack, namespace, api):
    before = set(threading.enumerate())
    with Ledger(nats_url=stack.nats_url, namespace=namespace, handle_sigterm=False).run(id="r"):
        [thread] = set(threading.enumerate()) - before
    gc.collect()
    wait_until(lambda: not thread.is_alive())
    assert story(api, "r") == ["completed"]


def test_a_quiet_run_is_kept_alive(connect, api):
    with connect().run(lease_s=0.6) as run:
        wait_until(lambda: [each["type"] for each in entries(api, run.id)].count("run.alive") >= 2)


async def test_a_cancel_over_http_reaches_a_quiet_task_and_its_child(connect, api):
    ledger = connect()
    with pytest.raises(RunCancelled):
        async with asyncio.timeout(30), ledger.run() as run, ledger.run() as child:
            ledger.flush()
            api.record(history.cancel_requested(run.id, by="ops", via="http"))
            await asyncio.Event().wait()
    assert ledger.flush()
    for each in (run, child):
        stop = next(entry for entry in entries(api, each.id) if entry["type"] == "run.stopped")
        request = stop["data"]["$ledger"]["cancel"]
        assert (stop["data"]["reason"], request["by"], request["via"]) == ("user_cancelled", "ops", "http")


def test_a_cancel_made_while_disconnected_arrives_at_owned_and_attached_runs(connect, relay, api):
    ledger = connect(nats_url=relay.url)
    api.record(history.started("theirs"))
    with ledger.run(id="ours") as ours, ledger.attach("theirs") as theirs:
        relay.cut()
        api.record(history.cancel_requested("ours"), history.cancel_requested("theirs"))
        relay.restore()
        wait_until(lambda: ours.cancelled and theirs.cancelled)


def test_a_new_ledger_goes_by_the_settings_that_the_last_one_saw(connect, relay, api):
    api.record(history.configured(blocked_models=["old"]))
    assert connect(nats_url=relay.url).flush()
    relay.cut()
    with pytest.raises(BoundExceeded, match="in this namespace"):
        connect(nats_url=relay.url).run(model="old")


async def test_the_first_model_call_on_a_new_home_waits_for_the_settings(connect, api, tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "SETTINGS_WAIT_S", 30)
    api.record(history.configured(blocked_models=["old"]))
    with pytest.raises(BoundExceeded), connect(home=tmp_path / "a").run() as run, run.model("old"):
        pytest.fail("the body ran")
    with pytest.raises(BoundExceeded):
        async with connect(home=tmp_path / "b").run() as run, run.model("old"):
            pytest.fail("the body ran")


def test_a_model_call_is_flagged_if_the_settings_did_not_come(connect, relay):
    relay.cut()
    ledger = connect(nats_url=relay.url)
    with ledger.run() as run:
        run.step("note")
        run.step("blind", model="small")
        relay.restore()
        assert ledger.flush()
        run.step("informed", model="small")
    assert [step["flags"] for step in ledger.steps(run.id)] == [[], ["settings_unknown"], []]


def test_a_spool_goes_only_to_the_ledger_that_it_was_written_for(connect, relay, api, stack):
    def spool(run_id, **options):
        with connect(**options) as ledger, ledger.run(id=run_id):
            pass

    relay.cut()
    spool("for the home's own", nats_url="")
    spool("for an address", nats_url=relay.url)
    known = Destination(Settings(nats_url=relay.url)).memory
    known.remember_ledger_id("earlier")
    spool("for an earlier ledger at that address", nats_url=relay.url)
    assert connect().runs() == []
    relay.restore()
    assert [run.id for run in connect(nats_url=relay.url).runs()] == ["for an address"]
    relay.cut()
    spool("for this ledger, by any address", nats_url=relay.url)
    assert len(connect().runs()) == 2
    assert outbox.home_spool(Settings()).unsent() == {api.namespace: 4}


def test_the_id_of_a_run_never_names_the_earlier_one(connect, api):
    api.record(history.started("r"))
    ledger = connect()
    with ledger.run(id="r", role="later") as run:
        assert ledger.get_run(run.id).role == "later"


@pytest.mark.parametrize("through_the_spool", [False, True])
def test_a_reused_id_neither_reaches_the_earlier_run_nor_loses_the_new(
    connect, relay, api, through_the_spool
):
    api.record(history.started("r"), history.started("done"), history.stopped("done", "completed"))
    ledger = connect(nats_url=relay.url)
    if through_the_spool:
        relay.cut()
    with ledger.run(id="r") as run:
        run.step("a")
        with ledger.run(id="done") as child, ledger.run() as grandchild:
            grandchild.step("deep")
        run.step("b")
    if through_the_spool:
        ledger.close()
        relay.restore()
        ledger = connect(nats_url=relay.url)
    assert ledger.flush()
    assert [len(entries(api, earlier)) for earlier in ("r", "done")] == [1, 2]
    top, middle, bottom = ledger.lineage(grandchild.id).nodes
    assert (story(api, top.id), story(api, bottom.id)) == (["a", "b", "completed"], ["deep", "completed"])
    assert [ledger.get_run(node.id).flags for node in (top, middle)] == [("id_reused",)] * 2
    assert through_the_spool or (run.id, child.id) == (top.id, middle.id)
