"""Every operation of the OpenAPI document, so that a new route cannot be forgotten."""

import re

import httpx
import pytest
from litestar import get

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import QUERIES
from attestream_services.gateway.app import create_app
from attestream_services.ops.up.access import as_services
from tests.support.history import started

ROLES = {"producer", "reader", "operator", "admin"}
OPEN = {"GET /healthz", "GET /readyz"}
# Written out here, and not taken from the gateway's own table. Any other operation is a reader's.
ALLOWED = {
    **dict.fromkeys(("POST /events", "POST /v1/traces", "POST /v1/logs"), ROLES - {"reader"}),
    **dict.fromkeys(("GET /tokens", "POST /tokens", "DELETE /tokens/{token_id}"), frozenset({"admin"})),
    **dict.fromkeys(("GET /webhooks", "POST /webhooks", "DELETE /webhooks/{webhook}"), frozenset({"admin"})),
    **{f"POST /queries/{name}": {"admin"} for name in ("webhooks", "add_webhook", "remove_webhook")},
    "GET /rates": ROLES,
    **dict.fromkeys(("GET /api/v1/whoami", "GET /api/v1/namespaces", "GET /settings", "GET /notices"), ROLES),
    **dict.fromkeys((f"GET /runs/{{run}}{rest}" for rest in ("", "/steps", "/cancellation")), ROLES),
    "GET /knowledge/{knowledge}/proposals/{proposal}": ROLES,
    **{
        f"POST /queries/{name}": ROLES
        for name in ("settings", "ledger_id", "rates", "run", "steps", "cancellation", "proposal")
    },
    **dict.fromkeys(("GET /runs/{run}/messages", "GET /conversations/{conversation}"), ROLES),
    **dict.fromkeys(("POST /queries/messages", "POST /queries/conversation"), ROLES),
    "GET /metrics": set(),
    "POST /queries/cosign": {"operator", "admin"},
    **dict.fromkeys(("POST /erasures/preview", "POST /erasures"), frozenset({"operator", "admin"})),
}
NO_NAMESPACE = {"GET /api/v1/whoami", "GET /api/v1/namespaces"}

MONITORS = {
    *NO_NAMESPACE,
    *(
        f"GET /{path}"
        for path in ("log", "chains/{kind}/{id}", "checkpoint", "keys", "cosigned", "witnesses")
    ),
    "GET /consistency/{old_size}",
    *(f"POST /queries/{name}" for name in ("lines", "checkpoint", "keys", "consistency")),
    *(f"POST /queries/{name}" for name in ("cosigned", "witnesses", "offer", "cosign")),
}


def operations(stack):
    for template, methods in stack.http.get("/openapi.json").json()["paths"].items():
        names = [query.name for query in QUERIES] if "{name}" in template else [""]
        for method in methods:
            yield from ((method.upper(), template.replace("{name}", name)) for name in names)


def answer(stack, method, template, namespace, headers):
    """The status, and the code of a refusal. A stream is left as soon as it has begun."""
    path = re.sub(r"{\w+}", "1", template.replace("{namespace}", namespace))
    headers = {"Attestream-Namespace": namespace, "Content-Type": "application/json", **headers}
    with stack.http.stream(method, path, headers=headers) as response:
        if response.status_code not in (401, 403):
            return "let in" if response.status_code < 500 else response.status_code
        response.read()
        assert (response.status_code == 401) == response.headers.get("www-authenticate", "").startswith(
            "Bearer"
        )
        return response.status_code, response.json()["code"]


