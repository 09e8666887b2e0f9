"""Tracking and knowledge as people use them: the manual's examples, HTTP, the commands and the SDK."""

import json
import re
import shlex

import pytest

from attestream import AsyncLedger, Ledger, Refused
from tests.support.claims import WINDOW, examples, insert, observed, opened, output, proposed, resolved
from tests.support.docs import code_block


def test_the_manuals_session_prints_what_it_shows(cli):
    shown = code_block("docs/concepts.md", "console")
    commands = re.findall(r"^\$ attestream (.*)", shown, re.MULTILINE)
    outcomes = {each: cli(*shlex.split(each)) for each in commands}
    assert "".join(f"$ attestream {line}\n{said.out}{said.err}" for line, said in outcomes.items()) == shown
    assert [said.code for said in outcomes.values()] == [0, 0, 1, 0, 0, 0]
    assert cli("tracking", "reopen", "inbox", "invoice", "--reason", "It \x1b[2Jbounced.").code == 0
    history = cli("tracking", "show", "inbox", "invoice").out
    assert "message m3, from Sam, linked by reply_to" in history
    assert "It \\x1b[2Jbounced." in history
    assert cli("tracking", "show", "inbox", "typo").code == cli("tracking", "typo").code == 1


@pytest.mark.parametrize(
    ("heading", "printed"),
    [
        ("Tracking from Python", "evidence_unlinked\n['Sam pays the invoice']\n"),
        ("Research from Python", "['A message holds 1 MiB by default.']\n"),
    ],
)
def test_the_manuals_programs_run(cli, capsys, heading, printed):
    program = code_block("docs/sdk.md", "python", heading).replace("Ledger()", "ledger")
    with Ledger(handle_sigterm=False) as ledger:
        exec(program, {"ledger": ledger})
    assert capsys.readouterr().out == printed


def test_a_stray_oke_is_refused_over_http_and_a_private_text_is_fetched_when_read(api, stack):
    private = {"private": ["text"]}
    api.record(
        opened("i", "Ask Dr Quill") | private,
        observed("oke"),
        observed("m", "Quill did", about=["i"]) | private,
    )
    refused = api.post(resolved("i", "oke"))
    assert (refused.status_code, refused.json()["results"][0]["error"]["code"]) == (422, "evidence_unlinked")
    api.record(resolved("i", "m"))
    (item,) = api.read("/tracking/inbox")["items"]
    assert (item["text"], item["state"]) == ("Ask Dr Quill", "resolved")
    assert item["display"].startswith("Ask Dr Quill (evidence: msg m from Sam at 20")
    assert api.read("/tracking/inbox/observations")["observations"][0]["text"] == "Quill did"
    stored = b"".join(path.read_bytes() for path in stack.home.rglob("tracking.sqlite3*"))
    assert api.namespace.encode() in stored
    assert b"Quill" not in stored + api.get("/log", content=True).content


def test_a_proposal_is_shown_applied_and_rejected_by_command(api, cli, namespace):
    first = examples(namespace)["A"] | {"proposedWrites": [insert("a", namespace), "junk"]}
    api.record(proposed("A", first, task=WINDOW, run="r1"), proposed("B", examples(namespace)["B"]))
    shown = " ".join(cli("knowledge", "show", "kb", "A").out.split())
    for part in (
        "valid, score 0.67",
        "1 of proposedWrites",
        "recency_match 0.60 0.2",
        "insert a (confidence 0.9)",
    ):
        assert part in shown
    refused = cli("knowledge", "apply", "kb", "B")
    assert (refused.code, "density 0.67 is below 0.70" in refused.err) == (1, True)
    assert cli("knowledge", "reject", "kb", "B").out == "Rejected B (entry 3).\n"
    assert cli("knowledge", "apply", "kb", "A", "--by", "ana").out == "Applied A (entry 4).\n"
    assert "a live Claim a holds. A r1 ana" in " ".join(cli("knowledge", "kb").out.split())
    assert [each["decision"] for each in api.read("/knowledge/kb")["proposals"]] == ["apply", "reject"]


def test_each_list_prints_a_table_or_what_its_route_gives(api, cli, namespace):
    api.record(opened("i"), observed("m"), proposed("p", output(namespace=namespace)))
    api.record({"type": "run.started", "subject": "run/r"})
    for command, route, shown in [
        ("tracking", "/tracking", "inbox"),
        ("tracking list inbox", "/tracking/inbox", "Sam pays"),
        ("tracking observations inbox", "/tracking/inbox/observations", "Oke!"),
        ("digest --tracking inbox", "/tracking/inbox/digests", "1 opened"),
        ("digest", "/digests", "1 running"),
        ("knowledge", "/knowledge", "kb"),
        ("knowledge list kb", "/knowledge/kb", "No items."),
        ("knowledge show kb p", "/knowledge/kb/proposals/p", "It has no writes"),
    ]:
        assert cli(*command.split(), "--json").json() == api.read(route)
        assert shown in cli(*command.split()).out


def test_working_memory_is_found_in_a_folder_and_imported_once(cli, tmp_path):
    memory = tmp_path / "working-memory.json"
    for entries, added in ((["a", "b"], 2), (["a", "b"], 0), ([{"text": "b", "evidenceObsId": "m"}], 1)):
        memory.write_text(json.dumps({"shortTermTracking": entries}))
        assert cli("import", tmp_path, "--tracking", "aria", "--json").json()["added"] == added
    assert "resolved (unchecked)  b (evidence: msg m)" in cli("tracking", "aria").out


async def test_an_async_ledger_tracks_alike(stack, namespace):
    async with AsyncLedger(home=stack.home, namespace=namespace, handle_sigterm=False) as ledger:
        inbox = ledger.tracking("mail/ana")
        assert await inbox.items() == []
        inbox.open("invoice", "Sam pays")
        inbox.observe("m1", "Paid.", sender="Sam", about="invoice", private=True)
        await inbox.resolve("invoice", evidence="m1")
        assert [item.evidence.sender for item in await inbox.items("resolved")] == ["Sam"]
        await inbox.reopen("invoice")
        with pytest.raises(Refused, match="came before"):
            await inbox.resolve("invoice", evidence="m1")
        assert [message.text for message in await inbox.observations()] == ["Paid."]
        assert sum(week.counts.get("reopened", 0) for week in await inbox.digests("week")) == 1
