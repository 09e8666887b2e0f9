"""Real processes that are cancelled, killed and cut off."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import get_args

import pytest

from attestream import BoundExceeded, Ledger
from attestream_contracts.runs.outcome import StopReason
from tests.support import wait_until
from tests.support.api import Api
from tests.support.history import cancel_requested, spawned_by, started
from tests.support.stack import ATTESTREAM, Stack

TREE = """
import asyncio, os, subprocess, sys, time
from attestream import AsyncLedger, Ledger

level = int(sys.argv[1])

def spawn(run):
    subprocess.Popen([sys.executable, __file__, str(level + 1)], env=os.environ | run.env)

async def wait():
    async with AsyncLedger().run(id="p1") as run:
        spawn(run)
        await asyncio.sleep(60)

if level == 1:
    asyncio.run(wait())
else:
    with Ledger().run(id=f"p{level}") as run:
        if level == 0:
            spawn(run)
        for _ in range(3000):
            if level == 0:
                run.step("tick")
            if level == 2 and run.cancelled:
                break
            time.sleep(0.02)
"""
WORKER = """
import sys, time
from attestream import Ledger

with Ledger().run(id=sys.argv[1], lease_s=2):
    time.sleep(120)
"""


@pytest.fixture
def launch(stack, namespace):
    """Starts a process in a group of its own, which is ended with the test."""

    def end(process):
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    with ExitStack() as cleanup:

        def start(*command, on=stack, **options):
            env = on.env | {"ATTESTREAM_NAMESPACE": namespace}
            process = subprocess.Popen(list(map(str, command)), env=env, process_group=0, **options)
            cleanup.callback(end, process)
            return process

        yield start


def states(api):
    return {run["id"]: run["stop_reason"] or run["state"] for run in api.read("/runs")["runs"]}


def test_a_tree_of_three_processes_is_cancelled_from_the_command_line(
    api, cli, launch, tmp_path, monkeypatch
):
    (script := tmp_path / "tree.py").write_text(TREE)
    launch(sys.executable, script, 0, stderr=subprocess.DEVNULL)
    wait_until(lambda: len(states(api)) == 3)

    monkeypatch.setenv("ATTESTREAM_RECORDER", "on-call")
    assert cli("cancel", "p0", "--reason", "enough").code == 0

    wait_until(lambda: set(states(api).values()) == {"user_cancelled"})
    for run in api.read("/runs")["runs"]:
        request = run["cancel"]
        assert (request["by"], request["via"], request["reason"]) == ("on-call", "cli", "enough")
        assert request.get("origin") == (None if run["id"] == "p0" else "p0")
        assert run["completion_claim"] == "unresolved"


def test_a_child_that_starts_after_the_request_is_asked_too(api):
    api.record(started("a"), cancel_requested("a", by="ops"), started("b", parent=spawned_by("a")))
    wait_until(lambda: states(api) == {"a": "cancelling", "b": "cancelling"})


def test_the_long_poll_answers_when_the_request_comes(api):
    api.record(started("a"))
    assert api.read("/runs/a/cancellation", wait=0) == {
        "cancel_requested": False,
        "cancel": None,
        "stopped": False,
    }
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(api.read, "/runs/a/cancellation", wait=50)
        api.record(cancel_requested("a", by="ops"))
        assert poll.result()["cancel"]["by"] == "ops"
    assert api.get("/runs/nobody/cancellation").status_code == 404


def test_a_killed_worker_is_lost_and_a_quiet_one_is_not(api, cli, launch):
    workers = {name: launch(sys.executable, "-c", WORKER, name) for name in ("quiet", "killed")}
    api.record(started("imported", lease_s=0.1, imported={}))
    wait_until(lambda: len(states(api)) == 3)
    assert cli("cancel", "quiet", "--force").code == 1

    workers["killed"].kill()

    wait_until(lambda: states(api)["killed"] == "lost")
    assert states(api) == {"killed": "lost", "quiet": "running", "imported": "open"}
    assert b"run.lost" not in api.get("/chains/run/quiet").content
    closed = cli("cancel", "killed", "--force", "--json").json()
    assert (closed["state"], closed["stop_reason"], closed["trace_status"]) == (
        "stopped",
        "lost",
        "trace-incomplete",
    )


def test_no_outage_of_ours_marks_a_live_run_and_up_sends_the_spool(own_stack, namespace, launch):
    api = Api(own_stack, namespace)
    launch(sys.executable, "-c", WORKER, "alive", on=own_stack)
    wait_until(lambda: states(api) == {"alive": "running"})

    for name in ("projectors", "ledger", "broker"):
        pid = own_stack.pids()[name]
        os.kill(pid, signal.SIGSTOP)
        try:
            # A process that records, finds no answer and exits takes longer than the worker's lease.
            script = f"import attestream, time\nwith attestream.Ledger().run(id='{name}'): time.sleep(2.5)"
            assert launch(sys.executable, "-c", script, on=own_stack, stderr=subprocess.DEVNULL).wait() == 0
        finally:
            os.kill(pid, signal.SIGCONT)
        api.record(started(f"canary-{name}", lease_s=0.5))
        wait_until(lambda name=name: states(api)[f"canary-{name}"] == "lost")
        wait_until(lambda name=name: states(api).get(name) == "completed")

    assert b"run.lost" not in api.get("/chains/run/alive").content


def test_exec_passes_output_and_the_exit_code_through_and_takes_steps(api, launch):
    script = 'echo out; echo err >&2; "$@" step built --output "$ATTESTREAM_RUN_ID"; exit 7'
    command = (
        *ATTESTREAM,
        "exec",
        "--run",
        "job",
        "--label",
        "k=v",
        "--",
        "sh",
        "-c",
        script,
        "-",
        *ATTESTREAM,
    )
    process = launch(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    assert (*process.communicate(), process.returncode) == (b"out\n", b"err\n", 7)
    run = api.read("/runs/job")
    assert (run["stop_reason"], run["result"], run["labels"]) == ("error", {"exit_code": 7}, {"k": "v"})
    assert [(each["name"], each["output"]) for each in api.read("/runs/job/steps")["steps"]] == [
        ("built", "job")
    ]


def test_a_command_that_stops_its_own_run_has_the_last_word_and_exec_logs_no_error(api, launch):
    script = (
        "from attestream import Ledger\n"
        "with Ledger(strict=True).attach() as run:\n"
        "    run.stop('awaiting_input', 'Which city?')\n"
        "raise SystemExit(3)"
    )
    command = *ATTESTREAM, "exec", "--run", "job", "--", sys.executable, "-c", script
    process = launch(*command, stderr=subprocess.PIPE)

    assert (process.communicate()[1], process.returncode) == (b"", 3)
    assert states(api) == {"job": "awaiting_input"}


def test_exec_says_how_the_command_ended(api, cli):
    assert cli("exec", "--run", "fine", "--", "true").code == 0
    assert cli("exec", "--run", "absent", "--", "/no/such/program").code == 127
    assert cli("exec", "--run", "killed", "--", "sh", "-c", "kill -9 $$").code == 137
    assert "already exists" in cli("exec", "--run", "fine", "--", "false").err
    assert cli("continue", "fine", "--run", "again", "--exec", "--", "true").code == 0
    assert states(api) == {"fine": "completed", "absent": "error", "killed": "error", "again": "completed"}
    assert api.read("/runs/fine")["completion_claim"] == "unresolved"


def test_a_cancel_ends_the_whole_group_even_if_it_ignores_term(api, launch):
    script = "trap '' TERM; sleep 120 & echo started; wait"
    command = *ATTESTREAM, "exec", "--run", "job", "--grace", "0.2", "--", "sh", "-c", script
    process = launch(*command, stdout=subprocess.PIPE)
    assert process.stdout.readline() == b"started\n"
    wait_until(lambda: states(api))

    api.record(cancel_requested("job", by="ops"))

    assert process.communicate(timeout=60)[0] == b""  # the pipe closes only once `sleep` has gone too
    assert process.returncode == 128 + signal.SIGKILL
    assert states(api) == {"job": "user_cancelled"}


def test_a_model_blocked_for_the_namespace_is_refused_by_a_running_sdk(api, cli, stack, namespace):
    def is_refused(run):
        try:
            with run.model("old"):
                return False
        except BoundExceeded:
            return True

    with Ledger(home=stack.home, namespace=namespace) as ledger, ledger.run() as run:
        assert not is_refused(run)
        change = {"changes": {"blocked_models": ["old"]}}
        api.record({"type": "namespace.configured", "subject": "settings/namespace", "data": change})
        wait_until(lambda: is_refused(run))
    assert cli("exec", "--model", "old", "--", "true").code == 1


def test_the_demo_has_something_to_watch_and_to_cancel(tmp_path, nats_server):
    with Stack(tmp_path, nats_server, flags=["--demo"]) as demo:
        api = Api(demo, "default")
        wait_until(lambda: {"completed", "error", "user_cancelled"} <= set(states(api).values()))
        wait_until(
            lambda: {run["relation"] for run in api.read("/runs")["runs"]} == {None, "spawned", "continues"}
        )
        assert api.read("/profiles")["total"] == 1
        wait_until(lambda: api.read("/runs", state="lost")["total"])
        assert set(api.read("/stats")["total"]["outcomes"]) >= {*get_args(StopReason), "running"}
        assert api.read("/runs/refund-7731")["attachments"]["input"]["erased"]
        wait_until(lambda: any(chain["resolved"] for chain in api.read("/tracking")["chains"]))
        wait_until(
            lambda: any(each["items"] and each["pending"] for each in api.read("/knowledge")["chains"])
        )
        [asked] = wait_until(lambda: api.read("/approvals")["approvals"])
        assert demo.cli("approve", asked["run"], asked["approval_id"]).returncode == 0
        wait_until(lambda: states(api)[asked["run"]] == "completed")
        said = api.read("/conversations/chat-8841")["messages"]
        assert [each["name"] for each in said if each["role"] == "tool"] == [
            "find_order",
            "track_parcel",
            "refund",
        ]
        assert demo.cli("cancel", "watcher-1").returncode == 0
        wait_until(lambda: states(api)["watcher-1"] == "user_cancelled")
    assert not demo.home.exists()
    assert "Traceback" not in demo.output()
