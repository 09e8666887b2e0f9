"""One request. Names are resolved by a stub, and connections go only to the test's own receivers."""

import asyncio
import ssl
from ipaddress import ip_network

import pytest

from attestream_contracts.webhooks.hooks import read_url
from attestream_services.projector.webhooks import post
from tests.support.receiver import Receiver
from tests.support.secured import write_certificates

SECRET, LOOPBACK = "whsec_c2VjcmV0c2VjcmV0c2VjcmV0c2VjcmV0", [ip_network("127.0.0.1")]


@pytest.fixture
def names(monkeypatch):
    """What `receiver.test` resolves to, each time that it is asked."""
    answers, connect = [], asyncio.open_connection

    async def resolve(host, port):
        assert host == "receiver.test"
        return answers.pop(0)

    def only_to_loopback(host, *args, **options):
        assert host == "127.0.0.1"
        return connect(host, *args, **options)

    monkeypatch.setattr(post, "resolve", resolve)
    monkeypatch.setattr(asyncio, "open_connection", only_to_loopback)
    return answers


async def send(receiver, allowed=LOOPBACK, scheme="http"):
    await post.post(read_url(f"{scheme}://receiver.test:{receiver.port}/a?b"), SECRET, "m", b"[1]", allowed)


async def test_the_address_that_was_checked_is_the_one_that_is_connected_to(names):
    names += [["10.0.0.1", "127.0.0.1"], ["10.0.0.1"], ["127.0.0.1"]]
    with Receiver() as receiver:
        await send(receiver)
        for allowed in (LOOPBACK, []):
            with pytest.raises(post.NotAllowed, match="ATTESTREAM_WEBHOOK_NETWORKS"):
                await send(receiver, allowed)
    (request,) = receiver.requests
    assert (request.path, request.headers["Host"]) == ("/a?b", f"receiver.test:{receiver.port}")
    assert receiver.messages(SECRET) == [[1]]


async def test_no_redirect_is_followed_and_no_proxy_is_used(names, monkeypatch):
    names.append(["127.0.0.1"])
    with Receiver() as other, Receiver(307, {"Location": other.url, "Retry-After": "7"}) as receiver:
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{other.port}")
        with pytest.raises(post.Undelivered, match="307; redirects are not followed") as failure:
            await send(receiver)
    assert (other.requests, failure.value.wait_s) == ([], 7)


async def test_a_certificate_must_be_trusted_for_the_name(names, tmp_path, monkeypatch):
    names += [["127.0.0.1"]] * 2
    folder, tls = write_certificates(tmp_path, "receiver.test"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(folder / "tls.crt", folder / "tls.key")
    with Receiver(tls=tls) as receiver:
        with pytest.raises(post.Undelivered, match=r"TLS failed \(CERTIFICATE_VERIFY_FAILED\)$"):
            await send(receiver, scheme="https")
        monkeypatch.setattr(post, "_tls", lambda: ssl.create_default_context(cafile=folder / "ca.crt"))
        await send(receiver, scheme="https")
    assert receiver.messages(SECRET) == [[1]]
