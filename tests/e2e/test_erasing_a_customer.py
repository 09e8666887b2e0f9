"""With default settings, and by every way in: all that a customer said goes, and nothing else does."""

import asyncio
import json
import os
from pathlib import Path

import nats
import pytest

from attestream import Ledger, verify_evidence
from attestream_services.gateway.app import openapi
from tests.support import spans, wait_until
from tests.support.api import Api, run_cli
from tests.support.erasure import digests_in, files_holding, opened_with_keys_left, private
from tests.support.history import started, step, stopped
from tests.support.markers import (
    MARK,
    Marks,
    marked_logs,
    marked_others,
    marked_spans,
    marked_tree,
    markers_in,
)
from tests.support.stack import Stack

CUSTOMER, GONE = {"customer": "c-9"}, f"{MARK}gone"
KILLS = 5
IDS = {"profile": "default", "axis": "risk_tolerance", "policy": "workflow_policy"}
IDS |= {"tracking": "inbox", "knowledge": "kb", "proposal": "p"}


@pytest.fixture
def stack(tmp_path, nats_server, monkeypatch):
    stack = Stack(tmp_path, nats_server)
    paths = filter(None, (str(Path(__file__).with_name("killing")), os.environ.get("PYTHONPATH")))
    stack.env |= {"PYTHONPATH": os.pathsep.join(paths), "KILLS": str(tmp_path / "kills")}
    monkeypatch.setenv("ATTESTREAM_HOME", str(stack.home))
    with stack:
        yield stack


def by_nats(stack, events):
    async def send():
        async with await nats.connect(stack.nats_url) as connection:
            return await connection.request("attest.append.default", json.dumps(events).encode(), 60)

    assert "error" not in asyncio.run(send()).data.decode()
    return events


def by_sdk():
    marks, said = Marks("gonesdk"), []

    def mark(field):
        said.append(getattr(marks, field))
        return said[-1]

    with Ledger(handle_sigterm=False, strict=True) as ledger:
        with ledger.run(mark("input"), id="sdk", task=mark("task"), labels=CUSTOMER, export=True) as run:
            with (
                pytest.raises(KeyError),
                ledger.run(mark("input"), id="sdkchild") as child,
                child.tool("grep", input=mark("input")),
            ):
                raise KeyError(mark("error"))
            with run.model("small", input=mark("input")) as call:
                call.output = mark("output")
            run.finish(mark("summary"))
        with ledger.continue_run(run, mark("input"), id="sdknext") as again:
            again.finish(mark("summary"))
    return said


def by_import(stack, cli, folder):
    """The namespace that the file is written in has the same customer, and is erased too."""
    marks = Marks("goneimport")
    events = [
        started("old", input=marks.input, labels=CUSTOMER),
        step("old", kind="tool", output=marks.output),
    ]
    Api(stack, "source").record(*events, stop := stopped("old", summary=marks.summary))
    assert cli("trace", "old", "--namespace", "source", "-o", folder / "old.trace.md").code == 0
    assert cli("import", folder / "old.trace.md").code == 0
    return [*events, stop]


def record_everything(stack, api, cli, folder):
    """Gives all that was sent."""
    marks = Marks("gonelarge")
    attached = [
        step("gonehttp", output=f"{marks.large} " * 9000),
        private(step("gonehttp", input=marks.private), "input"),
    ]
    api.record(*(over_http := [*marked_tree("gonehttp", labels=CUSTOMER), *attached]))
    trace = spans.request(*marked_spans("gonespan", {"attestream.label.customer": "c-9"}))
    assert stack.http.post("/v1/traces", json=trace).json() == {}
    logs = spans.logs_request(*marked_logs("gonelog"))
    assert stack.http.post("/v1/logs", json=logs).json() == {}
    over_nats = by_nats(
        stack,
        [*marked_tree("gonenats", labels=CUSTOMER), *marked_others("goneother", "default", "gonenatschild")],
    )
    return [over_http, over_nats, trace, logs, by_sdk(), by_import(stack, cli, folder)]


