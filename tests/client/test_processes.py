"""Real processes, and the ways in which they end."""

import os
import signal
import textwrap

import pytest

from attestream.transport.settings import Settings
from tests.client.reading import ended, entries, ready, story
from tests.support import history, wait_until

THOUSAND_STEPS = """
    def main():
        with Ledger().run(id="r") as run:
            for number in range(1000):
                run.step(str(number))
    main()
    import gc; gc.collect()
"""
ALL_OF_THEM = [*map(str, range(1000)), "completed"]
WAITS = """
    with ledger.run(id="r") as run:
        run.step("work")
        print("ready")
        sys.stdin.read()
"""
NO_HURRY = """
    from attestream.delivery import sender
    sender.EXIT_WAIT_S = 30  # so that a busy machine cannot make the spool necessary
"""


def test_a_script_that_exits_at_once_loses_nothing_and_needs_no_spool(script, api):
    assert ended(script(NO_HURRY + THOUSAND_STEPS)) == ("", "")
    assert story(api, "r") == ALL_OF_THEM


def test_with_the_broker_down_the_next_processes_send_it_once_and_in_order(script, api, relay):
    relay.cut()
    ended(script(THOUSAND_STEPS, relay.url))
    assert entries(api, "r") == []
    relay.restore()
    for process in [script(NO_HURRY + "    ledger = Ledger()", relay.url) for _ in range(2)]:
        ended(process)
    assert story(api, "r") == ALL_OF_THEM


def test_a_stopped_broker_does_not_keep_a_process_from_exiting(own_stack, script, connect):
    connected = ready(script("    ledger = Ledger(); ledger.flush()" + WAITS, own_stack.nats_url))
    broker = own_stack.pids()["broker"]
    os.kill(broker, signal.SIGSTOP)
    try:
        connected.stdin.close()
        connected.stdin = None
        connecting = script(THOUSAND_STEPS.replace('"r"', '"late"'), own_stack.nats_url)
        ended(connected)
        ended(connecting)
    finally:
        os.kill(broker, signal.SIGCONT)
    ledger = connect(nats_url=own_stack.nats_url)
    wait_until(ledger.flush)
    assert [(run.stop_reason, run.step_count) for run in ledger.runs()] == [
        ("completed", 1000),
        ("completed", 1),
    ]


def test_processes_that_share_a_full_spool_keep_their_endings_and_exact_gaps(script, send_spool):
    scripts = [
        script(THOUSAND_STEPS.replace('"r"', f'"{n}"'), "", ATTESTREAM_SPOOL_BYTES="20000") for n in "ab"
    ]
    assert all("the spool is full" in ended(process)[1] for process in scripts)
    runs = send_spool().runs()
    assert [(run.stop_reason, run.step_count + run.events_dropped) for run in runs] == [
        ("completed", 1000)
    ] * 2
    assert all(run.flags == ("events_dropped",) for run in runs)


def test_sigterm_ends_open_runs_and_then_the_process_even_if_it_comes_again(script, connect, relay, api):
    process = ready(script("    ledger = Ledger(); ledger.flush()" + WAITS, relay.url))
    relay.withhold_answers()

    def is_gone():
        process.terminate()
        return process.poll() is not None

    wait_until(is_gone)
    ended(process, -signal.SIGTERM)
    assert connect().flush()
    assert story(api, "r") == ["work", "unknown"]


@pytest.mark.parametrize(
    ("setup", "told"),
    [
        ("handle(lambda *_: sys.exit(0)); ledger = Ledger()", ["work", "unknown"]),
        ("ledger = Ledger(); handle(lambda *_: sys.exit(0))", ["work", "unknown"]),
        ("handle(lambda *_: os._exit(0)); ledger = Ledger()", ["work"]),
        ("ledger = Ledger(); ours = handle(lambda *a: (ours(*a), os._exit(0)))", ["work"]),
    ],
)
def test_the_applications_own_handler_decides_what_follows_sigterm(script, connect, api, setup, told):
    code = f"""
        handle = lambda handler: signal.signal(signal.SIGTERM, handler)
        {setup}
        with ledger.run(id="r") as run:
            run.step("work")
            signal.raise_signal(signal.SIGTERM)
    """
    ended(script(code))
    assert connect().flush()
    assert story(api, "r") == told


def test_sigterm_in_the_middle_of_a_write_to_the_spool_waits_for_it(script, send_spool, api):
    code = """
        import threading
        from attestream.delivery import sender, spool
        shrink, sender.MAX_MEMORY_EVENTS = spool.shrink, 0
        def interrupted(*args):
            if threading.current_thread() is threading.main_thread():
                signal.raise_signal(signal.SIGTERM)
            shrink(*args)
        with Ledger().run(id="r") as run:
            spool.shrink = interrupted
            while True:
                run.step("work")
    """
    assert "cannot" not in ended(script(code, ""), -signal.SIGTERM)[1]
    send_spool()
    assert story(api, "r")[-2:] == ["work", "unknown"]


def test_kill_loses_nothing_that_reached_the_spool(script, send_spool, api):
    process = ready(script("    ledger = Ledger()" + WAITS.replace("print", "ledger.flush(0.3); print"), ""))
    wait_until(lambda: b'"work"' in Settings().paths.spool_file.read_bytes())
    process.kill()
    process.wait()
    send_spool()
    assert story(api, "r") == ["work"]


