"""What each format stored. The files in `format-1` and `format-2` never change."""

import json
import shutil
from pathlib import Path

import pytest

from attestream import verify_bundle, verify_evidence
from tests.compatibility import within
from tests.compatibility.record import MARKED, answer_to
from tests.support.api import Api, verified
from tests.support.erasure import files_holding, opened_with_keys_left
from tests.support.history import step
from tests.support.markers import markers_in
from tests.support.stack import Stack
from tests.support.waiting import wait_until

FORMAT_1, FORMAT_2 = (Path(__file__).with_name(f"format-{number}") for number in (1, 2))
TYPES = {FORMAT_1: 20, FORMAT_2: 30}


@pytest.fixture(scope="module", params=TYPES, ids=lambda folder: folder.name)
def stored(request):
    return request.param


@pytest.fixture(scope="module")
def restored(stored, tmp_path_factory, nats_server):
    stack = Stack(tmp_path_factory.mktemp(stored.name), nats_server)
    outcome = stack.cli("restore", stored / "ledger.backup")
    assert outcome.returncode == 0, outcome.stderr
    with stack:
        yield stack


def test_the_archive_has_an_entry_of_each_of_the_formats_types(stored):
    entries = verified((stored / "log.jsonl").read_bytes().splitlines()).values()
    assert len({entry["type"] for entry in entries}) == TYPES[stored]


def test_the_evidence_verifies(stored):
    proven = verify_evidence(stored / "evidence.json", stored / "keys.txt")
    assert [(run.id, run.outcome.stop_reason) for run in proven.runs] == [("kept", "user_cancelled")]


def test_the_backup_gives_the_same_lines_and_answers(stored, restored):
    api = Api(restored, "default")
    assert api.get("/log").content.startswith((stored / "log.jsonl").read_bytes())
    for path, answer in json.loads((stored / "answers.json").read_bytes()).items():
        assert within(answer, answer_to(api, path)) == answer, path
    assert api.read("/runs/kept/steps")["steps"][0]["output"] == "a private value"


def test_the_log_extends_the_checkpoint(stored, restored):
    outcome = restored.cli("chain", "verify", "--attachments", "--checkpoint", stored / "checkpoint.txt")
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


def test_the_trace_file_imports(stored, restored):
    assert restored.cli("import", stored / "kept.trace.md", "--namespace", "imported").returncode == 0
    (run,) = Api(restored, "imported").read("/runs")["runs"]
    assert (run["id"], run["stop_reason"], run["step_count"]) == ("kept", "user_cancelled", 1)


def test_the_spool_is_sent(stored, restored):
    shutil.copytree(stored / "spool", restored.home / "spool.new")
    (restored.home / "spool.new").rename(restored.home / "spool")
    api = Api(restored, "spooled")
    wait_until(lambda: api.get("/runs/spooled").json().get("stop_reason") == "completed")


def test_claimed_evidence_of_format_2_is_whole():
    policy, runs = FORMAT_2 / "policy.txt", []
    bundle = verify_bundle(FORMAT_2 / "bundle.jsonl", policy=policy, on_run=runs.append)
    tree = verify_evidence(FORMAT_2 / "claimed.json", policy=policy)
    assert (bundle.completeness, tree.completeness) == ("checked", "checked")
    assert {run.id for run in runs} == {run.id for run in tree.runs} == {"refund", "chat"}


def test_content_of_format_2_opens_with_its_keys_apart_and_can_still_be_erased(tmp_path, nats_server):
    stack, text = Stack(tmp_path, nats_server), (FORMAT_2 / "marked.jsonl").read_text()
    outcome = stack.cli("restore", FORMAT_2 / "keyless.backup", "--keys", FORMAT_2 / "keyless.keys")
    assert outcome.returncode == 0, outcome.stderr

    def opened():
        return markers_in(opened_with_keys_left(stack.home / "broker", stack.home / "content.key"))

    with stack:
        then = list(map(json.loads, text.splitlines()))
        now = list(map(json.loads, Api(stack, MARKED).get("/log", content=True).text.splitlines()))
        assert (within(then, now[: len(then)]), opened()) == (then, markers_in(text))
        assert (
            stack.cli("erase", "m", "--namespace", MARKED, "--reason", "Request 114", "--yes").returncode == 0
        )
        stays = [entry for entry in then if not entry["subject"].startswith(("run/", "knowledge/"))]
        assert set() < opened() == markers_in(stays) < markers_in(text)


def test_inline_content_of_format_1_leaves_every_view_and_file_and_stays_in_the_log(tmp_path, nats_server):
    stack = Stack(tmp_path, nats_server)
    assert stack.cli("restore", FORMAT_1 / "ledger.backup").returncode == 0
    with stack:
        api = Api(stack, "default")
        said = api.read("/runs/triage")["summary"]
        api.record(step("triage", output="said in format 2"))
        assert api.read("/runs/triage/steps")["steps"][-1]["output"] == "said in format 2"
        outcome = stack.cli("erase", "triage", "--reason", "Request 114", "--yes")
        assert (outcome.returncode, "stays in the log (run.started: " in outcome.stderr) == (1, True)
        paths = [
            f"/runs/{run}{view}"
            for run in ("triage", "follow-up")
            for view in ("", "/steps", "/trace", "/messages")
        ]
        shown = [api.get(path, after="latest").text for path in paths]
        commands = [
            ("view", "triage", "--surface", "timeline"),
            ("replay", "triage", "--until", 99, "--json"),
        ]
        shown += [stack.cli(*command).stdout for command in commands]
        assert [each for each in shown if said in each or "said in format 2" in each] == []
        assert {path.parts[0] for path in files_holding(stack.home, said)} == {"broker"}
        assert api.get("/log").content.startswith((FORMAT_1 / "log.jsonl").read_bytes())
        assert api.read("/runs/triage")["stop_reason"] == "awaiting_input"
