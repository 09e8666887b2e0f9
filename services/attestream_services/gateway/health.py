"""Whether every service answers."""

import asyncio

import msgspec

from attestream._client import Client
from attestream_contracts.errors import Refused
from attestream_contracts.wire import Status
from attestream_services.registry import SERVICES

STATUS_TIMEOUT_S = 3.0


class Readiness(msgspec.Struct, frozen=True):
    ready: bool
    services: dict[str, Status]


async def readiness(client: Client) -> Readiness:
    names = [name for name in SERVICES if name != "gateway"]
    statuses = await asyncio.gather(*(_status(client, name) for name in names))
    return Readiness(all(status.ready for status in statuses), dict(zip(names, statuses, strict=True)))


async def _status(client: Client, name: str) -> Status:
    try:
        return await client.admin(name, silence_s=STATUS_TIMEOUT_S)
    except Refused as refusal:
        return Status(ready=False, problem=refusal.message)
