"""The gateway's own TLS, on loopback."""

import ssl

import httpx
import pytest

from attestream import Ledger, Unreachable
from attestream.transport.home import Home
from attestream.transport.settings import Settings
from attestream_services.runtime.startup import CannotStart, gateway_address, gateway_tls
from tests.support.api import run_cli
from tests.support.grpc import export, grpc_address, one_span
from tests.support.secured import write_certificates
from tests.support.stack import Stack


def test_up_serves_https_under_a_certificate_that_does_not_name_its_address(
    tmp_path, nats_server, capsys, monkeypatch
):
    tls = write_certificates(tmp_path / "tls", "localhost")
    flags = ("--auth", "--grpc-port=0", "--tls-cert", tls / "tls.crt", "--tls-key", tls / "tls.key")
    with Stack(tmp_path, nats_server, flags=flags) as stack:
        named = stack.http_url.replace("https://127.0.0.1", "https://localhost")
        assert f"Dashboard {named}\n" in stack.output()
        trusting = ssl.create_default_context(cafile=tls / "ca.crt")
        assert httpx.get(f"{named}/readyz", verify=trusting, trust_env=False).status_code == 200
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{stack.http_url.replace('https', 'http')}/healthz", trust_env=False)

        monkeypatch.setenv("ATTESTREAM_HOME", str(stack.home))
        checks = {each["name"]: each for each in run_cli(capsys, "doctor", "--json").json()["checks"]}
        assert checks["service gateway"]["detail"] == f"it answers at {stack.http_url}"
        token = run_cli(capsys, "token", "create", "--role", "admin").out.strip()
        assert export(grpc_address(stack), one_span(), token, authority=tls / "ca.crt") == ("OK", b"")
        assert export(grpc_address(stack), one_span(), token)[0] == "UNAVAILABLE"
        with Ledger(url=named, ca_file=tls / "ca.crt", token=token, handle_sigterm=False) as remote:
            with remote.run(id="r") as run:
                run.step("work", output="x" * 5_000_000)
            assert remote.flush()
        with Ledger(token=token, handle_sigterm=False) as local:
            [step] = local.steps("r")
        path = f"/api/v1/default/attachments/{step['attachments']['output']['digest']}"
        bearer = {"Authorization": f"Bearer {token}"}
        assert (
            len(httpx.get(named + path, headers=bearer, verify=trusting, trust_env=False).json()) == 5_000_000
        )

        # A client of the home takes the certificate that `up` has left there, and no other.
        file, another = Home(stack.home).addresses_file, write_certificates(tmp_path / "another")
        own, foreign = ((each / "tls.crt").read_text().replace("\n", r"\n") for each in (tls, another))
        file.write_text(file.read_text().replace(own, foreign))
        with (
            Ledger(token=token, handle_sigterm=False) as local,
            pytest.raises(Unreachable, match="certificate"),
        ):
            local.runs()


@pytest.mark.parametrize("command", [["up"], ["serve", "gateway"]])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0", "--auth"], "--behind-tls-proxy"),
        (["--tls-key", "tls.key"], "add --tls-cert"),
        (["--tls-cert", "tls.crt"], "a matching pair"),
        (["--tls-cert", "ca.crt", "--tls-key", "tls.key"], "a matching pair"),
        (["--tls-cert", "absent.crt"], "No such file"),
    ],
)
def test_nothing_listens_without_the_tls_that_it_needs(
    command, flags, message, tmp_path, monkeypatch, capsys, caplog
):
    def no_socket(*arguments, **_):
        raise AssertionError(f"it began to listen on {arguments}")

    monkeypatch.setattr("socket.create_server", no_socket)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    monkeypatch.chdir(write_certificates(tmp_path))
    refused = run_cli(capsys, *command, *flags)
    assert (refused.code, message in " ".join(refused.err.split()) + caplog.text) == (1, True)


def test_a_certificate_allows_an_address_beyond_loopback_but_only_with_tokens(tmp_path):
    write_certificates(tmp_path)
    given = {"http_host": "192.0.2.1", "tls_cert": tmp_path / "tls.crt", "tls_key": tmp_path / "tls.key"}
    assert str(gateway_address(Settings(**given, auth=True))) == "192.0.2.1"
    assert gateway_tls(Settings(**given)).minimum_version >= ssl.TLSVersion.TLSv1_2
    with pytest.raises(CannotStart, match="add --auth"):
        gateway_address(Settings(**given, behind_tls_proxy=True))