def test_each_route_turns_away_no_token_a_revoked_one_the_wrong_role_and_the_wrong_namespace(
    guarded, bearer, namespace
):
    own = {role: bearer(role) for role in (*ROLES, "monitor")}
    revoked, stranger = bearer("admin"), bearer("admin", f"{namespace}-other")
    assert own["admin"].request("DELETE", f"tokens/{revoked.id}").status_code == 200
    senders = {"nobody": {}, "revoked": revoked.headers, "stranger": stranger.headers}
    senders |= {role: token.headers for role, token in own.items()}
    walked = set()
    for method, template in operations(guarded):
        walked.add(name := f"{method} {template.removeprefix('/api/v1/{namespace}')}")
        allowed = {*ALLOWED.get(name, ROLES - {"producer"}), *(["stranger"] if name in NO_NAMESPACE else [])}
        allowed |= {"monitor"} if name in MONITORS else set()
        expected = {sender: "let in" if sender in allowed else (403, "forbidden") for sender in senders}
        expected |= dict.fromkeys(("nobody", "revoked"), (401, "unauthenticated"))
        given = {sender: answer(guarded, method, template, namespace, senders[sender]) for sender in senders}
        assert given == (dict.fromkeys(senders, "let in") if name in OPEN else expected), name
    assert walked > {*ALLOWED, *OPEN, *MONITORS}


def test_what_the_document_leaves_out_is_open_and_gives_only_the_dashboards_files(guarded):
    described = guarded.http.get("/openapi.json").json()["paths"].keys()
    assert {route.path_format for route in create_app(None).routes} - described == {
        "/",
        "/dashboard/{name}",
        "/openapi.json",
    }
    paths = ("/", "/dashboard/js/main.js", "/dashboard/%2e%2e/__init__.py", "/dashboard/..%2f__init__.py")
    assert [guarded.http.get(path).status_code for path in paths] == [200, 200, 404, 404]


def test_metrics_and_the_details_of_readiness_need_a_reader_of_all_namespaces(guarded, bearer):
    scraper = bearer("reader", "*")
    assert "attestream_" in scraper.get("/metrics").text
    assert scraper.get("/readyz").json()["services"]["lineage"].keys() > {"ready"}
    assert bearer("producer", "*").get("/metrics").status_code == 403
    for response in (guarded.http.get("/readyz"), bearer("admin").get("/readyz")):
        assert {field for status in response.json()["services"].values() for field in status} == {"ready"}


def test_head_is_guarded_as_get_is(guarded, bearer, namespace):
    assert guarded.http.head(f"/api/v1/{namespace}/runs").status_code == 401
    assert [bearer(role).request("HEAD", "runs").status_code for role in ("producer", "reader")] == [403, 200]


@pytest.fixture
def root(bearer):
    return bearer("admin", "*")


async def test_a_route_with_no_stated_role_is_closed_to_every_token(guarded, root):
    @get("/new")
    async def new() -> str:
        return "let in"

    async with Client(as_services(Settings(home=guarded.home))) as client:
        app = create_app(client, auth=True)
        app.register(new)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1") as http:
            statuses = [(await http.get("/new", headers=each)).status_code for each in ({}, root.headers)]
    assert statuses == [401, 403]


def test_a_token_counts_only_in_the_authorization_header(guarded, bearer):
    token, other = bearer("admin"), bearer("admin")
    attempts = [
        {"params": {"access_token": token.text}},
        {"headers": {"Cookie": f"token={token.text}"}},
        {"headers": {"Authorization": token.text}},
        {"headers": {"Authorization": "Bearer"}},
        {"headers": {"Authorization": f"Bearer {token.text[:-1]}"}},
        {"headers": {"Authorization": f"Bearer {other.text.replace(other.id, token.id)}"}},
        {"headers": {"Authorization": f"Bearer {token.text.replace(token.id, '0' * 16)}"}},
        {"headers": {"Authorization": "Bearer é".encode()}},
    ]
    for attempt in attempts:
        response = guarded.http.post(token.url("events"), json=started("r"), **attempt)
        assert response.status_code == 401, attempt
        assert token.text[-40:-1] not in response.text
    spelt = {"Authorization": f"bearer  {token.text}", "Host": "ledger.example.com"}
    expected = {"auth": True, "id": token.id, "role": "admin", "namespace": token.namespace}
    assert guarded.http.get("/api/v1/whoami", headers=spelt).json() == expected


def test_without_auth_the_gateway_says_so_and_deals_out_no_token(stack, namespace):
    assert stack.http.get("/api/v1/whoami").json() == {"auth": False}
    assert stack.http.post(f"/api/v1/{namespace}/tokens", json={"role": "admin"}).status_code == 403
