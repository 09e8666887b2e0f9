import os
import shutil
import subprocess
import sys
import textwrap
from contextlib import ExitStack, closing

import pytest

from attestream import Ledger
from attestream.testing import AsyncRecordingLedger, RecordingLedger
from attestream.transport.home import Home
from attestream.transport.settings import Settings
from tests.client.relay import Relay

PRELUDE = "import os, signal, sys, time\nfrom attestream import *\n"


@pytest.fixture
def ledger():
    return RecordingLedger()


@pytest.fixture
def async_ledger():
    return AsyncRecordingLedger()


@pytest.fixture
def relay(stack):
    """The shared broker, by a way that the test can cut."""
    with closing(Relay(stack.nats_url)) as running:
        yield running


@pytest.fixture
def connect(stack, namespace):
    """Makes real ledgers on the shared stack. Their spool is in the test's own home."""
    with ExitStack() as ledgers:

        def make(**options):
            defaults = {"nats_url": stack.nats_url, "namespace": namespace, "handle_sigterm": False}
            return ledgers.enter_context(Ledger(**defaults | options))

        yield make


@pytest.fixture
def send_spool(stack, connect):
    """As if the shared stack were an `up` that starts on the test's home. Gives a ledger of that home."""

    def send():
        Settings().home.mkdir(parents=True, exist_ok=True)
        shutil.copy(Home(stack.home).addresses_file, Settings().home)
        ledger = connect(nats_url="")
        assert ledger.flush()
        return ledger

    return send


@pytest.fixture
def script(stack, namespace, tmp_path):
    """Starts Python on some code. With `nats_url=""` it finds no broker."""
    processes = []

    def start(code, nats_url=stack.nats_url, **variables):
        path = tmp_path / f"script{len(processes)}.py"
        path.write_text(PRELUDE + textwrap.dedent(code))
        env = os.environ | {"ATTESTREAM_NATS_URL": nats_url, "ATTESTREAM_NAMESPACE": namespace} | variables
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen([sys.executable, "-u", path], env=env, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
