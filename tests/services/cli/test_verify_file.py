"""`chain verify --file`: an audit of saved lines, by someone who cannot reach the ledger."""

import gzip

import pytest

from attestream.transport.client import Client
from attestream_services.formats import saved
from tests.support.history import axis_changed, started, step, stopped


@pytest.fixture
def verify(api, cli, tmp_path, monkeypatch):
    """Checks some content against a checkpoint of `verify.log`, which `verify.longer` extends by a line."""
    private = step("r", output="40 euros") | {"private": ["output"]}
    api.record(*(axis_changed("careful", new_value=str(number)) for number in range(40)))
    api.record(started("r", profile="careful"), private, stopped("r"))
    cli("keys", "-o", tmp_path / "keys")
    cli("checkpoint", "-o", tmp_path / "kept")

    def check(content, *flags):
        (tmp_path / "log").write_bytes(content)
        trust = "--key", tmp_path / "keys", "--checkpoint", tmp_path / "kept"
        return cli(
            "chain",
            "verify",
            *(flags if "--file" in flags else ("--file", tmp_path / "log", *flags)),
            *trust,
            input=content.decode(errors="replace"),
        )

    check.log = api.get("/log").content
    api.record(started("later"))
    check.longer = api.get("/log").content
    monkeypatch.delenv("ATTESTREAM_NAMESPACE")
    monkeypatch.setattr(Client, "__init__", None)
    monkeypatch.setattr("attestream_services.ops.audit.MAX_HELD_ITEMS", 1)
    monkeypatch.setattr(saved, "_PAGE_BYTES", 2000)
    return check


def test_a_saved_log_is_checked_offline_and_its_unsigned_lines_are_named(verify):
    for content in (verify.log, verify.log[:-1], gzip.compress(verify.log)):
        found = verify(content, "--json").json()
        assert (found["intact"], found["entries"], found["pins"], found["unsigned"]) == (True, 43, 2, 0)
        assert ([each["size"] for each in found["extends"]], found["attachments"]["unread"]) == ([43], 1)
    code, out, _ = verify(verify.longer, "--file", "-")
    assert (code, out.splitlines()[-1]) == (0, "INTACT: 44 entries in 3 chains.")
    assert "No checkpoint covers the last 1 line." in out


def test_an_edited_or_shortened_file_is_broken(verify):
    lines = verify.log.splitlines(keepends=True)

    def edited(at):
        return b"".join(
            [*lines[:at], lines[at].replace(b"risk_tolerance", b"testing_rigor"), *lines[at + 1 :]]
        )

    for content, cause in (
        (edited(39), "pins entry 40 of 'profile/careful', which has been changed"),
        (edited(7), "the prev of entry 9 is not the hash"),
        (b"".join(lines[:-1]), "the log is shorter"),
        (b"".join(lines[:-1]) + lines[-1].replace(b"completed", b"error"), "the log was rewritten"),
        (b"", "the log is shorter"),
    ):
        code, out, _ = verify(content)
        assert (code, cause in out) == (1, True), out
    assert "cannot be accepted" in verify(verify.log, "--namespace", "other").out


def test_a_filtered_export_is_partial_unless_its_own_links_are_broken(verify):
    export = verify.log.splitlines(keepends=True)[40:]
    code, out, _ = verify(b"".join(export))
    assert (code, out.splitlines()[-1][:30]) == (1, "PARTIAL: 3 entries in 1 chain,")
    assert "Not checked: the signed root, where each chain ends, and 2 pins of other chains" in out
    found = verify(b"".join(export), "--json").json()
    assert (found["partial"], found["intact"], found["breaks"], found["pins"]) == (True, False, [], 0)
    out = verify(export[0] + export[2]).out
    assert ("entry 3 stands where entry 2 should" in out, "BROKEN" in out) == (True, True)


def test_wrong_usage_names_its_cause(verify, cli):
    for outcome, cause in (
        (cli("chain", "verify", "--file", "log"), "needs --checkpoint and --key"),
        (verify(verify.log, "--attachments"), "holds no attachments"),
        (verify(b"", "--file", "absent.jsonl"), "cannot read absent.jsonl: No such file"),
        (verify(gzip.compress(verify.log)[:-20]), "Compressed file ended"),
    ):
        assert (outcome.code, cause in outcome.err) == (2, True), outcome
