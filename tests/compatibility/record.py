"""Run as a module, this stores a small ledger in today's format, for later versions to open."""

import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import parse_qsl

from attestream import Ledger
from attestream_contracts.chains.kinds import EVENT_TYPES
from attestream_contracts.log.entry import FORMAT
from attestream_services.ops.up.nats_server import find_nats_server
from tests.support import REPOSITORY, approvals, spans, wait_until
from tests.support.api import Api, verified
from tests.support.claims import EVERY_TYPE
from tests.support.erasure import digests_in, erased, private
from tests.support.history import cancel_requested, configured, event, policy_changed, started, step, stopped
from tests.support.holds import placed, released
from tests.support.markers import marked_events
from tests.support.stack import ATTESTREAM, Stack

READS = [
    *("/runs", "/runs/kept/steps", "/runs/triage/lineage", "/profiles", "/tracking/inbox", "/knowledge/kb"),
    *("/runs/refund/steps", "/runs/chat/messages", "/approvals?decided=true", "/holds?released=true"),
    "/runs/chat/annotations",
]
MARKED = "marked"
"""A namespace with content in every field of every type. It has an age, so that lies beside its log."""

# The first release is sent these too, so a later type goes in a later list.
FORMAT_1_EVENTS = [
    *map(json.loads, (REPOSITORY / "examples/incident.jsonl").read_bytes().splitlines()),
    configured(blocked_models=["big"]),
    policy_changed(),
    started("kept", profile="default", export={}),
    event("run.alive", "run/kept", {}),
    event("run.gap", "run/kept", {"count": 2}),
    private(step("kept", output="a private value"), "output"),
    cancel_requested("kept", by="operator"),
    stopped("kept", reason="user_cancelled"),
    private(started("erased", input="gone"), "input"),
    event("run.lost", "run/erased", {"last_seq": 1}),
    *EVERY_TYPE,
    *spans.events(spans.chat(2, 1, used=7)),
    event("x.note", "notes/n", {"any": [1.50, "é"]}),
]
CUSTOMER = {"customer": "c-9"}
# Long enough to begin a dictionary, which the later steps of its run extend and replace.
TURNS = [{"role": role, "content": f"Turn {n}. " * 80} for n, role in enumerate(["user", "assistant"] * 2)]
# Nothing may be left that time changes: no lease runs, and no approval is pending.
FORMAT_2_EVENTS = [
    approvals.guarded("refund", labels=CUSTOMER),
    approvals.requested("refund"),
    approvals.decided("refund", reason="It is in order."),
    approvals.refunded("refund"),
    approvals.requested("refund", "b"),
    event("run.approval_withdrawn", "run/refund", {"approval_id": "b"}),
    stopped("refund", summary="Refunded."),
    started("chat", parent={"run": "refund", "relation": "spawned"}),
    *(step("chat", kind="model", input=TURNS[:n], output=TURNS[n]) for n in (1, 3)),
    step("chat", kind="tool", output="a large value " * 5000),
    private(step("chat", kind="tool", output="erased by its digest"), "output"),
    stopped("chat", "error", summary="KeyError: 'order'"),
    event("run.annotated", "run/chat", {"note": "Too curt.", "score": 0.4, "labels": {"reviewed": "yes"}}),
    started("again", rerun_of="chat"),
    step("again", kind="model", input=TURNS[:1], output=TURNS[1], replayed=True),
    stopped("again"),
    event("otel.lost", f"otel/{spans.TRACE}", {"last_seq": 1}),
    event("otel.log", f"otel/{spans.TRACE}", {"trace_id": spans.TRACE, "span_id": f"{2:016x}"}),
    *spans.events(spans.agent(1, attributes={"output.value": "Sleet."})),
    placed("in-force", labels=["customer=c-1"]),
    placed("over", run="kept"),
    released("over"),
]


def record(folder, stack):
    def run(*arguments):
        outcome = stack.cli(*arguments)
        assert outcome.returncode == 0, outcome.stderr

    stack.env["ATTESTREAM_RECORDER"] = "operator"
    api, marked = Api(stack, "default"), Api(stack, MARKED)
    api.record(*FORMAT_1_EVENTS)
    for each in FORMAT_2_EVENTS:  # in commits of their own, each compressed against those before it
        api.record(each)
    marked.record(configured(erase_after_days=36500), *marked_events("m", MARKED))
    api.record(erased(digests_in(api.get("/chains/run/chat").content.splitlines())[-1]))
    run("erase", "erased", "--reason", "It was asked for.", "--yes")
    run("evidence", "kept", "--attachments", "-o", folder / "evidence.json")
    with monitored(stack):
        run("witness", "policy", "-o", folder / "policy.txt")
        run("evidence", "--label", "customer=c-9", "--content", "-o", folder / "bundle.jsonl")
        run("evidence", "refund", "--tree", "-o", folder / "claimed.json")
    run("epoch", "--reason", "To hold an entry of every type.")
    run("checkpoint", "-o", folder / "checkpoint.txt")
    run("keys", "-o", folder / "keys.txt")
    log = api.get("/log").content
    lacking = EVENT_TYPES.keys() - {entry["type"] for entry in verified(log.splitlines()).values()}
    assert not lacking, f"add an event of each of these types: {lacking}"
    (folder / "log.jsonl").write_bytes(log)
    (folder / "marked.jsonl").write_bytes(marked.get("/log", content=True).content)
    (folder / "kept.trace.md").write_bytes(api.get("/runs/kept/trace", after="latest").content)
    answers = {path: answer_to(api, path) for path in READS}
    (folder / "answers.json").write_text(json.dumps(answers, indent=1) + "\n")
    run("backup", "--no-signing-key", "-o", folder / "ledger.backup")
    run("backup", "--no-signing-key", "--keys", folder / "keyless.keys", "-o", folder / "keyless.backup")


def answer_to(api, path):
    path, _, query = path.partition("?")
    return api.read(path, **dict(parse_qsl(query)))


@contextmanager
def monitored(stack):
    """Evidence is claimed only where somebody checks claims."""
    with subprocess.Popen([*ATTESTREAM, "monitor", "--name", "auditor.example/m"], env=stack.env) as monitor:
        try:
            wait_until(lambda: "auditor.example/m" in stack.cli("witness", "policy").stdout)
            yield
        finally:
            monitor.terminate()


def spool(folder, home):
    with (
        Ledger(home=home, namespace="spooled", source="archive") as ledger,
        ledger.run("unsent", id="spooled") as run,
    ):
        run.step("waits for a ledger")
    shutil.copytree(home / "spool", folder / "spool", ignore=shutil.ignore_patterns("*.lock", "owners"))


if __name__ == "__main__":
    target = Path(__file__).with_name(f"format-{FORMAT}")
    if target.exists():
        sys.exit(f"{target} exists, and what a release stored is never recorded again")
    with TemporaryDirectory() as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        with Stack(Path(scratch), find_nats_server()) as running:
            record(draft, running)
        spool(draft, Path(scratch, "away"))
        shutil.copytree(draft, target)
