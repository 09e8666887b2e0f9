"""The role `monitor`, and the command that uses it, as an auditor would."""

import json
import subprocess
from base64 import b64decode

import httpx
import pytest

from attestream_contracts.api.access import Caller
from attestream_contracts.api.monitor_reads import shown_lines
from attestream_contracts.api.producer_reads import as_asked_by
from attestream_contracts.api.queries import AddCosignature
from attestream_contracts.errors import Refused
from attestream_contracts.proof.checkpoint import Signer, key_name
from attestream_contracts.proof.cosignature import AddCheckpoint
from attestream_contracts.proof.policy import open_witnessed, read_policy
from tests.support.history import event, started, step, stopped
from tests.support.stack import ATTESTREAM
from tests.support.waiting import wait_until

SECRET = "Ada Lovelace"


def test_a_monitor_reads_the_whole_log_and_none_of_its_content(bearer):
    operator, monitor = bearer("operator"), bearer("monitor")
    operator.record(
        started("r", input=SECRET, own=SECRET),
        step("r", output=SECRET * 10_000),
        event("run.cancel_requested", "run/r", {"reason": SECRET}),
        stopped("r", "error", error=SECRET, summary=SECRET),
    )
    assert SECRET in operator.get("log", content="true").text
    stored = operator.get("log").content
    assert SECRET.encode() not in stored
    ways = [
        monitor.get("log"),
        monitor.get("chains/run/r"),
        monitor.request("POST", "queries/lines", json={}),
    ]
    assert [each.content for each in ways] == [stored] * 3
    for option in ("content", "disclosed"):
        ways = [monitor.get(path, **{option: "true"}) for path in ("log", "chains/run/r")]
        ways.append(monitor.request("POST", "queries/lines", json={option: True}))
        assert [each.status_code for each in ways] == [403] * 3


@pytest.mark.parametrize("line", [b'{"format":1,"data":{"format":2}}', b"Ada", b'{"data":"Ada"}'])
def test_a_monitor_is_refused_a_page_with_a_line_that_may_hold_content(line):
    page = b'{"format":2}\n' + line + b"\n"
    assert shown_lines(Caller("reader", "r"), page) == page
    with pytest.raises(Refused, match="use a reader's token"):
        shown_lines(Caller("monitor", "m"), page)


def test_a_reader_on_the_broker_enrols_no_monitor():
    with pytest.raises(Refused, match="use the role monitor"):
        as_asked_by(Caller("reader", "r"), AddCosignature(offer=1, key="", cosignature=""))


def test_one_command_gives_a_witness_and_a_fork_ends_it_with_proof(guarded, bearer, cli, namespace, tmp_path):
    own = {"HOME": tmp_path, "URL": guarded.http_url, "TOKEN": bearer("monitor").text, "NAMESPACE": namespace}
    env = guarded.env | {f"ATTESTREAM_{name}": str(value) for name, value in own.items()}
    command = [*ATTESTREAM, "monitor", "--listen", "0", "--json"]
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as monitor:
        try:
            line = next(each for each in monitor.stderr if each.startswith("monitor "))
            wait_until(lambda: bearer("reader").read("witnesses")["witnesses"])
            bearer("producer").record(started("r", input=SECRET), stopped("r"))
            policy, note = read_policy(cli("witness", "policy").out), cli("witness", "checkpoint").out
            signed = open_witnessed(note, policy, for_claims=True).checkpoint
            assert (signed.size, str(policy.keys[0])) == (2, line.split()[2])

            seed = b64decode(json.loads((guarded.home / "notary/keys.json").read_text())["signing_key"])
            fork = Signer(key_name(signed.ledger), seed).sign(signed._replace(root=bytes(32)).text)
            url = f"{line.split()[3]}/add-checkpoint"
            assert (
                httpx.post(url, content=str(AddCheckpoint(2, [], fork)), trust_env=False).status_code == 422
            )
            alarm = json.loads(monitor.stdout.read())
            assert monitor.wait() == 1
        finally:
            monitor.kill()
    checked = cli("monitor", "check", alarm["proof"], "--key", policy.logs[0])
    assert (checked.code, checked.out) == (0, f"MISCONDUCT PROVEN: {alarm['cause']}.\n")
    assert cli("monitor", "check", alarm["proof"], "--key", Signer("another", bytes(32)).key).code == 1
