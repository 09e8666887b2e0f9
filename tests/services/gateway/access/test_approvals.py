"""A refund from end to end under `--auth`, and what the ledger makes of producers without the SDK."""

import json
import signal
import subprocess
import sys

import pytest

from attestream_contracts.limits import MAX_INLINE_FIELD_BYTES
from tests.support import REPOSITORY
from tests.support.approvals import ARGUMENTS, cheats, decided, refunded, requested
from tests.support.approvals import guarded as started
from tests.support.docs import page
from tests.support.history import event, stopped
from tests.support.receiver import Receiver
from tests.support.waiting import wait_until

EXAMPLE = REPOSITORY / "examples/refund.py"


@pytest.fixture
def verified(cli, tmp_path):
    def verify(run, *flags):
        file, keys = tmp_path / "evidence.json", tmp_path / "keys.txt"
        keys.write_text(cli("keys").out)
        assert cli("evidence", run, "-o", file, *flags).code == 0
        outcome = cli("verify", file, "--key", keys)
        assert outcome.code == 0, outcome
        return outcome.out

    return verify


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_a_refund_outlives_its_process_and_is_made_once(guarded, bearer, cli, verified, monkeypatch, ending):
    agent, operator = bearer("producer"), bearer("operator")
    env = guarded.env | {"ATTESTREAM_URL": guarded.http_url, "ATTESTREAM_TOKEN": agent.text}
    env |= {"ATTESTREAM_NAMESPACE": agent.namespace}
    assert f"\n{EXAMPLE.read_text()}```" in page("docs/approvals.md")
    with Receiver() as receiver:
        hook = cli("webhook", "add", receiver.url, "--on", "approval", "--json").json()
        with subprocess.Popen([sys.executable, EXAMPLE], env=env, stdout=subprocess.PIPE) as first:
            try:
                wait_until(lambda: receiver.messages(hook["secret"]))
            finally:
                first.send_signal(ending)
            assert first.stdout.read() == b""
        announced = receiver.messages(hook["secret"])[0]
        assert cli("webhook", "remove", hook["id"]).code == 0
    assert (announced["type"], "A1" in json.dumps(announced)) == ("approval.waiting", False)
    run, id = announced["data"]["run"], announced["data"]["approval_id"]
    assert operator.read(f"runs/{run}")["state"] == "waiting"
    assert agent.post(decided(run, id)).status_code == 403

    with monkeypatch.context() as patch:
        for name, value in {"URL": guarded.http_url, "TOKEN": operator.text, "RECORDER": "ada"}.items():
            patch.setenv(f"ATTESTREAM_{name}", value)
        assert f'{run}  {id}  refund {{"order":"A1","amount":40}}' in cli("approvals").out
        assert [cli("approve", run, id).code for _ in range(2)] == [0, 0]
        assert f"approved by 'ada' (authid {operator.id})" in cli("reject", run, id).err

    later = [subprocess.run([sys.executable, EXAMPLE, run], env=env, capture_output=True) for _ in range(2)]
    assert [each.stdout for each in later] == [b"refunded 40 on A1\n", b""], later
    done = operator.read(f"runs/{run}")
    assert (done["completion_claim"], done["trace_status"], done["flags"]) == (
        "complete",
        "trace-supported",
        [],
    )
    assert f"""refund {{"order":"A1","amount":40}}, approved by 'ada' (authid {operator.id})""" in verified(
        run
    )


def test_each_way_to_cheat_is_flagged_and_evidence_shows_it_after_erasure(bearer, cli, verified):
    operator, wordings = bearer("operator"), ("with no", "after a rejection", "with other", "already used")
    operator.record(started("root"))
    for way in cheats():
        start = event("run.started", f"run/{way}", {"parent": {"run": "root", "relation": "spawned"}})
        operator.record(start, *cheats(way)[way], stopped(way, claim="complete"))
        operator.record(event("content.erased", f"run/{way}", {"reason": "asked to"}))
        run, steps = operator.read(f"runs/{way}"), operator.read(f"runs/{way}/steps")["steps"]
        assert (run["completion_claim"], run["trace_status"]) == ("partial", "trace-conflicted")
        assert (steps[-1]["flags"], steps[-1]["approval_fault"]) == (["unapproved_tool"], way)
    shown = verified("root", "--tree")
    unapproved = [line for line in shown.splitlines() if "UNAPPROVED" in line]
    assert [sum(words in line for line in unapproved) for words in wordings] == [1] * 4
    assert f"refund (arguments erased), approved by 'ada' (authid {operator.id})" in shown
    assert "A1" not in shown + operator.get("approvals", decided=True).text


@pytest.mark.parametrize("private", [[], ["input"]])
def test_private_and_large_arguments_are_compared_too(bearer, private):
    operator, arguments = bearer("operator"), ARGUMENTS | {"letter": "x" * MAX_INLINE_FIELD_BYTES}
    operator.record(started(), requested(input=arguments) | {"private": private})
    assert operator.read("approvals")["approvals"][0]["input"] == arguments
    calls = (refunded(input=each) | {"private": private} for each in (arguments | {"amount": 1}, arguments))
    assert [each.get("flags") for each in operator.record(decided(), *calls)] == [
        None,
        ["unapproved_tool"],
        None,
    ]


def test_a_waiting_run_outlasts_its_lease_and_its_request_expires(bearer):
    agent, reader = bearer("producer"), bearer("reader")
    agent.record(started(lease_s=0.1), requested(timeout_s=1))
    wait_until(lambda: reader.read("runs/r")["state"] == "lost")
    entries = [json.loads(line) for line in reader.get("chains/run/r").text.splitlines()]
    assert [each["type"] for each in entries[2:]] == ["run.approval_decided", "run.lost"]
    [approval] = agent.get("approvals", run="r", decided=True, after="latest").json()["approvals"]
    assert (approval["state"], approval["decision"]["expired"]) == ("rejected", True)
    assert bearer("producer").get("approvals", run="r", decided=True).json()["approvals"] == []
    assert agent.get("approvals").status_code == 403


def test_the_pages_events_are_an_approved_call(bearer):
    operator, lines = bearer("operator"), page("docs/approvals.md").splitlines()
    operator.record(*(json.loads(line) for line in lines if line.startswith('{"type"')))
    assert (operator.read("runs/r2")["step_count"], operator.read("runs/r2")["flags"]) == (1, [])
