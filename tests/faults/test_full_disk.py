"""A full disk refuses writes, keeps serving reads, and recovers once there is room."""

import errno
import random
import subprocess
from base64 import b64encode
from pathlib import Path

import pytest

from attestream_contracts.api.queries import LATEST, GetRun
from attestream_services.runtime.jetstream.streams import LOG
from tests.support import wait_until
from tests.support.api import Api, verified
from tests.support.erasure import private
from tests.support.history import started, step
from tests.support.services import codes
from tests.support.stack import ATTESTREAM, Stack

FOLDERS = ("broker", "projections", "notary")
MOUNT = 'for each in %s; do mount -t tmpfs -o size=32m tmpfs "$0/$each" || exit; done; exec "$@"'
READS = ("/runs", "/runs/r/steps", "/runs/r/trace", "/log", "/checkpoint")


def noise(size):
    """Text that takes that many bytes however it is compressed."""
    return b64encode(random.randbytes(size)).decode()


def with_small_disks(home):
    """A command prefix. The mounts are in a namespace of its own, and end with it."""
    for name in FOLDERS:
        (home / name).mkdir(parents=True)
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT % " ".join(FOLDERS), str(home)]


@pytest.fixture(scope="module")
def stack(tmp_path_factory, nats_server):
    folder = tmp_path_factory.mktemp("stack")
    prefix = with_small_disks(folder / "home")
    try:
        subprocess.run([*prefix, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("`unshare` cannot mount a tmpfs here")
    with Stack(folder, nats_server, command=[*prefix, *ATTESTREAM]) as running:
        yield running


@pytest.fixture
def fill(stack, api):
    """Gives the file whose removal makes room again. Before it, the namespace has a signed run."""
    fillers = []

    def fill(folder):
        stack.wait_ready()
        api.record(started("r"), step("r"))
        for path in READS:
            assert api.get(path, after="latest").status_code == 200
        fillers.append(Path(f"/proc/{stack.process.pid}/root{stack.home}/{folder}/filler"))
        with fillers[-1].open("wb", buffering=0) as file, pytest.raises(OSError, check=is_no_room):
            any(file.write(bytes(4096)) is None for _ in range(2**20))
        return fillers[-1]

    yield fill
    for filler in fillers:
        filler.unlink(missing_ok=True)


def is_no_room(error):
    return error.errno == errno.ENOSPC


def check_reads(api):
    assert {path: api.get(path).status_code for path in READS} == dict.fromkeys(READS, 200)


def check_recovery(stack, api, steps, pids, restarted=frozenset()):
    stack.wait_ready()
    api.record(step("r"))
    assert api.read("/runs/r")["step_count"] == steps + 1
    assert len(verified(api.get("/log").content.splitlines())) == steps + 2
    assert api.get("/checkpoint", after="latest").text.split("\n")[1] == str(steps + 2)
    assert {name for name, pid in stack.pids().items() if pid != pids[name]} == restarted


def test_the_brokers_disk(stack, api, fill):
    filler, pids = fill("broker"), stack.pids()
    for sent in (step("r", output=noise(5000)), private(step("r", output=noise(100_000)), "output")):
        refused = api.post(sent)
        error = refused.json()["results"][0]["error"]
        assert (refused.status_code, error["code"], error["retryable"]) == (503, "storage_full", True)
        assert str(stack.home) not in error["message"]
    check_reads(api)
    readiness = stack.http.get("/readyz")
    assert (readiness.status_code, "no room" in readiness.json()["services"]["ledger"]["problem"]) == (
        503,
        True,
    )
    assert stack.pids() == pids, "a restart would not help yet"
    filler.unlink()
    check_recovery(stack, api, 1, pids, restarted={"broker"})


def test_the_projectors_disk(stack, api, cli, fill):
    filler, steps, pids = fill("projections"), [], stack.pids()

    def lineage_is_stuck():  # its journal has some room of its own
        steps.extend(api.record(*[step("r", output="x" * 60_000)] * 8))
        return api.get("/runs/r", after="latest").json().get("code") == "storage_full"

    wait_until(lineage_is_stuck)
    check_reads(api)
    code, out, err = cli("view", "r")
    assert (code, "running" in out, err.count("this lacks the newest events")) == (0, True, 1), err
    assert cli("evidence", "r").code == 3
    assert "full" in stack.http.get("/readyz").json()["services"]["lineage"]["problem"]
    filler.unlink()
    check_recovery(stack, api, 1 + len(steps), pids)


def test_the_notarys_disk(stack, api, fill):
    quiet = Api(stack, f"{api.namespace}-quiet")
    quiet.record(started("r"))
    filler, signed, pids = fill("notary"), api.get("/checkpoint").text, stack.pids()
    api.record(step("r"))
    assert api.get("/checkpoint", after="latest").json()["code"] == "storage_full"
    check_reads(api)
    assert api.get("/checkpoint").text == signed
    assert quiet.get("/runs/r/evidence").status_code == 200
    filler.unlink()
    check_recovery(stack, api, 2, pids)


def test_a_store_that_is_larger_than_the_free_space_takes_appends_after_a_restart(stack, api):
    api.record(started("r"))
    for _ in range(40):  # half of the disk
        api.record(step("r", output=noise(400_000)))
    stack.kill("broker")
    stack.wait_ready()
    api.record(step("r"), step("r", output=noise(100_000)))
    wait_until(lambda: api.post(step("r", output="an upload " * 100_000)).status_code == 200)


async def test_the_logs_own_limit(services):
    await services.start("ledger", "lineage")
    await services.record(started("r"))
    jetstream, large = services.nats.jetstream(), step("r", output=noise(5000)) | {"id": "1"}
    config = (await jetstream.stream_info(LOG)).config
    await jetstream.update_stream(config, max_bytes=5000)
    assert codes(await services.append(large)) == ["storage_full"]
    assert (await services.client.ask("default", GetRun(run="r", after=LATEST))).step_count == 0
    await jetstream.update_stream(config, max_bytes=-1)
    assert [(each.seq, each.duplicate) for each in await services.record(large)] == [(2, False)]
