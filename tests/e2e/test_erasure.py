import json
import time
from contextlib import closing
from functools import partial
from uuid import uuid4

import pytest

from attestream import Ledger, Refused, verify_evidence
from attestream.delivery.outbox import home_spool
from attestream.delivery.recorder import Encoder, Item
from attestream.transport.settings import Settings
from attestream_services.gateway.app import openapi
from tests.client.relay import Relay
from tests.support import claims, spans, wait_until
from tests.support.erasure import digests_in, files_holding, opened_with_keys_left, private
from tests.support.history import axis_changed, cancel_requested, event, spawned_by, started, step, stopped


@pytest.fixture
def marker():
    return f"marker-{uuid4().hex}"


def stored_lines(api):
    return api.get("/log").content.splitlines()


def answers_about(api, cli, run):
    """All that the ledger says of a run, by every read that needs no more than its id."""
    paths = [path.removeprefix("/api/v1/{namespace}") for path in openapi()["paths"]]
    paths = [path.format(run=run, other=run) for path in paths if path.startswith(("/runs", "/log"))]
    paths += [f"/attachments/{digest}" for digest in digests_in(stored_lines(api))]
    commands = [("view", run), ("view", run, "--surface", "tool-forensics"), ("replay", run, "--until", 99)]
    commands += [("evidence", run, "--attachments"), ("digest",), ("export", "--format", "prov-json")]
    return [api.get(path).text for path in paths] + [cli(*command).out for command in commands]


def test_an_erased_value_is_in_no_answer_and_no_file_and_does_not_come_back(
    api, cli, stack, marker, tmp_path
):
    assert cli("namespace", "set", "private_fields=input,output").code == 0
    # First with no broker, so that the value passes through the home's spool.
    with closing(Relay(stack.nats_url)) as relay, Ledger(nats_url=relay.url, handle_sigterm=False) as ledger:
        ledger.runs()  # a spool is for one ledger, so this one must have been seen
        relay.cut()
        run = ledger.run({"name": marker}, id="r", context=marker, private=["context"], export=True)
        with pytest.raises(KeyError), run, run.tool("look_up", input=marker):
            raise KeyError(marker)
    with Ledger(handle_sigterm=False) as ledger:
        wait_until(lambda: ledger.flush() and [each for each in ledger.runs() if each.state == "stopped"])
    original = step("r", output=marker * 50_000, step_id="s") | {"id": "original"}
    api.record(original, step("r", output="replaces it", step_id="s"), started("other", input="stays"))

    trace_file = stack.home / api.read("/runs/r")["trace_file"]
    api.get("/runs/r/trace", after="latest")
    lines, trace = stored_lines(api), trace_file.read_bytes()
    assert marker in "".join(answers_about(api, cli, "r"))
    opened = partial(
        opened_with_keys_left, stack.home / "broker", stack.home / "content.key", digests_in(lines)
    )
    assert (files_holding(stack.home, marker), marker in opened()) == ([], True)
    assert cli("evidence", "r", "--attachments", "-o", tmp_path / "before.json").code == 0
    assert (stack.home / "notary/checkpoints" / f"{api.namespace}.json").exists()

    assert cli("erase", "r", "--reason", "Request 114", "--yes").code == 0

    assert (files_holding(stack.home, marker), marker in opened()) == ([], False)
    assert api.record(original)[0]["duplicate"]
    assert [answer for answer in answers_about(api, cli, "r") if marker in answer] == []
    assert files_holding(stack.home, marker) == []
    assert stored_lines(api)[:-1] == lines
    assert [b"Request 114" in text for text in (trace, trace_file.read_bytes())] == [False, True]
    assert cli("chain", "verify", "--attachments").code == 0
    assert cli("evidence", "r", "--attachments", "-o", tmp_path / "after.json").code == 0
    before, after = (
        verify_evidence(tmp_path / f"{name}.json", cli("keys").out) for name in ("before", "after")
    )
    assert (after.runs[0].outcome, after.attachments_erased) == (before.runs[0].outcome, before.attachments)
    assert after.runs[0].entries == before.runs[0].entries + 1
    assert api.read("/runs/other")["contract"]["input"] == "stays"


