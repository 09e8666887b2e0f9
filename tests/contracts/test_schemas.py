"""The published schemas are current, and agree with the ledger."""

import json
import os
import re
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from jsonschema import Draft7Validator, Draft202012Validator

from attestream_contracts.api.queries import QUERIES
from attestream_contracts.api.wire import Notice, Receipt, Rejection, Results
from attestream_contracts.chains.kinds import EVENT_TYPES
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from contracts.generate import generated_files
from tests.contracts.stories import histories
from tests.support import REPOSITORY, spans
from tests.support.claims import EVERY_TYPE
from tests.support.erasure import content_erased, erased
from tests.support.history import (
    History,
    cancel_requested,
    configured,
    event,
    policy_changed,
    started,
    step,
    stopped,
)
from tests.support.holds import placed, released

CONTRACTS = REPOSITORY / "contracts"
ASYNCAPI = CONTRACTS / "asyncapi.json"
GENERATED = [*sorted(CONTRACTS.glob("schemas/**/*.json")), ASYNCAPI]
EVENTS = [
    placed(run="r"),
    released(),
    *map(json.loads, (REPOSITORY / "examples/incident.jsonl").read_bytes().splitlines()),
    configured(blocked_models=["big"]),
    erased("a" * 64),
    content_erased("erasure/e1"),
    policy_changed(),
    started("r", model="big", profile="default", expects={"tools": ["grep"]}) | {"time": 1779444000},
    event("run.lost", "run/r", {"last_seq": 1}),
    {"type": "run.alive", "subject": "run/r"},
    event("run.gap", "run/r", {"count": 2}),
    event("run.approval_requested", "run/r", {"approval_id": "a", "tool": "pay", "input": {"sum": 1}}),
    event("run.approval_decided", "run/r", {"approval_id": "a", "decision": "approve", "by": "ana"}),
    event("run.approval_withdrawn", "run/r", {"approval_id": "a"}),
    cancel_requested("r", by="ana"),
    step("r", output="x", own=None) | {"private": ["output"]},
    stopped("r", claim=True, summary={"a": ["b"]}, missing=["x", {"label": "y"}]),
    event(
        "notary.claimed",
        "claim/1",
        {"rule": 1, "query": {"kind": "run", "run": "r"}, "answer": "0" * 64}
        | {"as_of": {"origin": "attestream/aa/default/1", "size": 1, "root": ""}},
    ),
    event("notary.epoch_started", "epoch/2", {"epoch": 2, "reason": "A disk failed.", "last_checkpoint": ""}),
    *EVERY_TYPE,
    *spans.events(spans.chat(2, 1, used=7)),
    event("otel.lost", f"otel/{spans.TRACE}", {"last_seq": 1}),
    event("otel.log", f"otel/{spans.TRACE}", {"trace_id": spans.TRACE, "span_id": f"{2:016x}"}),
    event("run.annotated", "run/r", {"note": "Too curt.", "score": 0.4, "labels": {"reviewed": "yes"}}),
    event("run.annotated", f"run/{spans.run_id(2)}", {"score": 1}),
    event("x.note", "notes/n", {"any": [1]}),
]


def validator(name):
    return Draft202012Validator(json.loads((CONTRACTS / f"schemas/{name}.json").read_bytes()))


def test_the_generated_files_are_current():
    stored = {path.relative_to(CONTRACTS).as_posix(): path.read_bytes() for path in GENERATED}
    stale = {name for name, _ in stored.items() ^ generated_files().items()}
    assert not stale, "run `python contracts/generate.py`"


@pytest.mark.parametrize("path", GENERATED, ids=lambda path: path.name)
def test_every_reference_leads_somewhere(path):
    text = path.read_text()
    document = json.loads(text)
    for reference in set(re.findall(r'"\$ref": "#/(.+?)"', text)):
        place = document
        for key in reference.split("/"):
            assert key in place, reference
            place = place[key]


