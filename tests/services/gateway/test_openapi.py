import json

import pytest
from jsonschema import Draft202012Validator

from attestream_services.gateway.app import create_app
from tests.support import REPOSITORY
from tests.support.claims import EVERY_TYPE
from tests.support.history import started, step

PREFIX = "/api/v1/{namespace}"
EVENTS = [json.loads(line) for line in (REPOSITORY / "examples/incident.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def document(stack):
    return stack.http.get("/openapi.json").json()


def validator(document, schema):
    return Draft202012Validator(schema | {"components": document["components"]})


def check(document, path, response):
    described = document["paths"][path][response.request.method.lower()]["responses"]
    media_type = response.headers["content-type"].partition(";")[0]
    schema = described.get(str(response.status_code), described.get("default"))["content"][media_type][
        "schema"
    ]
    if media_type.endswith("json"):
        validator(document, schema).validate(response.json())


def test_the_document_covers_every_route(document):
    routed = {route.path_format for route in create_app(None).routes}
    assert document["paths"].keys() == routed - {"/openapi.json", "/", "/dashboard/{name}"}
    for schema in document["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)


def test_real_answers_and_refusals_of_every_read_fit_the_document(api, stack, document):
    api.record(*EVENTS, step("triage", output="secret") | {"private": ["output"]})
    digest = api.read("/runs/triage/steps")["steps"][-1]["attachments"]["output"]["digest"]
    values = {"namespace": api.namespace, "kind": "run", "id": "logs", "run": "follow-up", "digest": digest}
    values |= {"profile": "default", "axis": "risk_tolerance"}
    values |= {"old_size": 1, "other": "triage"}
    api.record(*EVERY_TYPE)
    values |= {"tracking": "inbox", "knowledge": "kb", "proposal": "p1"}
    api.record(started("chat", input="Why?", labels={"conversation": "c"}), step("chat", kind="tool"))
    values |= {"policy": "workflow_policy", "conversation": "c"}
    for path in ("/healthz", "/readyz", "/api/v1/namespaces"):
        check(document, path, stack.http.get(path))
    reads = {
        path for path, methods in document["paths"].items() if path.startswith(PREFIX) and "get" in methods
    }
    for path in reads - {f"{PREFIX}/{name}" for name in ("live", "notices", "tokens")}:
        for params, status in (({"after": "latest"}, 200), ({"typo": "1"}, 400)):
            needed = {"model": "gpt-4o"} if path.endswith("/rates") else {}
            response = stack.http.get(path.format(**values), params=params | needed)
            assert response.status_code == status, path
            check(document, path, response)


def test_real_requests_and_their_results_fit_the_document(api, document):
    path = f"{PREFIX}/events"
    request = validator(
        document, document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    )
    assert request.is_valid(EVENTS)
    assert not request.is_valid(step("r", name=5))
    responses = [
        api.post(*EVENTS),
        api.post(started("r"), step("no")),
        api.post(step("no")),
        api.post(body=""),
    ]
    assert [each.status_code for each in responses] == [200, 207, 409, 400]
    for response in responses:
        check(document, path, response)


def test_a_routes_parameters_are_described_as_they_are_checked(document):
    parameters = {
        each["name"]: each["schema"] for each in document["paths"][f"{PREFIX}/runs"]["get"]["parameters"]
    }
    for name, taken, refused in (("limit", 1, 0), ("state", ["lost"], ["done"]), ("label", ["a", "b"], [1])):
        schema = validator(document, parameters[name])
        assert (schema.is_valid(taken), schema.is_valid(refused)) == (True, False), name
