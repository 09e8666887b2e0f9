from pathlib import Path
from urllib.parse import urlsplit

import pytest

from attestream.delivery.outbox import home_spool
from attestream.delivery.recorder import Encoder, Item
from attestream.transport.settings import Settings
from attestream_contracts.api.wire import Status
from attestream_services.ops.doctor import checks
from attestream_services.ops.doctor.probes import examine
from attestream_services.runtime.startup import SERVICES
from tests.support.api import run_cli
from tests.support.stack import Stack


@pytest.fixture(autouse=True)
def _only_what_the_test_made(monkeypatch):
    """Neither a broker on the machine's usual port nor the state of its disk may count."""
    monkeypatch.setenv("ATTESTREAM_NATS_PORT", "0")
    monkeypatch.setattr(checks, "MIN_FREE_BYTES", 1)


def doctor(capsys):
    outcome = run_cli(capsys, "doctor", "--json")
    return outcome, {check["name"]: check for check in outcome.json()["checks"]}


def statuses(found, *names):
    return [found[name]["status"] for name in names]


def test_every_check_of_a_sound_system_passes(own_stack, capsys, monkeypatch, tmp_path):
    (tmp_path / "link").symlink_to(own_stack.home)
    monkeypatch.setenv("ATTESTREAM_HOME", str(tmp_path / "link"))
    outcome, found = doctor(capsys)
    assert (outcome.code, {check["status"] for check in found.values()}) == (0, {"ok"}), outcome.out
    assert {f"service {name}" for name in SERVICES} < found.keys()
    assert run_cli(capsys, "doctor").out.splitlines()[len(found) :] == ["", "No problem found."]
    assert str(own_stack.home) in own_stack.output()
    assert str(own_stack.home) not in own_stack.http.get("/readyz").text
    (own_stack.home / "content.key").unlink()
    outcome, found = doctor(capsys)
    assert (outcome.code, statuses(found, "master key")) == (1, ["problem"])


def test_a_named_2_10_works_and_is_called_unsupported(old_nats_server, tmp_path, capsys, monkeypatch):
    if old_nats_server is None:
        pytest.skip("nats-server 2.10 cannot be had here")
    with Stack(tmp_path, old_nats_server, flags=["--auth"]) as stack:
        monkeypatch.setenv("ATTESTREAM_HOME", str(stack.home))
        assert run_cli(capsys, "emit", input='{"type": "run.started", "subject": "run/r"}').code == 0
        _, found = doctor(capsys)
    assert [name for name, check in found.items() if check["status"] != "ok"] == ["version"]
    assert "2.10.27 is unsupported" in found["version"]["detail"]


@pytest.mark.parametrize(("variable", "code"), [("ATTESTREAM_NATS_URL", 1), ("ATTESTREAM_NATS_PORT", 3)])
def test_services_under_another_home_are_told_loudly(stack, capsys, monkeypatch, variable, code):
    monkeypatch.setenv(variable, stack.nats_url if code == 1 else str(urlsplit(stack.nats_url).port))
    outcome, found = doctor(capsys)
    assert (outcome.code, outcome.json()["ok"]) == (code, False)
    assert statuses(found, "same home", "syncing", "broker's disk") == ["problem", "unknown", "unknown"]
    assert "WARNING" in outcome.err
    assert f"export ATTESTREAM_HOME={stack.home}" in outcome.err


def test_without_a_broker_the_disk_and_the_spool_are_still_checked(capsys):
    spool = home_spool(Settings())
    items = [Item("x.a", "run/r", {}, f"e{number}", 0) for number in range(3)]
    spool.add("home", "acme", "owner", items, Encoder("test", mask=False, redact=None))
    outcome, found = doctor(capsys)
    assert outcome.code == 3
    assert statuses(found, "broker", "service ledger", "home's disk") == ["problem", "unknown", "ok"]
    assert (found["spool"]["status"], found["spool"]["detail"][-12:]) == ("problem", ": 3 for acme")
    spool.path.write_bytes(b"not a database" * 100)
    assert "cannot be read" in doctor(capsys)[1]["spool"]["detail"]


def test_a_home_that_is_ignored_is_a_problem(capsys, monkeypatch):
    monkeypatch.setenv("ATTESTREAM_HOME", "relative")
    assert statuses(doctor(capsys)[1], "home") == ["problem"]


async def test_an_unsafe_stream_and_an_absent_service_are_found(services):
    async def found():
        return {check.name: check for check in await examine(services.settings)}

    assert (await found())["stream ATTEST"].detail == "it does not exist"
    await services.start("ledger")
    streams = services.nats.jetstream()
    await streams.update_stream((await streams.stream_info("ATTEST")).config, max_msgs=5)
    seen = await found()
    assert "max_msgs is 5" in seen["stream ATTEST"].detail
    names = ("stream ATTEST", "service axes", "service ledger", "service gateway")
    assert [seen[name].status for name in names] == ["problem", "problem", "ok", "unknown"]


def test_the_verdicts():
    def stream(used):
        config = {"name": "ATTEST_UPLOADS", "subjects": ["attest.upload.>"], "storage": "memory"}
        info = {"config": config | {"discard": "new", "max_bytes": 100}, "state": {"bytes": used}}
        return checks.stream("ATTEST_UPLOADS", info, (2, 10, 27))

    sound = [
        checks.service("axes", Status(True, reached=10, target=14), due=10),
        checks.server_version((2, 14, 0)),
        checks.message_size(2**20),
        stream(89),
    ]
    unsound = [
        checks.service("axes", Status(True, reached=9, target=14), due=10),
        checks.service("axes", Status(True, reached=9, target=9, left_out=1), due=9),
        checks.server_version((2, 12, 9)),
        checks.message_size(2**19),
        checks.syncing((2, 9, 10), started_by_up=False),
        checks.disk("disk", Path("/"), 0),
        stream(90),
    ]
    assert {check.status for check in sound} == {"ok"}
    assert {(check.status, bool(check.remedy)) for check in unsound} == {("problem", True)}
    assert checks.shared_home(Path("/a"), {}, {"traces": "box:/data"}).status == "unknown"
