import re
import subprocess
from contextlib import contextmanager

import httpx

from tests.support import wait_until
from tests.support.history import started
from tests.support.stack import ATTESTREAM


@contextmanager
def serving(output, *names):
    with output.open("wb") as stream:
        process = subprocess.Popen([*ATTESTREAM, "serve", *names], stdout=stream, stderr=stream)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def test_one_process_serves_several_services_and_stops_cleanly_without_its_broker(
    broker, tmp_path, monkeypatch
):
    monkeypatch.setenv("ATTESTREAM_NATS_URL", broker.url)
    output = tmp_path / "output"
    with serving(output, "ledger", "lineage", "gateway", "--http-port", "0") as process:
        wait_until(lambda: output.read_text().count("is serving") == 3)
        url = re.search(r"http://127\.0\.0\.1:\d+", output.read_text())[0]
        with httpx.Client(base_url=f"{url}/api/v1/default", trust_env=False, timeout=60) as http:
            assert http.post("/events", json=started("r")).status_code == 200
            assert http.get("/runs?after=latest").json()["total"] == 1
            broker.kill()
            assert http.get("/runs").status_code == 503
        process.terminate()
        assert process.wait(30) == 0
    assert "Traceback" not in output.read_text()


def test_a_service_that_waits_for_its_broker_says_so_and_can_be_stopped(broker, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTESTREAM_NATS_URL", broker.url)
    broker.kill()
    output = tmp_path / "output"
    with serving(output, "ledger") as process:
        wait_until(lambda: "ledger is waiting for the broker" in output.read_text())
        process.terminate()
        assert process.wait(30) == 0
    assert "Traceback" not in output.read_text()
