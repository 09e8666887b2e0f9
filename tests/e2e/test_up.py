import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from attestream_services.ops import serve
from tests.support import wait_until
from tests.support.broker import free_port
from tests.support.processes import is_running
from tests.support.stack import Stack, process_of

SERVICES = ("ledger", "projectors", "notary", "gateway")


def survivors(pids):
    return [name for name, pid in pids.items() if is_running(pid)]


def test_up_ignores_the_shells_settings_for_a_cluster(tmp_path, nats_server):
    stack = Stack(tmp_path, nats_server)
    for name in ("NATS_CREDENTIALS", "NATS_CA", "NATS_CERT", "NATS_KEY"):
        stack.env[f"ATTESTREAM_{name}"] = str(tmp_path / "absent")
    stack.env |= {"ATTESTREAM_REPLICAS": "3", "ATTESTREAM_PROBE_PORT": str(free_port())}
    with stack:
        assert stack.cli("runs").returncode == 0


def test_up_runs_a_process_for_each_service_and_says_where_they_are(stack):
    assert set(survivors(stack.pids())) == {"up", "broker", *SERVICES}
    assert stack.http.get("/readyz").status_code == 200
    assert stack.http.get("/openapi.json").status_code == 200
    for fact in (f"{stack.http_url}/openapi.json", stack.nats_url, str(stack.home), "attestream lineage RUN"):
        assert fact in stack.output()
    assert "Server is ready" in (stack.home / "logs/broker.log").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_service_has_its_name_and_its_log_and_not_the_homes_lock(stack):
    for name in SERVICES:
        process = Path(f"/proc/{stack.pids()[name]}")
        assert (process / "cmdline").read_text().split("\0")[-3:] == [
            "attestream_services.ops.serve",
            name,
            "",
        ]
        assert not any(fd.resolve().name == "up.lock" for fd in (process / "fd").iterdir())
    for name in serve.SERVICES:
        log = stack.home / f"logs/{process_of(name)}.log"
        assert f"{name} is serving" in log.read_text()


def test_a_second_up_on_one_home_is_refused_and_harms_nothing(stack):
    before = stack.pids()
    second = stack.cli("up", "--http-port", 0, "--nats-port", 0)
    assert second.returncode == 1
    assert "already running" in second.stderr
    assert stack.pids() == before


@pytest.mark.parametrize(("busy", "free"), [("--http-port", "--nats-port"), ("--nats-port", "--http-port")])
def test_a_port_in_use_is_named(stack, tmp_path, monkeypatch, busy, free):
    monkeypatch.setitem(stack.env, "ATTESTREAM_HOME", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        refused = stack.cli("up", busy, port, free, 0)
    assert refused.returncode == 1
    assert f"port {port} is in use" in refused.stderr
    assert busy in refused.stderr


def test_whatever_dies_comes_back_at_the_same_address(own_stack):
    before = own_stack.pids()
    for name in ("gateway", "broker"):
        own_stack.kill(name)
        own_stack.wait_ready()
        assert f"{name} was killed by signal 9" in own_stack.output()
    after = own_stack.pids()
    assert {name for name in before if after[name] != before[name]} == {"gateway", "broker"}
    assert own_stack.cli("runs").returncode == 0


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_stops_everything(own_stack, name):
    number = signal.Signals[name]
    if name == "SIGHUP" and signal.getsignal(number) is signal.SIG_IGN:
        pytest.skip("under nohup, `up` ignores SIGHUP as well")
    pids = own_stack.pids()
    own_stack.process.send_signal(number)
    assert own_stack.process.wait(30) == 0
    assert survivors(pids) == []
    assert not (own_stack.home / "up.json").exists()
    assert "Traceback" not in own_stack.output()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a process to its parent")
def test_nothing_outlives_a_killed_up_and_the_home_can_be_used_again(own_stack):
    pids = own_stack.pids()
    os.kill(pids["up"], signal.SIGKILL)
    own_stack.process.wait()
    wait_until(lambda: not survivors(pids))
    own_stack.start()
    assert own_stack.http.get("/readyz").status_code == 200
