"""These run in the frameworks' environment, against the ledger of `ATTESTREAM_HOME`."""

import ssl
import subprocess
import sys
from uuid import uuid4

import pytest

from attestream import Ledger
from attestream.integrations import langchain, openai_agents, pydantic_ai
from tests.frameworks.model import MockModel

_CANCELLER = """
import sys
from attestream import Ledger
for line in sys.stdin:
    namespace, run = line.split()
    with Ledger(namespace=namespace, strict=True) as ledger:
        ledger.cancel(run, by="on-call")
    print(flush=True)
"""


@pytest.fixture(scope="session")
def _served_model():
    with MockModel() as model, pytest.MonkeyPatch.context() as patch:
        # Each client would spend 30 ms on loading certificates, and none needs one.
        for loader in ("load_verify_locations", "set_default_verify_paths"):
            patch.setattr(ssl.SSLContext, loader, lambda *_, **__: None)
        yield model


@pytest.fixture
def model(_served_model, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", _served_model.url)
    _served_model.script()
    return _served_model


@pytest.fixture
def ledger(model):
    with Ledger(namespace=f"t{uuid4().hex[:12]}", handle_sigterm=False) as ledger:
        for integration in (langchain, openai_agents, pydantic_ai):
            integration.instrument(ledger, mutating=["refund"])
        yield ledger
        assert ledger.flush()


@pytest.fixture(scope="session")
def _canceller():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", _CANCELLER], **pipes) as process:
        yield process


@pytest.fixture
def cancel_elsewhere(_canceller, ledger):
    """Has another process ask a run to stop."""

    def cancel(run_id):
        assert ledger.flush()
        print(ledger.namespace, run_id, file=_canceller.stdin)
        assert _canceller.stdout.readline()

    return cancel
