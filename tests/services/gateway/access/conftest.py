import asyncio
from functools import partial
from typing import NamedTuple

import pytest

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.api.access import NewToken
from attestream_services.ops.up.access import as_services
from attestream_services.runtime.jetstream.tokens import TokenBucket
from tests.support.api import run_cli
from tests.support.stack import Stack


class Bearer(NamedTuple):
    """Requests with one token. Paths that do not begin with a slash lie under its namespace."""

    stack: Stack
    id: str
    text: str
    namespace: str

    @property
    def headers(self):
        return {"Authorization": f"Bearer {self.text}"}

    def url(self, path):
        return path if path.startswith("/") else f"/api/v1/{self.namespace}/{path}"

    def request(self, method, path, headers=(), **options):
        return self.stack.http.request(
            method, self.url(path), headers=self.headers | dict(headers), **options
        )

    def get(self, path, **params):
        return self.request("GET", path, params=params)

    def post(self, *events):
        return self.request("POST", "events", json=events)

    def record(self, *events):
        response = self.post(*events)
        assert response.status_code == 200, response.text
        return response.json()["results"]

    def read(self, path):
        response = self.get(path, after="latest")
        assert response.status_code == 200, response.text
        return response.json()


@pytest.fixture(scope="session")
def guarded(tmp_path_factory, nats_server):
    """The whole system under `--auth`, shared between tests."""
    stack = Stack(tmp_path_factory.mktemp("guarded"), nats_server, flags=["--auth", "--grpc-port=0"])
    stack.env["ATTESTREAM_WEBHOOK_NETWORKS"] = "127.0.0.1"
    with stack:
        yield stack


@pytest.fixture
def cli(guarded, namespace, capsys, monkeypatch):
    monkeypatch.setenv("ATTESTREAM_HOME", str(guarded.home))
    monkeypatch.setenv("ATTESTREAM_NAMESPACE", namespace)
    return partial(run_cli, capsys)


@pytest.fixture
def bearer(guarded, namespace):
    """Makes a token, by default for the test's namespace."""

    async def create(namespace, wanted):
        async with Client(as_services(Settings(home=guarded.home))) as client:
            return await TokenBucket(await client.link()).create(namespace, wanted)

    def make(role, namespace=namespace, **terms):
        issued = asyncio.run(create(namespace, NewToken(role, **terms)))
        return Bearer(guarded, issued.id, issued.token, namespace)

    return make
