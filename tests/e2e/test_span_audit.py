"""Runs that are made from spans, through the commands that were written for ordinary runs."""

import json

import pytest

from tests.support.erasure import files_holding
from tests.support.history import configured, spawned_by, started
from tests.support.spans import ERROR, OK, TRACE, agent, chat, request, run_id, tool

PLANNER, HELPER = run_id(1), run_id(3)


def send(stack, api, *spans):
    headers = {"Attestream-Namespace": api.namespace}
    response = stack.http.post("/v1/traces", json=request(*spans), headers=headers)
    assert (response.status_code, response.json()) == (200, {})


@pytest.fixture
def prompt(namespace):
    return f"marker-{namespace}"


@pytest.fixture
def trace(stack, api, prompt):
    """A planner that calls a tool and a helper, whose call of a blocked model fails it."""
    api.record(configured(private_fields=["input", "output"], blocked_models=["small"]))
    said = {"input.value": prompt, "output.value": prompt, "own.attribute": prompt}
    helper = agent(3, 1, "helper", said, status=ERROR | {"message": prompt})
    send(stack, api, tool(2, 1), chat(4, 3, 7, said), helper, agent(1, attributes=said, status=OK))


def verified(cli, folder, run, *options):
    assert cli("evidence", run, "-o", folder / "evidence.json", *options).code == 0
    return cli("verify", folder / "evidence.json", "--key", cli("keys").out.split()[0], "--json").json()


def test_evidence_proves_the_outcome_and_the_flags_that_the_ledger_shows(api, cli, trace, tmp_path):
    api.record(started("sdk", parent=spawned_by(HELPER)))
    proven = verified(cli, tmp_path, PLANNER, "--tree")["runs"]
    assert [(run["id"], run["subject"], run["entries"], run["flags"]) for run in proven] == [
        (PLANNER, f"otel/{TRACE}", 4, []),
        (HELPER, f"otel/{TRACE}", 4, ["model_blocked"]),
        ("sdk", "run/sdk", 1, []),
    ]
    assert [run["outcome"]["stop_reason"] for run in proven[:2]] == ["completed", "error"]
    for run in proven[:2]:
        assert run["outcome"].items() <= api.read(f"/runs/{run['id']}").items()


def test_replay_export_and_the_timeline_read_the_traces_chain(api, cli, trace):
    lines = api.get(f"/chains/otel/{TRACE}").text
    assert cli("replay", HELPER, "--json").out == cli("export", "--role", "helper").out == lines
    assert cli("replay", HELPER, "--until", 3, "--json").json()["stop_reason"] == "error"
    timeline = cli("view", PLANNER, "--surface", "timeline", "--json").json()["items"]
    assert [item["event"] for item in timeline] == ["run.started", "tool completed", "run.stopped"]


def test_commands_speak_of_spans_where_a_run_has_no_entries_of_its_own(cli, trace):
    early = cli("replay", PLANNER, "--until", 1)
    assert 'otel.span  {"name":"span 2",' in early.out
    assert "had not yet sent its own span" in early.err
    assert "[run_read_only]" in cli("cancel", PLANNER, "--force").err


def test_erasing_a_run_erases_its_trace_and_evidence_still_verifies(stack, api, cli, trace, prompt, tmp_path):
    before = verified(cli, tmp_path, HELPER, "--attachments")
    assert prompt in (tmp_path / "evidence.json").read_text()
    assert prompt not in api.get("/log", content=True).text

    erased = cli("erase", HELPER, "--reason", "Request 114", "--yes")
    assert f"Of the same OpenTelemetry trace, and so erased too: {PLANNER}." in erased.out

    assert "[erased " in cli("view", PLANNER).out
    assert cli("verify", tmp_path / "evidence.json", "--key", before["key"]).code == 0
    after = verified(cli, tmp_path, HELPER, "--attachments")
    assert after["runs"][0]["outcome"] == before["runs"][0]["outcome"]
    digests = {*before["attachments"], *before["attachments_left_out"]}  # the planner's were left out
    assert (after["runs"][0]["entries"], set(after["attachments_erased"])) == (5, digests)
    audit = cli("chain", "verify", "--attachments", "--json").json()
    assert (audit["intact"], audit["attachments"]["absent"]) == (
        True,
        len(digests),
    )
    assert files_holding(stack.home, prompt) == []


def test_a_span_with_a_secret_is_the_same_span_over_http_and_from_a_file(stack, api, cli, tmp_path):
    # The long name is cut in the middle of its mask, which a second masking would complete.
    name = "x" * 987 + " password=hunter2hunter2"
    spans = [chat(1, attributes={"input.value": "password=hunter2hunter2"}), chat(2, 1, name=name)]
    send(stack, api, *spans)
    imported = cli("import", "-", "--json", input=json.dumps(request(*spans)))
    assert (imported.code, imported.json()["files"][0]["status"]) == (0, "unchanged")
    assert "hunter2" not in api.get("/log", content=True).text