@pytest.mark.parametrize(("ending", "code", "reason"), [("pass", 0, "unknown"), ("1 / 0", 1, "error")])
def test_a_run_left_open_at_exit_is_not_completed(script, connect, api, ending, code, reason):
    later = "import atexit; atexit.register(lambda: run.step('after our own hook'))"
    ended(script(f"{later}\nrun = Ledger().run(id='r')\n{ending}"), code)
    assert connect().flush()
    assert story(api, "r") == [reason, "after our own hook"]


def test_a_forked_child_records_hears_a_cancel_and_leaves_the_ending_to_its_parent(script, connect, api):
    code = """
        ledger = Ledger()
        with ledger.run(id="r") as run:
            ledger.flush()
            run.step("before")
            if os.fork() == 0:
                print("ready")
                while not run.cancelled:
                    time.sleep(0.01)
                ledger.emit("run.step", "run/r", {"name": "child"})
                ledger.flush()
                sys.exit()
            os.wait()
            run.step("after")
    """
    process = ready(script(code))
    wait_until(lambda: story(api, "r"))
    api.record(history.cancel_requested("r"))
    assert "RunCancelled" in ended(process, 1)[1]
    assert connect().flush()
    assert story(api, "r") == ["before", "child", "after", "user_cancelled"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_loses_nothing(script, connect, method):
    code = f"""
        import multiprocessing
        ledger = Ledger()

        def work(parent):
            with ledger.run(parent=parent) as run:
                run.step("work")

        if __name__ == "__main__":
            context = multiprocessing.get_context({method!r})
            context.set_forkserver_preload([])
            with ledger.run(id="root") as root:
                header = root.headers["Attestream-Run"]
                process = context.Process(target=work, args=(header,))
                process.start()
                with context.Pool(1) as pool:  # its end sends SIGTERM
                    pool.map(work, [header] * 4)
                process.join()
    """
    assert ended(script(code)) == ("", "")
    children = connect().runs(parent="root")
    assert [(run.stop_reason, run.step_count) for run in children] == [("completed", 1)] * 5


def test_workers_that_leave_by_os_exit_lose_nothing(script, api):
    code = """
        def work(ledger, run_id):
            with ledger.run(id=run_id) as run:
                run.step("work")
            os._exit(0)

        if os.fork() == 0:
            work(Ledger(), "made after the fork")
        ledger = Ledger()
        if os.fork() == 0:
            work(ledger, "made before it")
        assert [os.wait()[1], os.wait()[1]] == [0, 0]
        assert ledger.flush()
    """
    ended(script(code))
    assert story(api, "made after the fork") == story(api, "made before it") == ["work", "completed"]


@pytest.mark.parametrize(("last_line", "host"), [("pass", {"K_SERVICE": "x"}), ("ledger.flush()", {})])
def test_a_run_is_stored_before_a_host_can_freeze_its_process(script, api, last_line, host):
    code = f"""
        ledger = Ledger()

        @ledger.agent(id="r")
        def handler():
            current_run().step("work")
            {last_line}

        handler()
        os.kill(os.getpid(), signal.SIGSTOP)
    """
    process = script(textwrap.dedent(NO_HURRY) + textwrap.dedent(code), **host)
    os.waitpid(process.pid, os.WUNTRACED)
    assert story(api, "r") == ["work", "completed"]


def test_an_agent_that_is_pickled_by_value_records_in_the_other_process(script, api):
    code = """
        import cloudpickle, subprocess
        ledger = Ledger(namespace=os.environ.pop("ATTESTREAM_NAMESPACE"))

        @ledger.tool
        def words():
            yield "word"

        @ledger.agent(id="r")
        def grade():
            return list(words())

        worker = "import pickle, sys; print(pickle.load(sys.stdin.buffer)())"
        subprocess.run([sys.executable, "-c", worker], input=cloudpickle.dumps(grade), check=True)
        assert cloudpickle.loads(cloudpickle.dumps(ledger)) is ledger and ledger.flush()
    """
    assert ended(script(code))[0] == "['word']\n"
    assert story(api, "r") == ["words", "words", "completed"]


@pytest.mark.parametrize(
    "order", ["patch(); ledger = Ledger()", "ledger = Ledger(); ledger.flush(); patch()"]
)
def test_under_gevent_the_application_keeps_asyncio_and_its_greenlets_their_runs(script, connect, order):
    code = f"""
        import asyncio, gevent
        from gevent.monkey import patch_all as patch
        {order}

        @ledger.agent
        def serve(number):
            gevent.sleep(0)
            current_run().step("work", output=number)

        gevent.joinall([gevent.spawn(serve, number) for number in range(3)], raise_error=True)
        if os.fork() == 0:
            serve(3)
            os._exit(0)
        os.wait()
        assert ledger.flush(30)
        print(asyncio.run(asyncio.sleep(0, len(ledger.runs()))))
    """
    assert ended(script(code))[0] == "4\n"
    assert [(run.parent, run.step_count) for run in connect().runs()] == [(None, 1)] * 4


def test_importing_it_loads_no_server_library(script):
    loaded = ended(script("import attestream.asgi, attestream.testing\nprint(*sys.modules)"))[0].split()
    servers = {"faststream", "starlette", "uvicorn", "uvloop", "cyclopts", "attestream_services", "pytest"}
    assert "attestream.asgi" in loaded
    assert servers.isdisjoint(loaded)