@pytest.fixture(scope="module")
def asyncapi_validator(tmp_path_factory):
    """By AsyncAPI's own schema, which its makers publish on npm."""
    if not shutil.which("npm"):
        missing = "checking the AsyncAPI document needs `npm` on PATH; on Debian, `apt-get install npm`"
        pytest.fail(missing) if os.environ.get("CI") else pytest.skip(missing)
    folder = shutil.copytree(
        REPOSITORY / "tests/contracts/asyncapi", tmp_path_factory.mktemp("npm") / "specs"
    )
    subprocess.run(
        ["npm", "ci", "--prefer-offline", "--ignore-scripts", "--no-audit"], cwd=folder, check=True
    )
    schema = folder / "node_modules/@asyncapi/specs/schemas/3.0.0-without-$id.json"
    return Draft7Validator(json.loads(schema.read_bytes()))


def test_the_asyncapi_document_is_valid(asyncapi_validator):
    asyncapi_validator.validate(json.loads(ASYNCAPI.read_bytes()))


def test_asyncapi_refuses_a_discriminator_as_msgspec_writes_it(asyncapi_validator):
    text, changes = re.subn(r'("discriminator": )(".+?")', r'\1{"propertyName": \2}', ASYNCAPI.read_text())
    assert changes
    assert not asyncapi_validator.is_valid(json.loads(text))


def test_the_asyncapi_document_has_appends_notices_and_every_query_in_its_queue_group():
    channels = json.loads(ASYNCAPI.read_bytes())["channels"]
    queues = {
        each["address"]: each["bindings"]["nats"].get("queue")
        for each in channels.values()
        if each["address"]
    }
    expected = {f"attest.query.{{namespace}}.{query.name}": query.service for query in QUERIES} | {
        "attest.append.{namespace}": "ledger",
        "attest.blob.{namespace}": "ledger",
        "attest.log.{namespace}.{kind}.{id}": None,
        "attest.view.{namespace}.{projection}": None,
        "attest.view.{namespace}.cancel.{id}": None,
        "attest.view.{namespace}.settings": None,
    }
    assert expected.items() <= queues.items()


@pytest.mark.parametrize("name", ["event", "entry", "results", "notice"])
def test_the_schemas_are_json_schema(name):
    Draft202012Validator.check_schema(validator(name).schema)


def test_events_of_every_type_and_their_entries_are_valid():
    assert {sent["type"] for sent in EVENTS} >= EVENT_TYPES.keys()
    events, entries = validator("event"), validator("entry")
    for sent, line in zip(EVENTS, History(*EVENTS).lines, strict=True):
        events.validate(sent)
        entries.validate(json.loads(line))
        if sent["type"] in EVENT_TYPES:
            validator(f"data/{sent['type']}").validate(sent.get("data", {}))


@settings(max_examples=10)
@given(histories)
def test_any_entry_is_valid(history):
    entries = validator("entry")
    for line in history.lines:
        entries.validate(json.loads(line))


@pytest.mark.parametrize(
    "sent",
    [
        event("run.paused", "run/r"),
        event("run.alive", "profile/r"),
        {"type": "run.step", "subject": "run/r"},
        step("r", kind="thought"),
        step("r", **{"$ledger": {}}),
        step("r") | {"extra": 1},
        started("s", budget={"max_steps": -1}),
    ],
)
def test_the_schema_and_the_ledger_refuse_alike(sent):
    assert not validator("event").is_valid(sent)
    assert not History(started("r")).refusal(sent).retryable


def test_answers_and_notices_are_valid():
    results = [Receipt("run/r", 1, "ab", "1", False), Rejection(Refused(Code.BEHIND, "wait").error)]
    validator("results").validate(json.loads(encode(Results(results))))
    validator("notice").validate(json.loads(encode(Notice(["run/r"], "2", None))))
    assert not validator("results").is_valid({"results": [{"seq": 1}]})