def test_views_say_when_and_why(api, cli, monkeypatch):
    monkeypatch.setenv("ATTESTREAM_RECORDER", "dpo")
    api.record(
        private(started("r", input="i"), "input"),
        step("r", kind="tool", output="x" * 2**21),
        private(stopped("r", summary="s"), "summary"),
    )
    assert cli("erase", "r", "--reason", "Request\x1b 114", "--yes").code == 0
    at = json.loads(stored_lines(api)[-1])["recordedtime"]
    expected = {"at": at, "reason": "Request\x1b 114", "by": "dpo", "subject": "run/r", "through": 3}

    run, (listed,) = api.read("/runs/r"), api.read("/runs")["runs"]
    (call,) = api.read("/runs/r/steps")["steps"]
    shown = [item["erased"] for each in (run, listed, call) for item in each["attachments"].values()]
    assert shown == [expected] * 5
    assert [each["erased"] for each in (run, listed, call)] == [expected] * 3
    assert (run["summary"], run["contract"], "output" in call) == (None, {}, False)

    digest = run["attachments"]["input"]["digest"]
    gone = api.get(f"/attachments/{digest}")
    assert (gone.status_code, gone.json()["code"], at in gone.text) == (410, "erased", True)
    with Ledger(handle_sigterm=False) as ledger:
        assert ledger.get_run("r").attachments["input"].erased.at == at
        with pytest.raises(Refused, match="was erased at"):
            ledger.attachment(digest)

    stand_in = f"[erased {at[:19].replace('T', ' ')}: Request\\x1b 114]"
    overview = cli("view", "r").out
    assert overview.count(stand_in) == 3
    assert f"its content at {at} by dpo" in overview
    assert stand_in in cli("view", "r", "--surface", "tool-forensics").out


def test_the_preview_says_what_goes_and_what_stays_and_only_yes_erases(api, cli):
    api.record(
        private(started("a", task="t"), "task"),
        stopped("a"),
        started("b", input="inline", parent={"run": "a"}),
    )
    for options, answer, code in (([], "", 1), ([], "no\n", 1), (["--dry-run", "--yes"], "y\n", 0)):
        outcome = cli("erase", "b", "--reason", "Request 114", *options, input=answer)
        assert (outcome.code, len(stored_lines(api))) == (code, 3)
    assert outcome.out == (
        "To erase: the content of 1 entry on 1 chain, with 1 attachment.\n"
        "CHAIN  ENTRIES\n"
        "run/b  1\n"
        "Attachments are shared by inheritance, and so erased there too: run/a.\n"
        "Still running, and what is recorded from now on stays: b.\n"
        "\n"
    )
    assert "Erased the content of 1 entry" in cli("erase", "b", "--reason", "Request 114", input="Y\r\n").out
    assert "erased" in api.read("/runs/a")["attachments"]["task"]
    again = cli("erase", "b", "--reason", "Request 114")
    assert (again.code, "Already erased: 1" in again.out, len(stored_lines(api))) == (0, True, 5)


def test_a_label_or_a_chain_chooses_what_is_erased(api, cli):
    runs = (started(run, input=run, labels={"customer": who}) for run, who in ("a1", "b1", "c2"))
    api.record(*(private(run, "input") for run in runs), private(axis_changed(note="n"), "note"))
    for choice, chains in (
        ("--label=customer=1", ["run/a", "run/b"]),
        ("--chain=profile/default", ["profile/default"]),
    ):
        plan = cli("erase", choice, "--reason", "Request 114", "--json", input="yes\n").json()
        assert sorted(held["subject"] for held in plan["attachments"]) == chains
    statuses = (api.get(f"/attachments/{digest}") for digest in digests_in(stored_lines(api)))
    assert [each.json() for each in statuses if each.status_code != 410] == ["c"]


