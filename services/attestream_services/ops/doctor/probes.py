"""Looking at the home, the broker and the services. One that is away hides only its own checks."""

import asyncio
import os
import shutil
import socket
import sqlite3
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from attestream.delivery import Spool
from attestream.transport.client import Client
from attestream.transport.gateway import Gateway, refusal_of
from attestream.transport.home import Addresses, Home, resolve_home
from attestream.transport.link import Denied, Link
from attestream.transport.settings import Settings
from attestream_contracts.api.access import ALL_NAMESPACES, Identity
from attestream_contracts.api.queries import GetSettings
from attestream_contracts.api.wire import Status
from attestream_contracts.errors import DENIALS, Refused
from attestream_contracts.log.subjects import admin_subject
from attestream_services.gateway.health import STATUS_TIMEOUT_S, Readiness, status_of
from attestream_services.ops.doctor import checks
from attestream_services.ops.doctor.checks import Check
from attestream_services.ops.up.access import as_services
from attestream_services.ops.up.launcher import gateway_answers
from attestream_services.ops.up.nats_server import Version
from attestream_services.runtime.jetstream.api import NO_STREAM, BrokerError, call
from attestream_services.runtime.jetstream.streams import BLOBS, CONTENT, KEYS, LOG, UPLOADS
from attestream_services.runtime.sealed.master import NoMasterKey, check_master, master_path
from attestream_services.runtime.startup import LOOPBACK, SERVICES

BROKER, GATEWAY, MASTER_KEY = "broker", "gateway", "master key"
CATCH_UP_S = 2.0
_POLL_S = 0.1
_STREAMS = (LOG, KEYS, CONTENT, BLOBS, UPLOADS)
"""A client of `up` may not ask about that of the tokens."""
_ON_NATS = [name for name in SERVICES if name != GATEWAY]

AnswerT = TypeVar("AnswerT")


async def examine(settings: Settings) -> list[Check]:
    remote = await (_through_gateway(settings) if settings.over_http else _on_nats(as_services(settings)))
    setting = checks.home_setting(settings.home, os.environ.get("ATTESTREAM_HOME", ""))
    return [setting, *remote, _disk("home's disk", settings.home), *_spools(settings)]


async def _on_nats(settings: Settings) -> list[Check]:
    async with Client(settings, "attestream-doctor") as client:
        try:
            link = await client.link()
        except Refused as refusal:
            return await _without_broker(settings, refusal)
        if await _is_tenant(link):
            return await _as_tenant(settings, client, link)
        return await _with_broker(settings, client, link)


async def _is_tenant(link: Link) -> bool:
    """Nobody serves this subject, so the broker answers at once: that nobody does, or that it is denied."""
    try:
        await link.request(admin_subject("doctor", "status"), b"", silence_s=STATUS_TIMEOUT_S)
    except Refused as refusal:
        return isinstance(refusal, Denied)
    return False


async def _as_tenant(settings: Settings, client: Client, link: Link) -> list[Check]:
    try:
        await client.ask(settings.namespace, GetSettings())
        tenant = Check("tenant", "ok", f"the ledger answers it in namespace {settings.namespace!r}")
    except Refused as refusal:
        tenant = checks.refused("tenant", refusal)
    return [
        Check(BROKER, "ok", "it answers at {}:{}".format(*_place(link))),
        tenant,
        Check("services", "unknown", "a tenant sees no stream or service", "run this with the services' key"),
    ]


def _place(link: Link) -> tuple[object, object]:
    url = link.connection.connected_url
    return url and url.hostname, url and url.port


