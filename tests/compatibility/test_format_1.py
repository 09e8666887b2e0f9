"""What the first release stored. The files in `format-1` never change."""

import json
import shutil
from pathlib import Path

import pytest

from attestream import verify_evidence
from tests.compatibility import within
from tests.support.api import Api, verified
from tests.support.erasure import files_holding
from tests.support.history import step
from tests.support.stack import Stack
from tests.support.waiting import wait_until

STORED = Path(__file__).with_name("format-1")
LINES = (STORED / "log.jsonl").read_bytes()
ANSWERS = json.loads((STORED / "answers.json").read_bytes())


@pytest.fixture(scope="module")
def restored(tmp_path_factory, nats_server):
    stack = Stack(tmp_path_factory.mktemp("format-1"), nats_server)
    outcome = stack.cli("restore", STORED / "ledger.backup")
    assert outcome.returncode == 0, outcome.stderr
    with stack:
        yield stack


def test_the_archive_has_an_entry_of_each_of_the_formats_types():
    assert len({entry["type"] for entry in verified(LINES.splitlines()).values()}) == 20


def test_the_evidence_verifies():
    proven = verify_evidence(STORED / "evidence.json", STORED / "keys.txt")
    assert [(run.id, run.outcome.stop_reason) for run in proven.runs] == [("kept", "user_cancelled")]


def test_the_backup_gives_the_same_lines_and_answers(restored):
    api = Api(restored, "default")
    assert api.get("/log").content.startswith(LINES)
    for path, answer in ANSWERS.items():
        assert within(answer, api.read(path)) == answer, path
    assert api.read("/runs/kept/steps")["steps"][0]["output"] == "a private value"


def test_the_log_extends_the_checkpoint(restored):
    outcome = restored.cli("chain", "verify", "--attachments", "--checkpoint", STORED / "checkpoint.txt")
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


def test_the_trace_file_imports(restored):
    assert restored.cli("import", STORED / "kept.trace.md", "--namespace", "imported").returncode == 0
    (run,) = Api(restored, "imported").read("/runs")["runs"]
    assert (run["id"], run["stop_reason"], run["step_count"]) == ("kept", "user_cancelled", 1)


def test_the_spool_is_sent(restored):
    shutil.copytree(STORED / "spool", restored.home / "spool.new")
    (restored.home / "spool.new").rename(restored.home / "spool")
    api = Api(restored, "spooled")
    wait_until(lambda: api.get("/runs/spooled").json().get("stop_reason") == "completed")


def test_its_inline_content_leaves_every_view_and_file_and_stays_in_the_log(tmp_path, nats_server):
    stack = Stack(tmp_path, nats_server)
    assert stack.cli("restore", STORED / "ledger.backup").returncode == 0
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
        assert api.get("/log").content.startswith(LINES)
        assert api.read("/runs/triage")["stop_reason"] == "awaiting_input"
