"""A gateway that is stopped, as in a rolling restart, leaves no client waiting and logs no error."""

import json
import socket
import ssl
from http.client import HTTPResponse

import httpx

from tests.support.broker import free_port
from tests.support.secured import Processes, write_certificates
from tests.support.stack import ATTESTREAM

UNFINISHED = (
    b"POST /api/v1/default/events HTTP/1.1\r\nHost: localhost\r\n"
    b"Expect: 100-continue\r\nContent-Length: 9\r\n\r\n"
)


def test_an_idle_client_is_not_waited_for_and_an_unanswered_one_is_told_to_try_again(broker, tmp_path):
    tls, port, probe_port = write_certificates(tmp_path / "tls"), free_port(), free_port()
    flags = ["--http-port", port, "--probe-port", probe_port]
    flags += ["--tls-cert", tls / "tls.crt", "--tls-key", tls / "tls.key"]
    env = {"ATTESTREAM_NATS_URL": broker.url, "ATTESTREAM_HOME": tmp_path}
    trust = ssl.create_default_context(cafile=tls / "ca.crt")
    with (
        Processes(tmp_path) as processes,
        httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=trust, trust_env=False, timeout=60) as http,
    ):
        process = processes.start("gateway", [*ATTESTREAM, "serve", "gateway", *flags], env)
        processes.wait_ready("gateway", probe_port)
        with (
            trust.wrap_socket(
                socket.create_connection(("127.0.0.1", port), 60), server_hostname="127.0.0.1"
            ) as slow,
            slow.makefile("rb") as answer,
        ):
            http.get("/healthz").raise_for_status()  # whose connection then lies idle in the pool
            slow.sendall(UNFINISHED)
            assert b"100 Continue" in answer.readline()
            process.terminate()
            answer.readline()
            with HTTPResponse(slow) as refusal:
                refusal.begin()
                assert (refusal.status, json.load(refusal)["code"]) == (503, "unavailable")
        assert process.wait(60) == 0
        assert "ERROR" not in processes.log("gateway")
