"""The first release itself, taken from git's history: its home opens today, and its SDK still records."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs

import nats
import pytest

from attestream.transport.home import Home
from attestream_services.runtime.jetstream.streams import LOG, MAX_CONSUMERS
from tests.compatibility import within
from tests.compatibility.record import FORMAT_1_EVENTS
from tests.support import claims, spans, wait_until
from tests.support.api import Api, verified
from tests.support.erasure import digests_in, private
from tests.support.first_release import unpack_first_release
from tests.support.history import (
    axis_changed,
    cancel_requested,
    policy_changed,
    spawned_by,
    started,
    step,
    stopped,
)
from tests.support.stack import COMMAND_TIMEOUT_S, Stack

USAGE = {"input_tokens": 100, "output_tokens": 20, "cost_usd": 0.25}
RETRIED = step("open", "sent twice") | {"source": "retrier", "id": "1"}
OPEN_RUN = [
    started("open", export={"folder": "live"}, labels={"ticket": "8"}),
    step("open", "begun", step_id="s", status="attempted"),
    RETRIED,
]

# Each list is one request, so a run's steps and their updates lie in several commits.
REQUESTS = [
    [
        started("long", input="Écrire 記録", role="writer", model="small", profile="default", export={})
        | {"time": "2026-05-22T10:00:00Z"},
        *(step("long", f"tool {n}", step_id=f"s{n}", kind="tool", status="attempted") for n in range(12)),
    ],
    [
        step("long", "tool 3", step_id="s3", output={"rows": [1, 2.5, None]}, usage=USAGE, own_key="kept"),
        step("long", "tool 0", step_id="s0", status="failed", output="```\n# not a heading"),
        step("long", "think", kind="model", model="big", output="y" * 100_000, usage=USAGE),
        axis_changed(new_value="4"),
        axis_changed(new_value="1") | {"time": "2020-01-01T00:00:00Z"},
        policy_changed(new_content="Three approvals."),
    ],
    [
        private(step("long", "tool 3", step_id="s3", output="replaced", usage={"input_tokens": 5}), "output"),
        started("helper", parent=spawned_by("long"), labels={"ticket": "7"}, export={}),
        stopped("helper", "error", summary="It broke."),
        stopped("long", claim="complete", summary="Written.", missing=["review"]),
    ],
    [
        started("second", parent={"run": "long"}, budget={"max_steps": 1}, expects={"tools": ["grep"]}),
        step("second"),
        step("second", "one too many"),
        stopped("second"),
        started("third", parent={"run": "second"}),
        stopped("third", "timed out"),
    ],
    [
        *OPEN_RUN,
        started("asked"),
        started("asked-child", parent=spawned_by("asked")),
        cancel_requested("asked", by="operator", reason="No longer needed."),
    ],
    [
        claims.proposed("p2", claims.output(claims.insert("c"), claims.insert("d"))),
        claims.decided("p2", by="operator"),
        claims.proposed("p3", claims.output(claims.supersede("c", "e"))),
    ],
]
FINISHED = {"gen_ai.response.finish_reasons": ["stop"]}
# Children come before their parents, as an exporter sends them.
SPANS = [
    [spans.chat(12, 11, used=30), spans.tool(13, 11, status=spans.ERROR), spans.chat(15, 14, 4, FINISHED)],
    [spans.agent(14, 11, "searcher", status=spans.OK), spans.agent(11, 1)],
    [spans.span(1, status=spans.OK)],
]

OF_A_RUN = ("", "/steps", "/steps?limit=5", "/lineage", "/trace")
AXIS = "/profiles/default/axes/risk_tolerance"
READS = [
    *("/log", "/chains/run/long", "/settings", "/keys", "/checkpoint"),
    *("/chains/run/long/inclusion", "/consistency/3", "/runs/long/evidence?tree=true&attachments=true"),
    *("/runs/asked-child/cancellation", "/runs/open/cancellation?wait=0"),
    *("/runs", "/runs?limit=4", "/runs?q=checkout", "/runs?label=ticket", "/runs?label=ticket=7"),
    *("/runs?state=running", "/runs?stop_reason=completed", "/runs?role=writer", "/runs?parent=triage"),
    *("/runs?until=2026-05-23T00:00:00Z", "/stats", "/stats?by=role&by=model&bucket=day", "/digests"),
    *("/profiles", "/profiles/default", "/profiles/default?run=long", "/profiles/default/axes"),
    *(AXIS, f"{AXIS}/runs", "/profiles/default/policies", "/profiles/default/policies/workflow_policy"),
    *("/tracking", "/tracking/inbox", "/tracking/inbox/observations", "/tracking/inbox/digests"),
    *("/knowledge", "/knowledge/kb", "/knowledge/kb?history=true", "/knowledge/kb/proposals/p2"),
]

AGENT_READS = {
    "runs": [["completed", 1], ["completed", 1], ["user_cancelled", 0]],
    "outputs": ["a private match", 100_000],
    "tree": 3,
    "traced": True,
    "axis": ["high"],
    "items": ["resolved"],
}


class Before(NamedTuple):
    """What the first release left, and what it said before it stopped."""

    folder: Path
    admin: str
    revoked: str
    answers: dict
    files: dict


@pytest.fixture(scope="module")
def old_code(tmp_path_factory):
    """The variable that makes this interpreter import the first release."""
    if not (code := unpack_first_release(tmp_path_factory.mktemp("first-release"))):
        pytest.skip("git's history does not reach the first release here")
    return {"PYTHONPATH": code}


@pytest.fixture(scope="module")
def before(tmp_path_factory, nats_server, old_nats_server, old_code):
    folder = tmp_path_factory.mktemp("upgrade")
    stack = Stack(folder, old_nats_server or nats_server, flags=["--auth"])
    stack.env |= old_code
    with stack:
        assert "lineage" in stack.pids(), "only the first release has a process for each projector"
        admin = succeed(stack, "token", "create", "--role", "admin", "--all-namespaces").strip()
        stack.http.headers["Authorization"] = f"Bearer {admin}"
        revoked = stack.http.post("/api/v1/default/tokens", json={"role": "reader"}).json()["token"]
        succeed(stack, "token", "revoke", revoked)
        record(stack)
        on_jetstream(stack, lambda streams: streams.add_stream(name="OWN", subjects=["own"]))
        api = Api(stack, "default")
        (folder / "checkpoint.txt").write_bytes(api.get("/checkpoint", after="latest").content)
        return Before(folder, admin, revoked, answers(api), trace_files(stack))


@pytest.fixture(scope="module")
def upgraded(before, nats_server):
    """Today's `up` on that home. No test writes to the namespace `default`, so they run in any order."""
    with Stack(before.folder, nats_server, flags=["--auth"]) as stack:
        stack.http.headers["Authorization"] = f"Bearer {before.admin}"
        yield stack


