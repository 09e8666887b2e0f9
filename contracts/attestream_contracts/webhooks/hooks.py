"""A webhook, and the addresses to which one may send."""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec

from attestream_contracts.errors import Code, Refused

Occasion = Literal["lost", "failed", "flagged", "cost", "approval", "alarm"]
BodyFormat = Literal["standard", "slack"]
Network = IPv4Network | IPv6Network

MAX_WEBHOOKS = 32
"""In one namespace."""
MAX_URL_CHARS = 2000

_PORTS = {"http": 80, "https": 443}
_NAT64 = IPv6Network("64:ff9b::/96")


class Webhook(msgspec.Struct, frozen=True, kw_only=True):
    """All of a webhook but its secret, and its URL's path, which for many receivers is one."""

    id: str
    origin: str
    on: tuple[Occasion, ...]
    cost_usd: float | None = None
    format: BodyFormat = "standard"
    created_at: str
    delivered_at: str | None = None
    """When its receiver last took a message."""
    problem: str | None = None
    """Why the last attempt failed, if it did."""


class IssuedWebhook(Webhook, frozen=True, kw_only=True):
    """A new webhook, with the secret by which its receiver checks each message."""

    secret: str

    def __repr__(self) -> str:
        return f"IssuedWebhook(id={self.id!r})"


class Webhooks(msgspec.Struct, frozen=True):
    """Webhooks, oldest first."""

    webhooks: list[Webhook]


class Target(NamedTuple):
    scheme: str
    authority: str
    host: str
    port: int
    path: str
    """With the query."""

    @property
    def origin(self) -> str:
        return f"{self.scheme}://{self.authority}"


def read_url(url: str) -> Target:
    """A URL can hold a secret, so no refusal repeats it."""
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = re.fullmatch(f"[!-~]{{1,{MAX_URL_CHARS}}}", url) and "@" not in parts.netloc
        if is_plain and parts.scheme in _PORTS and parts.hostname and parts.port != 0:
            parts.hostname.encode("idna")  # which refuses an empty or overlong part of a name
            path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            return Target(
                parts.scheme, parts.netloc, parts.hostname, parts.port or _PORTS[parts.scheme], path
            )
    raise Refused(
        Code.INVALID_REQUEST,
        "that is no webhook's URL; write https://HOST[:PORT][/PATH], or http://, with no user or password, "
        f"in at most {MAX_URL_CHARS:,} characters of ASCII, and a space as %20",
    )


def occasions(on: Iterable[Occasion], cost_usd: float | None) -> tuple[Occasion, ...]:
    """An amount is enough to ask for `cost`."""
    chosen = set(on)
    if cost_usd is not None:
        chosen.add("cost")
    elif "cost" in chosen:
        raise Refused(Code.INVALID_REQUEST, "a webhook on cost needs an amount; give it one, in dollars")
    if not chosen:
        raise Refused(Code.INVALID_REQUEST, "a webhook needs something to tell of; name it, such as failed")
    return tuple(sorted(chosen))


def may_connect(address: str, allowed: Iterable[Network]) -> bool:
    """To a public address, or one that the operator allows. IPv6 can wrap IPv4, and then that one counts."""
    reached: IPv4Address | IPv6Address = ip_address(address)
    if isinstance(reached, IPv6Address):
        translated = IPv4Address(reached.packed[-4:]) if reached in _NAT64 else None
        reached = reached.ipv4_mapped or reached.sixtofour or translated or reached
    is_special = reached.is_multicast or reached.is_reserved or getattr(reached, "is_site_local", False)
    return (reached.is_global and not is_special) or any(reached in network for network in allowed)
