"""Reruns against the real services, and from evidence files."""

import gzip
import json
import subprocess
import sys

import pytest

from attestream import Diverged, Ledger, NotProven, Refused
from attestream.testing import RecordingLedger
from tests.support import REPOSITORY
from tests.support.docs import code_block

PAGE = "docs/rerun.md"
LARGE = "x" * 3_000_000


@pytest.fixture
def ledger(stack, namespace):
    with Ledger(nats_url=stack.nats_url, namespace=namespace, handle_sigterm=False) as connected:
        yield connected


@pytest.fixture
def ran():
    return []


@pytest.fixture
def agent(ledger, ran):
    """It has been recorded as `r1`, with a private step, a large one and a sub-run."""

    @ledger.tool(private=True)
    def look_up(customer):
        ran.append("look_up")
        return "Ada Lovelace"

    @ledger.agent
    def reader():
        return len(ledger.tool("read")(lambda: ran.append("read") or LARGE)())

    @ledger.agent(id="r1", labels={"conversation": "c1"}, profile="p")
    def agent(greeting="Hello"):
        ask = ledger.model("gpt-4o")(lambda prompt: ran.append("model") or f"{prompt}!")
        return look_up(7), reader(), ask(greeting)

    agent()
    ran.clear()
    assert ledger.flush()
    return agent


ANSWER = ("Ada Lovelace", len(LARGE), "Hello!")


def test_the_manuals_examples_run_as_shown(stack, namespace, cli, tmp_path):
    example, env = code_block(PAGE, "python"), stack.env | {"ATTESTREAM_NAMESPACE": namespace}
    done = subprocess.run([sys.executable, "-c", example], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (code_block(PAGE, "text"), "")
    assert cli("evidence", "oslo", "--tree", "--attachments", "-o", str(tmp_path / "incident.json")).code == 0
    test = example.partition("print(agent(")[0] + code_block(PAGE, "python", "An incident as a test")
    command = [sys.executable, "-c", f"{test}\ntest_the_incident()\nprint(ledger.stats.recorded)"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("0\n", "")


def test_a_rerun_counts_for_nothing_until_it_is_live(ledger, agent, api, ran):
    def seen():
        assert ledger.flush()
        tools = {each["tool"]: each["calls"] for each in api.read("/stats", by="tool")["tallies"]}
        total = api.read("/stats")["total"]
        return (
            total["outcomes"],
            total["usage"]["unpriced_calls"],
            tools,
            len(api.read("/conversations/c1")["messages"]),
        )

    def under_axis():
        page = api.read("/profiles/p/axes/testing_rigor/runs")
        return page["total"], len(page["runs"])

    before = seen()
    with ledger.rerun("r1") as rerun:
        assert agent() == ANSWER
    with pytest.raises(Diverged), ledger.rerun("r1"):
        agent("Goodbye")
    assert (ran, ledger.get_run(rerun.run.id).rerun_of, seen()) == ([], "r1", before)
    assert under_axis() == (1, 1)
    with ledger.rerun("r1", live_from="divergence"):
        agent("Goodbye")
    assert before[:3] == ({"completed": 2}, 1, {"look_up": 1, "read": 1})
    assert (ran, seen()) == (["model"], ({"completed": 3}, 2, *before[2:]))
    assert api.read("/runs")["total"] == len(ledger.runs()) == 8
    assert under_axis() == (2, 2)


def test_erasing_a_run_erases_its_reruns_and_no_more_can_be_made(ledger, agent, cli, ran):
    with ledger.rerun("r1") as first:
        agent()
    with ledger.rerun(first.run) as second:
        agent()
    assert ledger.flush()
    assert cli("hold", "place", "r1", "--id", "h", "--reason", "a dispute").code == 0
    assert "under the hold" in cli("erase", second.run.id, "--reason", "asked for", "--yes").err
    assert cli("hold", "release", "h", "--reason", "settled").code == 0
    assert cli("erase", "r1", "--reason", "asked for", "--yes").code == 0
    runs = ledger.runs()
    assert (len(runs), all(run.erased for run in runs)) == (6, True)
    assert "Hello" not in str(ledger.steps(second.run.id))
    with pytest.raises(Diverged, match=r"erased \(asked for\)"), ledger.rerun("r1"):
        agent()
    with pytest.raises(Refused, match="r2"), ledger.rerun("r2"):
        agent()
    assert ran == []


def test_a_file_is_checked_first_and_must_have_the_content(agent, cli, api, ran, tmp_path):
    def rerun(file, **trust):
        with RecordingLedger().rerun(file, **trust):
            return agent()

    def evidence(name, *flags):
        assert cli("evidence", "r1", "-o", str(tmp_path / name), *flags).code == 0
        return tmp_path / name

    whole, key = evidence("whole", "--tree", "--attachments"), api.get("/keys").text
    (tmp_path / "packed.gz").write_bytes(gzip.compress(whole.read_bytes(), 1))
    assert rerun(str(whole)) == rerun(tmp_path / "packed.gz", keys=key) == ANSWER
    with pytest.raises(NotProven, match="another key"):
        rerun(whole, keys=REPOSITORY / "tests/compatibility/format-1/keys.txt")
    with pytest.raises(Diverged, match="not in the evidence file"):
        rerun(evidence("without private fields", "--tree"))
    with pytest.raises(Diverged, match="a run that the record lacks"):
        rerun(evidence("alone", "--attachments"))
    with pytest.raises(ValueError, match="cannot read"):
        rerun("absent.json")
    text = json.dumps(json.loads(whole.read_text()))
    for was, now in (("Ada Lovelace", "Eve"), ("look_up", "refund")):
        whole.write_text(text.replace(was, now))
        with pytest.raises(NotProven):
            rerun(whole)
    assert ran == []
