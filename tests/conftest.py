import os
from contextlib import closing
from functools import partial
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

from attestream_services.ops.up.nats_server import find_nats_server
from tests.support import REPOSITORY
from tests.support.api import Api, run_cli
from tests.support.broker import ContainerBroker, ProcessBroker, docker_runs
from tests.support.first_release import find_old_nats_server
from tests.support.services import Services
from tests.support.stack import Stack

# The same examples on every run, and no limit that a busy machine could trip.
settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _no_real_settings(tmp_path_factory):
    """No test or fixture sees the user's settings, and even the default home is a temporary one."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.upper().startswith("ATTESTREAM_")]:
            patch.delenv(name)
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ATTESTREAM_HOME", str(tmp_path_factory.getbasetemp() / "homes" / uuid4().hex))


@pytest.fixture(scope="session")
def nats_server():
    """The path of the nats-server program."""
    return find_nats_server()


@pytest.fixture(scope="session")
def old_nats_server():
    """The 2.10.27 of the first release, which Debian 13 has. None where that cannot be had."""
    return find_old_nats_server()


@pytest.fixture
def broker(request, tmp_path_factory):
    """A fresh, empty JetStream server."""
    if docker_runs():
        server = ContainerBroker()
    else:
        server = ProcessBroker(request.getfixturevalue("nats_server"), tmp_path_factory.mktemp("broker"))
    with closing(server):
        server.start()
        yield server


@pytest.fixture
def process_broker(nats_server, tmp_path):
    """A fresh server that is never a container, with its files in `tmp_path`."""
    with closing(ProcessBroker(nats_server, tmp_path)) as server:
        server.start()
        yield server


@pytest.fixture
async def services(broker, tmp_path):
    """Starts services in this process, on a broker of their own."""
    async with Services(broker.url, tmp_path / "home") as running:
        yield running


@pytest.fixture(scope="session")
def stack(tmp_path_factory, nats_server):
    """The whole system, shared between tests: keep to your `namespace`, and kill nothing."""
    with Stack(tmp_path_factory.mktemp("stack"), nats_server) as running:
        yield running


@pytest.fixture
def own_stack(tmp_path_factory, nats_server):
    """The whole system, for one test to break."""
    with Stack(tmp_path_factory.mktemp("stack"), nats_server) as running:
        yield running


@pytest.fixture
def namespace():
    return f"t{uuid4().hex[:12]}"


@pytest.fixture
def api(stack, namespace):
    """The test's namespace of the shared stack, over HTTP."""
    return Api(stack, namespace)


@pytest.fixture
def cli(stack, namespace, capsys, monkeypatch):
    """Runs a command in this process, on the test's namespace of the shared stack."""
    monkeypatch.setenv("ATTESTREAM_HOME", str(stack.home))
    monkeypatch.setenv("ATTESTREAM_NAMESPACE", namespace)
    return partial(run_cli, capsys)


@pytest.fixture(scope="session")
def samples():
    """Files that other tools wrote. They are not part of the repository."""
    folder = REPOSITORY.parent / "shared" / "samples"
    if not folder.is_dir():
        pytest.skip(f"the sample files of other tools are not at {folder}")
    return folder