def succeed(stack, *arguments, **options):
    outcome = stack.cli(*arguments, **options)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    return outcome.stdout


def on_jetstream(stack, call):
    async def connected():
        async with await nats.connect(stack.nats_url, token=Home(stack.home).credential()) as connection:
            return await call(connection.jetstream(timeout=30))

    return asyncio.run(connected())


def run_agent(name, env):
    command = [sys.executable, Path(__file__).with_name("agent.py"), name]
    return json.loads(subprocess.check_output(command, env=env, timeout=COMMAND_TIMEOUT_S))


def record(stack):
    api = Api(stack, "default")
    succeed(stack, "emit", input=json.dumps(FORMAT_1_EVENTS))  # No token may send all of these.
    for events in REQUESTS:
        api.record(*events)
    Api(stack, "unfinished").record(*OPEN_RUN)
    into = {"Attestream-Namespace": "default"}
    for batch in SPANS:
        assert stack.http.post("/v1/traces", json=spans.request(*batch), headers=into).json() == {}
    assert run_agent("old", stack.env) == AGENT_READS
    succeed(stack, "erase", "erased", "--reason", "It was asked for.", "--yes")
    wait_until(lambda: api.read("/runs/asked-child")["state"] == "cancelling")


def answers(api):
    runs = [run["id"] for run in api.read("/runs")["runs"]]
    digests = digests_in(api.get("/log").content.splitlines())
    paths = [*READS, *(f"/runs/{run}{view}" for run in runs for view in OF_A_RUN)]
    attachments = {digest: api.get(f"/attachments/{digest}") for digest in digests}
    return {path: lasting(path, pages(api, path)) for path in paths} | {
        digest: got.content if got.is_success else got.json()["code"] for digest, got in attachments.items()
    }


def lasting(path, answer):
    """Without what is meant to be new: the version of evidence, and two fields of runs made from spans."""
    if "/evidence" in path:
        (file,) = answer
        return file | {"format": None, "manifest": json.loads(file["manifest"].split("\n")[1])}
    if path.startswith("/runs/otel-") and path.endswith("/trace"):  # written for each read, and never kept
        added = rb'\n- Unpriced Calls: \d+|,\s+"(unpriced_calls|ending)": [\w"]+'
        return re.sub(added + rb"|(?<=- Value: )\S+\n$", b"", answer)  # and so its checksum
    return answer