async def _with_broker(settings: Settings, client: Client, link: Link) -> list[Check]:
    server = link.connection.connected_server_version
    version, place = (server.major, server.minor, server.patch), _place(link)
    up = _running_up(settings.paths, *place)
    seen = await asyncio.gather(*(_watch(client, name) for name in _ON_NATS))
    unseen_disk = Check(
        "broker's disk", "unknown", "a broker does not tell its free space", "look at its store"
    )
    return [
        _homes(settings.home, {name: status for name, (status, _) in zip(_ON_NATS, seen, strict=True)}),
        Check(BROKER, "ok", "it answers at {}:{}".format(*place)),
        checks.server_version(version),
        checks.message_size(link.connection.max_payload),
        checks.syncing(version, started_by_up=up is not None),
        *await asyncio.gather(*(_stream(link, name, version) for name in _STREAMS)),
        await _master_key(link, master_path(settings), is_needed_here=up is not None),
        *(checks.service(name, *each) for name, each in zip(_ON_NATS, seen, strict=True)),
        await _gateway(up),
        _disk(unseen_disk.name, settings.paths.broker) if up else unseen_disk,
    ]


async def _without_broker(settings: Settings, refusal: Refused) -> list[Check]:
    cause, _, remedy = refusal.message.rpartition("; ")
    hidden = ["version", "max_payload", "syncing", MASTER_KEY]
    hidden += [*(f"stream {n}" for n in _STREAMS), *(f"service {n}" for n in SERVICES)]
    return [
        _homes(settings.home, {} if settings.nats_url else await _nearby_services(settings)),
        Check(BROKER, "problem", cause, remedy),
        *(Check(name, "unknown", "the broker is away") for name in (*hidden, "broker's disk")),
    ]


async def _nearby_services(settings: Settings) -> dict[str, Status]:
    """An `up` that was started from a shell with another home: on the default home, or on the usual port."""
    default = Home(resolve_home(None)).addresses()
    urls = [default.nats_url] if default else []
    urls += [f"nats://{LOOPBACK}:{settings.nats_port}"] if settings.nats_port else []
    for url in urls:
        async with Client(settings.changed(nats_url=url), "attestream-doctor") as client:
            statuses = await asyncio.gather(*(status_of(client, name) for name in _ON_NATS))
        if any(status.home for status in statuses):
            return dict(zip(_ON_NATS, statuses, strict=True))
    return {}


def _running_up(home: Home, host: object, port: object) -> Addresses | None:
    """The `up` of this home, if the broker at this address is the one that it started."""
    up = home.addresses()
    if up and host in (LOOPBACK, "localhost") and port == urlsplit(up.nats_url).port:
        with suppress(KeyError, OSError):
            os.kill(up.pids[BROKER], 0)  # no signal is sent: it fails for what a killed `up` left behind
            return up
    return None


def _homes(home: Path, statuses: Mapping[str, Status]) -> Check:
    here, elsewhere = {}, {}
    for name, status in statuses.items():
        if status.home and status.machine == socket.gethostname():
            is_same = os.path.realpath(status.home) == os.path.realpath(home)
            here[name] = home if is_same else Path(status.home)
        elif status.home:
            elsewhere[name] = f"{status.machine}:{status.home}"
    return checks.shared_home(home, here, elsewhere)


async def _watch(client: Client, name: str) -> tuple[Status, int | None]:
    """A service's status once it has had a moment to reach the end of the log, and where that end was."""
    status = await status_of(client, name)
    due, clock = status.target, asyncio.get_running_loop().time
    deadline = clock() + CATCH_UP_S
    while not status.problem and (status.reached or 0) < (due or 0) and clock() < deadline:
        await asyncio.sleep(_POLL_S)
        status = await status_of(client, name)
    return status, due


async def _stream(link: Link, name: str, version: Version) -> Check:
    try:
        return checks.stream(name, await call(link, f"STREAM.INFO.{name}"), version)
    except Refused as refusal:
        if isinstance(refusal, BrokerError) and refusal.number == NO_STREAM:
            return checks.stream(name, None, version)
        remedy = "see that the broker has JetStream, and that this user may read a stream's settings"
        return Check(f"stream {name}", "problem", f"it cannot be read ({refusal.message})", remedy)


