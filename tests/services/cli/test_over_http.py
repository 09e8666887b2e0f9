"""The command line with a gateway as its only address: a test of each family again, and what differs."""

from contextlib import closing

import pytest

from tests.client.front import Answer, Front
from tests.e2e import test_claims, test_erasure, test_replay
from tests.services.cli import (
    test_commands,
    test_profile_commands,
    test_proof,
    test_run_commands,
    test_saved_files,
)
from tests.support.broker import free_port

SAME = {
    test_commands: """
        test_emit_names_the_line_of_each_refusal_and_stores_the_rest
        test_json_is_what_the_route_gives
    """,
    test_run_commands: "runs test_continue_shows_what_was_inherited_and_leaves_the_parent_alone",
    test_profile_commands: "test_a_policy_change_is_recorded_and_shown_as_a_diff",
    test_proof: "test_evidence_holds_a_run_or_its_kin_and_nothing_unrelated",
    test_saved_files: "test_a_packed_trace_with_unix_times_is_the_same_run",
    test_claims: "test_a_proposal_is_shown_applied_and_rejected_by_command",
    test_erasure: "test_views_say_when_and_why",
    test_replay: "test_a_namespace_goes_to_a_file_byte_for_byte_and_can_go_on",
}
globals().update({name: getattr(module, name) for module, names in SAME.items() for name in names.split()})


@pytest.fixture
def cli(cli, stack, monkeypatch, tmp_path):
    monkeypatch.setenv("ATTESTREAM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ATTESTREAM_URL", stack.http_url)
    return cli


def test_the_log_is_the_same_by_either_way(cli, stack, monkeypatch):
    cli("emit", test_commands.EXAMPLE)
    commands = [("tail", "--no-follow"), ("export",), ("keys",), ("checkpoint",), ("chain", "verify")]
    over_http = [cli(*command) for command in commands]
    monkeypatch.delenv("ATTESTREAM_URL")
    monkeypatch.setenv("ATTESTREAM_NATS_URL", stack.nats_url)
    assert over_http == [cli(*command) for command in commands]
    assert [(each.code, bool(each.out)) for each in over_http] == [(0, True)] * 5


@pytest.mark.parametrize(
    "command",
    [
        ("backup", "-o", "archive"),
        ("restore", "archive"),
        ("serve", "ledger"),
        ("rebuild", "all"),
        ("keys", "--rotate"),
        ("epoch", "--reason", "A disk failed."),
        ("replay", "--to", "audit.replay"),
    ],
    ids=lambda command: command[0],
)
def test_what_needs_the_broker_says_so_and_does_not_fall_back_on_the_home(
    cli, stack, monkeypatch, tmp_path, command
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTESTREAM_HOME", str(stack.home))
    code, out, err = cli(*command)
    assert (code, out) == (2, "")
    assert command[0] in err.partition(" needs the broker itself")[0] != err


def test_a_gateway_that_is_away_exits_3_and_a_wrong_address_2(cli, monkeypatch):
    monkeypatch.setenv("ATTESTREAM_URL", url := f"http://127.0.0.1:{free_port()}")
    for command in (("runs",), ("emit", test_commands.EXAMPLE), ("doctor",)):
        code, out, err = cli(*command)
        assert (code, f"cannot reach the gateway at {url}" in out + err) == (3, True)
    monkeypatch.setenv("ATTESTREAM_URL", "http://ana:hunter2@127.0.0.1")
    code, _, err = cli("runs")
    assert (code, "no password" in err, "hunter2" in err) == (2, True, False)


def test_after_a_503_a_read_is_repeated_and_a_write_that_may_be_stored_is_not(cli, stack, monkeypatch):
    with closing(Front(stack)) as front:
        monkeypatch.setenv("ATTESTREAM_URL", front.url)
        busy, away = (Answer(status, {"Retry-After": "0"}) for status in (429, 503))
        front.answers = {"runs": [away, busy], "events": [busy, away]}
        assert [cli("runs").code, cli("emit", test_commands.EXAMPLE).code] == [0, 3]
        assert front.seen == ["runs"] * 3 + ["events"] * 2