def test_a_trace_of_two_customers_goes_only_when_that_is_asked_for(api, cli):
    agents = (spans.agent(n, 1, attributes={"user.id": f"u-{n}", "input.value": f"of u-{n}"}) for n in (2, 3))
    api.record(*spans.events(spans.span(1), *agents), started("r", input="own", labels={"user": "u-2"}))
    why, other = ("--reason", "Request 114", "--yes"), spans.run_id(3)
    for choice in ("--label=user=u-2", spans.run_id(2)):
        outcome = cli("erase", choice, *why)
        assert (outcome.code, f"content stays in otel/{spans.TRACE}" in outcome.err) == (1, True)
    assert "erased" in api.read("/runs/r")
    assert "of u-3" in api.get(f"/runs/{other}", after="latest").text
    assert cli("erase", "--label=user=u-2", "--whole-traces", *why).code == 0
    assert "of u-" not in api.get("/log", content=True).text
    assert cli("erase", "--label=user=u-2", *why).code == 0


def test_a_runs_proposals_go_with_it_or_are_named_where_their_chain_holds_more(api, cli):
    def proposal(chain, run):
        return claims.proposed(run, {}, run=run, task=f"asked by {run}") | {"subject": f"knowledge/{chain}"}

    api.record(*(started(run, input=run, labels={"customer": run}) for run in ("ana", "bo")))
    api.record(proposal("own", "ana"), proposal("both", "ana"), proposal("both", "bo"))
    erase = partial(cli, "erase", "--reason", "Request 114", "--yes")
    for choice in ("--label=customer=ana", "ana"):
        outcome = erase(choice)
        assert (outcome.code, "proposals stay in knowledge/both:" in outcome.err) == (1, True)
    asked = [
        it["question"] for chain in ("own", "both") for it in api.read(f"/knowledge/{chain}")["proposals"]
    ]
    assert asked == [None, "asked by ana", "asked by bo"]
    assert erase("--chain=knowledge/both").code == 0
    api.record(proposal("both", "later"))
    assert erase("--label=customer=ana").code == 0
    assert "asked by later" in api.get("/log", content=True).text


def test_another_customers_run_is_named_for_as_long_as_it_has_a_copy(api, cli):
    theirs = {"labels": {"customer": "c-7"}}
    api.record(started("r", labels={"customer": "c-9"}), started("child", parent=spawned_by("r"), **theirs))
    api.record(cancel_requested("r", reason="Ana said so"))
    wait_until(lambda: api.read("/runs/child")["cancel"])
    api.record(stopped("r", summary="Ana left"), started("next", parent={"run": "r"}, **theirs))
    erase = partial(cli, "erase", "--reason", "Request 114", "--yes")
    for left in (["child", "next"], ["next"]):
        outcome = erase("--label=customer=c-9")
        assert (outcome.code, f"may stay in {', '.join(left)}, which" in outcome.err) == (1, True)
        assert erase(left[0]).code == 0
    assert (erase("--label=customer=c-9").code, "Ana" in api.get("/log", content=True).text) == (0, False)


def test_a_run_that_has_the_label_only_by_an_annotation_is_named(api, cli):
    labelled = {"labels": {"customer": "c-9"}}
    api.record(started("r", input="own", **labelled), started("late", input="said"))
    api.record(event("run.annotated", "run/late", labelled))
    erase = partial(cli, "erase", "--reason", "Request 114", "--yes")
    outcome = erase("--label=customer=c-9")
    assert (outcome.code, "content stays in late:" in outcome.err) == (1, True)
    assert ["erased" in api.read(f"/runs/{run}") for run in ("r", "late")] == [True, False]
    assert (erase("late").code, erase("--label=customer=c-9").code) == (0, 0)


def test_setting_an_age_shows_what_would_go_and_asks(api, cli):
    api.record(started("r", input="old"))
    for answer, code in (("", 1), ("no\n", 1), ("yes\n", 0)):
        assert "erased" not in api.read("/runs/r")
        outcome = cli("namespace", "set", "erase_after_days=1e-9", input=answer)
        assert (outcome.code, "erased at once: content of 1 run chain," in outcome.err) == (code, True)
    wait_until(lambda: "erased" in api.read("/runs/r"))
    assert cli("namespace", "set", "erase_after_days=0").code == 0