def answers(api, cli):
    """Of every route that reads, for every run and attachment, and of the commands that print content."""
    runs = [run["id"] for run in api.read("/runs")["runs"]]
    digests = digests_in(api.get("/log").content.splitlines())
    found = [api.get("/log", **{name: True}).text for name in ("content", "disclosed")]
    for path, operations in openapi()["paths"].items():
        path = path.removeprefix("/api/v1/{namespace}")
        if "get" in operations and not path.startswith(("/live", "/notices", "/chains")):
            names = (
                [{"run": run} for run in runs] if "{run}" in path else [{"digest": each} for each in digests]
            )
            for each in {path.format_map(_Known(IDS | name)) for name in names}:
                found.append(api.get(each, **({"wait": 0} if "cancellation" in each else {})).text)
    commands = [("replay", "--json"), ("tail", "--no-follow", "-n", 999, "--json"), ("digest",)]
    commands += [("export", "--format", "prov-json"), ("export", "--label", "customer=c-9")]
    commands += [
        ("view", "gonehttp", "--surface", "timeline"),
        ("replay", "gonehttp", "--until", 9, "--json"),
    ]
    commands += [("evidence", "gonehttp", "--tree", "--attachments")]
    return markers_in("".join(found) + "".join(cli(*command).out for command in commands))


def is_recorded(outcome):
    return outcome.code == 0 or "the erasure is recorded" in outcome.err


class _Known(dict):
    def __missing__(self, _):
        return "none"


def test_a_customers_words_go_from_every_answer_file_and_key_through_kills_and_a_rebuild(
    stack, tmp_path, capsys
):
    def cli(*arguments):
        return run_cli(capsys, *arguments)

    api = Api(stack, "default")
    api.record(*(others := marked_tree("kept", labels={"customer": "c-1"})))
    sent, kept = markers_in(record_everything(stack, api, cli, tmp_path)), markers_in(others)
    log = api.get("/log").content

    def opened():
        return markers_in(
            opened_with_keys_left(
                stack.home / "broker", stack.home / "content.key", digests_in(log.splitlines())
            )
        )

    def found(marker):
        return api.read("/runs", q=marker)["total"]

    answer = min(each for each in sent if "sdksummary" in each)
    assert answers(api, cli) == opened() == sent | kept
    assert found(answer)
    assert {path.parts[0] for path in files_holding(stack.home, GONE)} == {"projections", "traces"}
    for command in (("checkpoint",), ("keys",), ("evidence", "gonehttp", "--tree", "--attachments")):
        assert cli(*command, "-o", tmp_path / command[0]).code == 0

    (tmp_path / "kills").mkdir()
    erase = ("erase", "--reason", "Request 114", "--yes")
    first = cli(*erase, "--label", "customer=c-9")
    assert first.code == 3, "the projectors were killed, so nothing is confirmed"
    stack.kill("ledger")
    stack.kill("broker")
    if not is_recorded(first):  # a kill came between two chains, and the ledger could not look for holds
        wait_until(lambda: is_recorded(cli(*erase, "--label", "customer=c-9")), 120)
    wait_until(lambda: len(list((tmp_path / "kills").iterdir())) == KILLS, 120)
    wait_until(lambda: cli(*erase, "--label", "customer=c-9").code == 0, 120)
    assert cli(*erase, "--label", "customer=c-9", "--namespace", "source").code == 0
    for chain in ("tracking/inbox", "profile/default", "settings/namespace", "hold/h", "notes/n"):
        assert cli(*erase, "--chain", chain).code == 0

    def check():
        assert files_holding(stack.home, GONE) == []
        assert answers(api, cli) == opened() == kept
        assert (found(answer), found(min(each for each in kept if "output" in each))) == (0, 1)

    stack.wait_ready()
    check()
    stack.stop()
    stack.start()
    assert cli("rebuild", "all").code == 0
    check()
    assert api.get("/log").content.startswith(log)
    assert len(verify_evidence(tmp_path / "evidence", tmp_path / "keys").runs) == 3
    assert cli("chain", "verify", "--attachments", "--checkpoint", tmp_path / "checkpoint").code == 0
