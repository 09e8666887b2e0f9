import json
from hashlib import sha256
from http.client import HTTPConnection

import pytest

from attestream_contracts.limits import MAX_REQUEST_BYTES, MAX_REQUEST_EVENTS
from tests.support import REPOSITORY
from tests.support.api import verified
from tests.support.history import axis_changed, event, spawned_by, started, step, stopped

EXAMPLE = (REPOSITORY / "examples/incident.jsonl").read_text()
EVENTS = [json.loads(line) for line in EXAMPLE.splitlines()]

FORMS = {
    "lines": EXAMPLE.encode(),
    "windows": b"\xef\xbb\xbf" + EXAMPLE.replace("\n", "\r\n\r\n").encode(),
    "utf-16": EXAMPLE.encode("utf-16"),
    "array": json.dumps(EVENTS, indent=2).encode(),
    "indented": "\n".join(json.dumps(each, indent=2) for each in EVENTS).encode(),
}

BAD_INPUT = {
    "malformed_json": ('{"type": "run.step",', 400, "send the event again"),
    "invalid_event": ({"subject": "run/r"}, 422, "an event is an object with"),
    "invalid_data": (step("done", name=5), 422, "data.name"),
    "unknown_type": (event("run.stoped", "run/done"), 422, "did you mean 'run.stopped'"),
    "unknown_axis": (axis_changed(axis="risk"), 422, "risk_tolerance"),
    "lazy_reason": (axis_changed(reason="tbd"), 422, "say what led to the change"),
    "run_not_started": (step("never"), 409, "send its run.started"),
    "parent_cycle": (started("unseen", parent=spawned_by("done")), 409, "name another parent"),
    "run_already_stopped": (stopped("done", "error"), 409, "start a continuation"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_request_stores_the_same_events(api, form):
    response = api.post(body=FORMS[form])
    assert response.status_code == 200
    hashes = verified(api.get("/log").content.splitlines())
    entries = dict(
        zip(hashes, map(json.loads, api.get("/log", content=True).content.splitlines()), strict=True)
    )
    for sent, receipt in zip(EVENTS, response.json()["results"], strict=True):
        entry = entries[receipt["hash"]]
        del entry["data"]["$ledger"]
        assert {name: entry[name] for name in sent} == sent


@pytest.mark.parametrize("code", BAD_INPUT)
def test_bad_input_gets_its_own_code_and_a_remedy_and_takes_no_other_chain_down(api, code):
    bad, status, remedy = BAD_INPUT[code]
    line = bad if isinstance(bad, str) else json.dumps(bad)
    api.record(started("done", parent=spawned_by("unseen")), stopped("done"))
    alone = api.post(body=line)
    error = alone.json()["results"][0]["error"]
    assert (alone.status_code, error["code"], error["retryable"]) == (status, code, code == "run_not_started")
    assert remedy in error["message"]

    mixed = api.post(body="\n".join([json.dumps(started("good")), line, json.dumps(stopped("good"))]))
    before, refused, after = mixed.json()["results"]
    assert (mixed.status_code, before["seq"], refused, after["seq"]) == (207, 1, {"error": error}, 2)
    assert len(api.get("/log").content.splitlines()) == 4


def test_a_request_that_is_empty_or_has_too_many_events_is_refused_whole(api):
    for body, status in ((" \n", 400), ("{}\n" * (MAX_REQUEST_EVENTS + 1), 413)):
        response = api.post(body=body)
        assert (response.status_code, response.json()["status"]) == (status, status)
        assert response.headers["content-type"] == "application/problem+json"


def test_a_request_that_is_too_long_is_refused_before_it_is_read(stack):
    connection = HTTPConnection(stack.http_url.removeprefix("http://"), timeout=30)
    connection.request("POST", "/api/v1/default/events", headers={"Content-Length": MAX_REQUEST_BYTES + 1})
    assert connection.getresponse().status == 413
    connection.close()


def test_a_field_of_over_32_mib_is_stored_and_read_back(api):
    value = "0123456789abcdef" * (33 * 2**16)
    api.record(started("r"), step("r", output=value))
    (shown,) = api.read("/runs/r/steps")["steps"]
    digest = shown["attachments"]["output"]["digest"]
    response = api.get(f"/attachments/{digest}")
    assert "output" not in shown
    assert sha256(response.content).digest() == sha256(json.dumps(value).encode()).digest()
    assert sha256(bytes.fromhex(response.headers["Attestream-Salt"]) + response.content).hexdigest() == digest


def test_private_fields_are_in_views_and_in_no_entry_index_or_trace_file(api, stack):
    secret, public = f"secret-{api.namespace}", f"public-{api.namespace}"
    api.record(
        started("r", input=public, task=secret, export={}) | {"private": ["task"]},
        step("r", output=secret, padding="x" * 2**20) | {"private": ["output"]},  # goes as an upload
        stopped("r", summary=secret, result={"key": secret}) | {"private": ["summary", "result"]},
        started("child", parent={"run": "r"}),
    )
    run, child = api.read("/runs/r"), api.read("/runs/child")
    assert (run["summary"], run["result"], child["contract"]["task"]) == (secret, {"key": secret}, secret)
    assert api.read("/runs/r/steps")["steps"][0]["output"] == secret
    assert (
        secret not in api.get("/runs/child/trace", after="latest").text + api.get("/log", content=True).text
    )

    def holders(text):
        files = (path for path in stack.home.rglob("*") if path.is_file())
        return [path.relative_to(stack.home).parts for path in files if text.encode() in path.read_bytes()]

    assert {parts[0] for parts in holders(public)} == {"projections", "traces"}
    assert holders(secret) == []


def test_an_attachment_cannot_replace_what_the_ledger_says_of_a_step(api):
    over_budget = step("r", flags=[], number=9) | {"private": ["flags", "number"]}
    api.record(started("r", budget={"max_steps": 0}), over_budget)
    (shown,) = api.read("/runs/r/steps")["steps"]
    assert (shown["flags"], shown["number"]) == (["over_max_steps"], 1)
