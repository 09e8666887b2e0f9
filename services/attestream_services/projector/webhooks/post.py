"""One signed request to a receiver, as Standard Webhooks has it.

A name is resolved once, and the connection goes to an address that was checked. So no proxy is used, no
redirect is followed, and a name that changes its answer gains nothing.
"""

import asyncio
import os
import socket
import ssl
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from functools import cache

import standardwebhooks

from attestream.transport.http import CONNECT_TIMEOUT_S, FAILURES, Connection, Request
from attestream_contracts.webhooks.hooks import Network, Target, may_connect

TIMEOUT_S = 15.0


class Undelivered(Exception):
    """The message says why. It is logged and shown, so it holds nothing of the receiver's address."""

    def __init__(self, why: str, wait_s: float = 0.0) -> None:
        super().__init__(why)
        self.wait_s = wait_s


class NotAllowed(Undelivered):
    def __init__(self) -> None:
        super().__init__(
            "the receiver's address is private, loopback or link-local. To allow it, name it or its network "
            "in ATTESTREAM_WEBHOOK_NETWORKS where `up` or the lineage service is started"
        )


async def resolve(host: str, port: int) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


async def addresses_of(target: Target, allowed: Sequence[Network]) -> list[str]:
    """Those that may be connected to. Raises `NotAllowed` if there are none."""
    if found := [each for each in await resolve(target.host, target.port) if may_connect(each, allowed)]:
        return found
    raise NotAllowed


async def post(target: Target, secret: str, message_id: str, body: bytes, allowed: Sequence[Network]) -> None:
    """Raises `Undelivered`."""
    now = datetime.now(UTC)
    headers = {
        "Host": target.authority,
        "User-Agent": "attestream",
        "Content-Type": "application/json",
        "Connection": "close",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": standardwebhooks.Webhook(secret).sign(message_id, now, body),
    }
    try:
        async with asyncio.timeout(TIMEOUT_S):
            with closing(await _connect(target, await addresses_of(target, allowed))) as connection:
                await connection.send(Request("POST", target.path, headers, body, TIMEOUT_S))
    except FAILURES as error:
        raise Undelivered(f"the receiver cannot be reached: {_cause(error)}") from None
    status, wait = connection.head.status, connection.head.headers.get("Retry-After", "")
    if not 200 <= status < 300:
        why = f"the receiver answers with the status {status}"
        redirected = (
            "; redirects are not followed, so add the URL that it names" if status // 100 == 3 else ""
        )
        raise Undelivered(why + redirected, float(wait) if wait.isdecimal() else 0.0)


async def _connect(target: Target, addresses: list[str]) -> Connection:
    tls, name = (_tls(), target.host) if target.scheme == "https" else (None, None)
    try:
        async with asyncio.timeout(CONNECT_TIMEOUT_S):
            streams = await asyncio.open_connection(addresses[0], target.port, ssl=tls, server_hostname=name)
    except OSError:
        if len(addresses) == 1:
            raise
        return await _connect(target, addresses[1:])
    return Connection(*streams)


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _cause(error: Exception) -> str:
    match error:
        case ssl.SSLError():
            return f"TLS failed ({getattr(error, 'reason', None) or 'no reason given'})"
        case socket.gaierror():
            return "its name does not resolve"
        case TimeoutError():
            return "timed out"
        case OSError(errno=int(number)):
            return os.strerror(number)
    return "it gives no answer in HTTP"
