"""Every reader says of an entry of a newer format that it is one, and none takes it for absent."""

import asyncio
import json
import subprocess

import pytest

from attestream import NotProven, verify_evidence
from attestream_contracts.api.queries import LATEST, GetManifest, GetRun
from attestream_contracts.log.entry import entry_hash
from tests.contracts.test_evidence import LOG, NOTARY, evidence
from tests.support.api import run_cli
from tests.support.history import started, step
from tests.support.stack import ATTESTREAM

SAID = "the newer format 3, and this version knows 2; upgrade attestream"


async def test_the_services_and_the_commands(services, capsys, caplog, monkeypatch, tmp_path, nats_server):
    def cli(*args):
        return asyncio.to_thread(run_cli, capsys, *args)

    await services.start("ledger", "lineage", "notary")
    await services.record(started("r"))
    (first,) = await services.lines()
    newer = {"format": 3, "subject": "run/r", "seq": 2, "prev": entry_hash(first), "body": "of another shape"}
    await services.nats.jetstream().publish("attest.log.default.run.r", json.dumps(newer).encode() + b"\n")

    refused, stored = await services.append(step("r"), started("other"))
    assert (refused.error.code, refused.error.retryable, stored.seq) == ("newer_format", True, 1)
    assert SAID in refused.error.message

    await services.client.ask("default", GetRun(run="r", after=LATEST))
    assert (await services.client.admin("lineage")).left_out == 1
    manifest = (await services.client.ask("default", GetManifest(run="r"))).manifest
    assert '"length":2' in manifest
    for reader in ("lineage", "the notary"):
        assert any(each.startswith(reader) and SAID in each for each in caplog.messages)

    monkeypatch.setenv("ATTESTREAM_NATS_URL", services.settings.nats_url)
    monkeypatch.setenv("ATTESTREAM_CONTENT_KEY", str(services.settings.home / "content.key"))
    monkeypatch.setenv("ATTESTREAM_NATS_SERVER", str(nats_server))
    monkeypatch.setenv("ATTESTREAM_HOME", str(services.settings.home))  # a backup needs its master key
    for command in (("chain", "verify"), ("evidence", "r")):
        code, out, err = await cli(*command)
        assert (code, SAID in out + err) == (1, True), out + err
    for command, code in ((("backup", "-o"), 1), (("restore",), 0)):  # these need a main thread
        arguments = [*ATTESTREAM, *command, tmp_path / "the.backup"]
        done = await asyncio.to_thread(subprocess.run, arguments, capture_output=True, text=True)
        assert (done.returncode, "1 entry has a newer format" in done.stderr) == (code, True), done.stderr
        monkeypatch.delenv("ATTESTREAM_NATS_URL", raising=False)
        monkeypatch.setenv("ATTESTREAM_HOME", str(tmp_path / "restored"))


def test_the_offline_verifier():
    log = [*LOG[:-1], LOG[-1].replace(b'"format":2', b'"format":3')]
    with pytest.raises(NotProven, match=SAID):
        verify_evidence(json.dumps(evidence(["other"], log)).encode(), str(NOTARY.key))
