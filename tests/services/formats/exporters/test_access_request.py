"""`export --label`: all that is held on one customer, and nothing of another."""

import json
import re

import pytest

from attestream_services.formats.exporters import opened
from tests.support import claims, spans
from tests.support.api import verified
from tests.support.erasure import private
from tests.support.history import cancel_requested, event, spawned_by, started, step, stopped

C9, C10 = {"customer": "c-9"}, {"customer": "c-10"}
LARGE = "x" * 70_000


def markers(text):
    return set(re.findall(r"(?:ours|theirs)-\w+", text))


def entries_of(text):
    return {(entry["subject"], entry["seq"]): entry for entry in map(json.loads, text.splitlines())}


@pytest.mark.parametrize("kept_bytes", [0, 10**6])
def test_it_has_every_field_of_every_run_below_and_its_stored_lines(
    cli, api, monkeypatch, tmp_path, kept_bytes
):
    monkeypatch.setattr(opened, "MAX_KEPT_BYTES", kept_bytes)
    ours = [
        private(started("root", input="ours-input", task="ours-task", labels=C9), "task"),
        step("root", output=f"ours-large {LARGE}", own="ours-own"),
        event("x.note", "run/root", {"text": "ours-note"}),
        stopped("root", summary="ours-summary"),
        started("child", parent=spawned_by("root"), input="ours-child"),
        started("next", parent={"run": "root"}),
    ]
    api.record(*ours, started("other", parent=spawned_by("root"), labels=C10, input="theirs-input"))
    assert cli("export", "--label", "customer=c-9", "-o", tmp_path / "c-9.jsonl") == (0, "", "")
    text = (tmp_path / "c-9.jsonl").read_text()
    entries = entries_of(text)
    assert (markers(text), (tmp_path / "c-9.jsonl").stat().st_mode & 0o077) == (markers(json.dumps(ours)), 0)
    assert entries["run/root", 2]["data"]["output"] == f"ours-large {LARGE}"
    assert entries["run/next", 1]["data"]["$ledger"]["inherited"]["task"] == "ours-task"
    stored = cli("export", "--label", "customer=c-9", "--no-content").out
    assert [entry["stored"] for entry in entries.values()] == stored.splitlines()
    assert (len(verified(stored.encode().splitlines())), markers(stored)) == (6, set())
    assert markers(cli("export", "--content").out) == markers(text) | {"theirs-input"}


def test_it_withholds_what_the_ledger_copied_from_another_customers_run(cli, api):
    api.record(
        private(started("a", task="theirs-task", context="theirs-context", labels=C10), "context"),
        stopped("a", summary="theirs-summary"),
        started("b", parent={"run": "a"}, labels=C9, input="ours-input"),
        cancel_requested("b", origin="a", reason="theirs-reason"),
        stopped("b", "user_cancelled", summary="ours-summary"),
        started("c", parent={"run": "b"}),
    )
    done = cli("export", "--label", "customer=c-9")
    assert (done.code, markers(done.out)) == (0, {"ours-input", "ours-summary"})
    assert "withheld, in whole or in part, 4 entries" in done.err
    notes = entries_of(done.out)["run/c", 1]["data"]["$ledger"]
    assert (notes["withheld"], notes["carried"][1]["summary"]) == (True, "ours-summary")
    for format in ("csv", "prov-json"):
        assert markers(cli("export", "--label", "customer=c-9", "--format", format).out) == markers(done.out)


def test_of_a_shared_trace_it_has_only_the_customers_spans(cli, api):
    def agent(number, whose):
        return spans.agent(number, 1, attributes={"gen_ai.conversation.id": whose, "note": f"{whose}-agent"})

    calls = [
        spans.chat(4, 2, attributes={"note": "ours-call"}),
        spans.chat(5, 3, attributes={"note": "theirs-call"}),
    ]
    api.record(
        *spans.events(
            spans.span(1, None, {"note": "theirs-root"}), agent(2, "ours"), agent(3, "theirs"), *calls
        )
    )
    assert markers(cli("export", "--label", "conversation=ours").out) == {"ours-agent", "ours-call"}
    assert len(markers(cli("export", "--label", f"trace_id={spans.TRACE}").out)) == 5


def test_erased_content_is_shown_as_erased(cli, api):
    api.record(private(started("r", input="ours-before", task="ours-private", labels=C9), "task"))
    assert cli("erase", "r", "--reason", "Request 114", "--yes").code == 0
    api.record(step("r", input="ours-after"))
    done = cli("export", "--label", "customer=c-9")
    notes = entries_of(done.out)["run/r", 1]["data"]["$ledger"]
    assert (done.code, markers(done.out)) == (0, {"ours-after"})
    assert notes["erased"]["reason"] == notes["attachments"]["task"]["erased"]["reason"] == "Request 114"


def test_an_export_that_lacks_content_says_so_and_fails(cli, api, monkeypatch):
    async def lost(*_):
        return None

    monkeypatch.setattr(opened, "attachment_if_kept", lost)
    api.record(private(started("r", input="ours-input", task="ours-task", labels=C9), "task"))
    done = cli("export", "--label", "customer=c-9")
    assert (done.code, markers(done.out), "is not whole" in done.err) == (1, {"ours-input"}, True)
    assert json.loads(done.out)["data"]["$ledger"]["flags"] == ["content_lost"]


def test_of_a_run_that_served_several_users_it_has_each_ones_calls(cli, api):
    def call(number, user):
        return spans.chat(number, 1, attributes={"user.id": user, "note": f"{user}-call"})

    api.record(
        *spans.events(
            spans.span(1, None, {"note": "ours-and theirs-too"}), call(2, "ours"), call(3, "theirs")
        )
    )
    for user in ("ours", "theirs"):
        assert markers(cli("export", "--label", f"user={user}").out) == {f"{user}-call"}


def test_chain_verify_checks_the_stored_lines_of_an_export_and_never_calls_its_content_intact(
    cli, api, tmp_path
):
    api.record(started("a", input="ours-input", labels=C9), step("a", "first"), started("b", labels=C10))
    (tmp_path / "checkpoint").write_bytes(api.get("/checkpoint", after="latest").content)
    trusted = ("--checkpoint", tmp_path / "checkpoint", "--key", api.get("/keys").text.split()[0])

    def verdict(text):
        (tmp_path / "export").write_text(text)
        done = cli("chain", "verify", "--file", tmp_path / "export", *trusted)
        assert "only the line in `stored` was checked" in done.out
        return done.code, done.out.splitlines()[-1].partition(":")[0]

    text = cli("export", "--label", "customer=c-9").out
    assert verdict(text) == verdict(cli("export", "--content").out) == (1, "PARTIAL")
    assert verdict(text.replace("c-9", "c-8")) == (1, "BROKEN")


def test_it_has_the_proposals_of_its_runs_with_their_decisions(cli, api):
    api.record(started("ours", labels=C9), started("theirs", labels=C10))
    for run in ("theirs", "ours"):
        api.record(
            claims.proposed(run, {}, run=run, task=f"{run}-task"),
            claims.decided(run, "reject", reason=f"{run}-reason"),
        )
    outcome = cli("export", "--label", "customer=c-9")
    assert (outcome.code, markers(outcome.out)) == (0, {"ours-task", "ours-reason"})
