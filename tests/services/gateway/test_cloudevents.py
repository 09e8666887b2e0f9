import json

import pytest
from cloudevents.core.bindings.http import to_binary_event, to_structured_event
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from cloudevents.v1.http import from_json

from tests.support.history import History, event, started
from tests.support.spans import chat, events

ATTRIBUTES = {"type": "x.seen", "source": "/shop", "subject": "run/café 1", "id": "1"}
HEADERS = {"ce-specversion": "1.0", "ce-type": "x.seen", "ce-subject": "run/r"}


@pytest.fixture
def post(stack, api):
    return lambda body, headers: stack.http.post(
        f"/api/v1/{api.namespace}/events", content=body, headers=headers
    )


def entries(api):
    entries = [json.loads(line) for line in api.get("/log", content=True).content.splitlines()]
    for entry in entries:
        entry["data"]["$ledger"].pop("sealed", None)
    return entries


def cloud(**fields):
    return {"specversion": "1.0", **ATTRIBUTES, **fields}


@pytest.mark.parametrize(
    ("content_type", "data", "stored", "key"),
    [
        ("application/json", {"n": 1}, {"n": 1}, None),
        ("text/plain", "héllo", {"value": "héllo"}, "value"),
        ("image/png", b"\x89PNG", {"data_base64": "iVBORw=="}, "data_base64"),
    ],
)
def test_the_sdks_two_modes_give_one_entry(post, api, content_type, data, stored, key):
    extra = {"tenant": "100% ü", "dataschema": "urn:seen", "datacontenttype": content_type}
    sent = CloudEvent(ATTRIBUTES | extra, data)
    messages = (to_binary_event(sent), to_structured_event(sent))
    results = [post(message.body, message.headers).json()["results"][0] for message in messages]
    assert [result["duplicate"] for result in results] == [False, True]
    (entry,) = entries(api)
    assert {name: entry[name] for name in ATTRIBUTES} == ATTRIBUTES
    kept = extra | {"data": key} if key else {"tenant": "100% ü", "dataschema": "urn:seen"}
    assert entry["data"] == stored | {"$ledger": {"cloudevent": kept}}


def test_a_batch_may_be_empty_and_each_event_has_its_result(post):
    batch = {"Content-Type": "application/cloudevents-batch+json; charset=utf-8", "ce-id": "ignored"}
    answer = post(json.dumps([cloud(), cloud(specversion="0.3")]), batch)
    assert (answer.status_code, ["error" in each for each in answer.json()["results"]]) == (
        207,
        [False, True],
    )
    assert post("[]", batch).json() == {"results": []}


def test_binary_mode_takes_quoted_headers_private_fields_and_json_without_a_content_type(post, api):
    headers = HEADERS | {"ce-type": "run.started", "ce-private": "input, task", "ce-source": '"a \\"b\\""'}
    assert post('{"input": "secret",\n "role": "analyst"}', headers).status_code == 200
    (entry,) = entries(api)
    assert (entry["source"], entry["data"]["role"]) == ('a "b"', "analyst")
    assert entry["data"]["$ledger"]["attachments"].keys() == {"input"}


@pytest.mark.parametrize(
    ("body", "headers", "cause"),
    [
        ("", {"ce-type": "x.seen"}, "add ce-specversion"),
        ("", HEADERS | {"ce-source": "%ff"}, "not UTF-8"),
        ("{}", HEADERS | {"ce-data": "1"}, "repeats another header or the body"),
        ('{}, "type": "x.other"', HEADERS | {"Content-Type": "application/json"}, "not valid JSON"),
        ("{}", HEADERS | {"ce-type": "run.started", "Content-Type": "text/plain"}, "must be a JSON object"),
    ],
)
def test_a_bad_binary_request_is_told_why(post, body, headers, cause):
    answer = post(body, headers)
    assert answer.is_client_error
    assert cause in answer.text


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (event("x.seen", "run/r", tenant="a"), "unknown field `tenant`"),
        (event("x.seen", "run/r", {"specversion": "1.0"}, tiem="1"), "unknown field `tiem`"),
        (cloud(privat=["input"]), "'privat' is no CloudEvents attribute"),
        (cloud(run_id="r"), "'run_id' is no CloudEvents attribute"),
        (cloud(ratio=1.5), "'ratio' is no CloudEvents attribute"),
        (cloud(data={}, data_base64=""), "both data and data_base64"),
        (cloud(data_base64="é"), "not Base64"),
        ([cloud()], "an event is an object"),
    ],
)
def test_what_could_be_lost_is_refused(sent, cause):
    assert cause in History().refusal(sent).message


@pytest.mark.parametrize(
    ("fields", "data"),
    [
        (
            {"data": [1], "seq": 9, "unset": None},
            {"value": [1], "$ledger": {"cloudevent": {"data": "value", "seq": 9}}},
        ),
        ({"data_base64": "eyJuIjoxfQ==", "datacontenttype": "application/json"}, {"n": 1, "$ledger": {}}),
    ],
)
def test_structured_data_and_extensions_are_kept(fields, data):
    record = History().add(cloud(**fields))
    notes = data["$ledger"] | {"sealed": record.notes.sealed}
    assert (record.entry.seq, json.loads(bytes(record.entry.data))) == (1, data | {"$ledger": notes})


def test_the_sdk_reads_stored_entries():
    for line in History(started("r", input="why"), cloud(data="text", tenant="a"), *events(chat(1))).lines:
        stored, read = json.loads(line), JSONFormat().read(CloudEvent, line)
        assert (read.get_id(), read.get_extension("seq")) == (stored["id"], stored["seq"])
        assert read.get_data() == from_json(line).data == stored["data"]