def test_an_erasure_reaches_the_spool_and_names_one_that_it_cannot_read(api, cli, stack, marker):
    api.record(started("r", input="sent", labels={"customer": "c-9"}))
    waiting = [  # for the stop of the run that they continue
        started("next", input=marker, parent={"run": "r"}),
        started("below", input=marker, parent={"run": "next"}),
        started("theirs", input="of another", parent={"run": "r"}, labels={"customer": "c-7"}),
    ]
    items = [Item(each["type"], each["subject"], each["data"], "1", time.time()) for each in waiting]
    spool = home_spool(Settings(home=stack.home))
    spool.add("home", api.namespace, "gone", items, Encoder("test", mask=False, redact=None))
    erase = partial(cli, "erase", "--label=customer=c-9", "--reason", "Request 114", "--yes")
    assert files_holding(stack.home, marker)
    outcome = erase()
    assert (outcome.code, "Dropped 2 events" in outcome.out) == (0, True), outcome
    assert (files_holding(stack.home, marker), spool.unsent()[api.namespace]) == ([], 1)
    spool.discard(["home"], api.namespace, ["run/theirs"])

    (damaged := spool.path.with_suffix(".damaged")).touch()
    outcome = erase()
    damaged.unlink()
    assert (outcome.code, str(damaged) in outcome.err) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--reason", "x"], 2, "name one of"),
        (["r", "--label", "a", "--reason", "x"], 2, "name one of"),
        (["r", "--reason", " "], 2, "must say why"),
        (["r", "--reason", "x"], 1, "has no run 'r'"),
        (["--label", "", "--reason", "x"], 1, "no run of namespace"),
        (["--chain", "run/r", "--reason", "x"], 1, "has no chain 'run/r'"),
        (["--chain", "", "--reason", "x"], 1, "names no chain"),
    ],
)
def test_a_wrong_choice_erases_nothing(api, cli, arguments, code, message):
    api.record(private(started("bystander", input="i"), "input"))
    outcome = cli("erase", *arguments, "--yes")
    assert (outcome.code, len(stored_lines(api))) == (code, 1)
    assert message in outcome.err


def test_an_import_is_private_by_default_too(api, cli, marker, tmp_path):
    source = f"{api.namespace}-source"
    events = [started("r", input=marker), step("r", kind="tool", input=marker), stopped("r", summary=marker)]
    cli("emit", "--namespace", source, input=json.dumps(events))
    cli("trace", "r", "--namespace", source, "-o", tmp_path / "r.trace.md")
    cli("namespace", "set", "private_fields=input,summary")
    assert [cli("import", tmp_path / "r.trace.md").code for _ in range(2)] == [0, 0]
    assert (len(stored_lines(api)), marker in api.get("/log", content=True).text) == (4, False)
    assert api.read("/runs/r")["summary"] == marker


def test_erased_tracking_text_says_when_and_why_and_is_in_no_file(api, cli, stack, marker):
    cli("namespace", "set", "private_fields=text")
    cli("tracking", "open", "inbox", "invoice", marker)
    cli("tracking", "observe", "inbox", "m1", marker, "--sender", "Sam", "--about", "invoice")
    cli("tracking", "resolve", "inbox", "invoice", "--evidence", "m1")
    reads = [("tracking", "inbox"), ("tracking", "observations", "inbox")]
    assert [marker in cli(*read).out for read in reads] == [True, True]

    assert cli("erase", "--chain", "tracking/inbox", "--reason", "Request 114", "--yes").code == 0

    (item,) = api.read("/tracking/inbox")["items"]
    at = item["attachments"]["text"]["erased"]["at"]
    stand_in = f"[erased {at[:19].replace('T', ' ')}: Request 114]"
    assert (item["text"], item["display"].partition(" at ")[0]) == (None, f"{stand_in} (evidence: msg m1")
    assert [stand_in in cli(*read).out for read in reads] == [True, True]
    assert files_holding(stack.home, marker) == []