def pages(api, path):
    """Text as it is; JSON page by page, without the cursors, whose content is no part of the promise."""
    path, _, query = path.partition("?")
    params, found = parse_qs(query) | {"after": "latest"}, []
    while True:
        response = api.get(path, **params)
        assert response.status_code == 200, f"{path}: {response.text}"
        if response.headers["Content-Type"].partition(";")[0] != "application/json":
            return response.content
        found.append(page := response.json())
        if not (cursor := page.pop("next", None)):
            return found
        params["cursor"] = cursor


def trace_files(stack):
    """Every file, once each exported run's has caught up with the log."""
    api = Api(stack, "default")
    for run in api.read("/runs")["runs"]:
        if run["trace_file"]:
            file, text = stack.home / run["trace_file"], api.get(f"/runs/{run['id']}/trace", after="latest")
            wait_until(lambda file=file, text=text: file.exists() and file.read_bytes() == text.content)
    return {path: path.read_bytes() for path in (stack.home / "traces/default").rglob("*") if path.is_file()}


def test_the_log_and_every_answer_are_the_same(before, upgraded):
    now = answers(Api(upgraded, "default"))
    assert "erased" in before.answers.values()
    assert now.keys() == before.answers.keys()
    for path, answer in before.answers.items():
        assert within(answer, now[path]) == answer, path
    succeed(upgraded, "chain", "verify", "--attachments", "--checkpoint", before.folder / "checkpoint.txt")


def test_the_trace_files_are_the_same_also_when_they_are_written_again(before, upgraded):
    assert len(before.files) > 10
    assert trace_files(upgraded) == before.files
    shutil.rmtree(upgraded.home / "traces/default")
    succeed(upgraded, "rebuild", "traces")
    assert trace_files(upgraded) == before.files


def test_the_log_gets_its_limit_of_consumers_and_a_client_keeps_its_own_stream(upgraded):
    assert (
        on_jetstream(upgraded, lambda streams: streams.stream_info(LOG)).config.max_consumers == MAX_CONSUMERS
    )
    assert on_jetstream(upgraded, lambda streams: streams.publish("own", b"")).stream == "OWN"


def test_a_revoked_token_stays_revoked(before, upgraded):
    refused = upgraded.http.get("/api/v1/whoami", headers={"Authorization": f"Bearer {before.revoked}"})
    assert (refused.status_code, upgraded.http.get("/api/v1/whoami").json()["role"]) == (401, "admin")


def test_a_run_that_was_open_goes_on_and_a_retry_is_still_a_duplicate(before, upgraded):
    api = Api(upgraded, "unfinished")
    retry, *_ = api.record(RETRIED, step("open", "begun", step_id="s", output="done"), stopped("open"))
    assert (retry["seq"], retry["duplicate"]) == (3, True)
    assert [each["status"] for each in api.read("/runs/open/steps")["steps"]] == ["completed"] * 2
    assert len(verified(api.get("/chains/run/open").content.splitlines())) == 5


JOINS = """
import attestream
with attestream.Ledger(strict=True) as ledger:
    for run in (ledger.attach("open"), ledger.continue_run("ended")):
        try:
            with run:
                for _ in range(4):
                    with run.tool("grep"):
                        print("ran", run.contract.get("task"))
        except attestream.BoundExceeded as error:
            print(error.bound)
"""


def test_its_sdk_keeps_to_the_budget_of_another_producers_run(upgraded, old_code):
    contract = {"task": "Secret", "budget": {"max_tool_calls": 2}}
    theirs = [started("open", **contract), step("open", kind="tool"), started("ended", **contract)]
    Api(upgraded, "shared").record(*theirs, stopped("ended"))
    token = upgraded.http.post("/api/v1/shared/tokens", json={"role": "producer"}).json()["token"]
    env = upgraded.env | old_code | {"ATTESTREAM_NAMESPACE": "shared"}
    env |= {"ATTESTREAM_URL": upgraded.http_url, "ATTESTREAM_TOKEN": token}
    said = subprocess.check_output(
        [sys.executable, "-c", JOINS], env=env, cwd=upgraded.home, text=True, timeout=COMMAND_TIMEOUT_S
    )
    ran, over = "ran None", "over_max_tool_calls"
    assert said.splitlines() == [ran, over, ran, ran, over]


@pytest.mark.parametrize("transport", ["nats", "http"])
def test_its_sdk_records_and_reads(before, upgraded, old_code, transport):
    env = upgraded.env | old_code | {"ATTESTREAM_NAMESPACE": f"over-{transport}"}
    if transport == "http":
        env |= {"ATTESTREAM_URL": upgraded.http_url, "ATTESTREAM_TOKEN": before.admin}
    assert run_agent("new", env) == AGENT_READS