async def _master_key(link: Link, path: Path, *, is_needed_here: bool) -> Check:
    """Running services have it in memory, so its loss would otherwise show only at their next start."""
    try:
        return Check(
            MASTER_KEY, "ok", f"{path} holds the master key {(await check_master(link, path)).id.hex()}"
        )
    except NoMasterKey as fault:
        if is_needed_here or path.exists():
            return checks.refused(MASTER_KEY, fault)
        return Check(MASTER_KEY, "unknown", f"{path} does not exist", "run this where the ledger runs")
    except Refused as refusal:
        return Check(MASTER_KEY, "unknown", f"the broker does not say which is in force ({refusal.message})")


async def _gateway(up: Addresses | None) -> Check:
    name = f"service {GATEWAY}"
    if up is None:
        return Check(name, "unknown", "only `up` records a gateway's address", "ask its /readyz")
    if await asyncio.to_thread(gateway_answers, up.http_url, "/healthz"):
        return Check(name, "ok", f"it answers at {up.http_url}")
    return Check(name, "problem", f"it does not answer at {up.http_url}", "read logs/gateway.log in the home")


def _disk(name: str, folder: Path) -> Check:
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        remedy = "correct its rights, or set ATTESTREAM_HOME to another folder"
        return Check(name, "problem", f"{nearest} is no folder that this user can write in", remedy)
    return checks.disk(name, folder, shutil.disk_usage(nearest).free)


def _spools(settings: Settings) -> list[Check]:
    """The home's own, and each gateway's that is not empty: nothing sends one whose address has changed."""
    home = settings.paths
    of_gateways = {f"spool {each.root.name}": each for each in home.gateways()}
    found = [_spool(name, each, settings, for_gateway=True) for name, each in of_gateways.items()]
    return [_spool("spool", home, settings, for_gateway=False), *(each for each in found if each.remedy)]


def _spool(name: str, home: Home, settings: Settings, *, for_gateway: bool) -> Check:
    file = home.spool_file
    try:
        return checks.spool(name, file, Spool(file, settings.spool_bytes).unsent(), for_gateway=for_gateway)
    except (sqlite3.Error, OSError) as error:
        remedy = "correct its rights, or move it aside if it is damaged"
        return Check(name, "problem", f"{file} cannot be read ({error})", remedy)


async def _through_gateway(settings: Settings) -> list[Check]:
    """From outside: the gateway, the token, and what `/readyz` tells of the services."""
    gateway, url = Gateway(settings, patient=False), settings.gateway_url() or ""
    try:
        services = (await _ask(gateway, url, "/readyz", Readiness)).services
        token = await _token(gateway, url, settings.namespace)
    except Refused as refusal:
        return [checks.refused(GATEWAY, refusal)]
    finally:
        await gateway.close()
    return [
        Check(GATEWAY, "ok", f"it answers at {url}"),
        token,
        *(checks.service(name, status, None) for name, status in services.items()),
        Check(
            "broker", "unknown", "a gateway does not show it", "run this on the broker, with no URL or token"
        ),
    ]


async def _token(gateway: Gateway, url: str, namespace: str) -> Check:
    try:
        me = await _ask(gateway, url, "/api/v1/whoami", Identity)
    except Refused as refusal:
        if refusal.code not in DENIALS:
            raise
        return checks.refused("token", refusal)
    if not me.auth:
        return Check("token", "ok", "this gateway asks for none")
    if me.namespace not in (namespace, ALL_NAMESPACES):
        detail = f"it is for namespace {me.namespace!r}, and this shell uses {namespace!r}"
        return Check("token", "problem", detail, f"export ATTESTREAM_NAMESPACE={me.namespace}")
    return Check("token", "ok", f"{me.id} has the role {me.role} in namespace {namespace!r}")


async def _ask(gateway: Gateway, url: str, path: str, answer: type[AnswerT]) -> AnswerT:
    reply = await gateway.request("GET", path)
    try:
        return msgspec.json.decode(reply.body, type=answer)
    except ValueError:
        raise refusal_of(reply, url) from None
