import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.faults.erasure import files_left_at_the_deadline


@pytest.fixture(scope="session")
def files_left(nats_server, tmp_path_factory):
    """A future of the files in which a cluster still has an erased key at its deadline."""
    erased, given_up, folder = threading.Event(), threading.Event(), tmp_path_factory.mktemp("erasure")
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(files_left_at_the_deadline, nats_server, folder, erased, given_up)
        future.add_done_callback(lambda _: erased.set())
        erased.wait()  # so that its services, which run in this process, meet no other test's patches
        yield future
        given_up.set()


@pytest.fixture(scope="session", autouse=True)
def _erase_first(request):
    """nats-server compacts that log every two minutes, whatever its settings. Other tests run meanwhile."""
    if any("files_left" in item.fixturenames for item in request.session.items):
        request.getfixturevalue("files_left")
