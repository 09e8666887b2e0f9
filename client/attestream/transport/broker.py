"""The transport over NATS: addresses, TLS, credentials and notices. No message here shows a secret."""

import asyncio
import logging
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from uuid import uuid4

import msgspec
import nats
import nats.aio.subscription
import nats.errors
from nats.aio.msg import Msg

from attestream.transport import majority
from attestream.transport.link import WANTS_PULSE, Answer, Link, Listener, Subscription, Unreachable
from attestream.transport.settings import Settings
from attestream_contracts.api.access import Caller
from attestream_contracts.api.queries import Query
from attestream_contracts.api.wire import CALLER_HEADER, PART_HEADER, UPLOAD_HEADER, Result, decode_results
from attestream_contracts.limits import MAX_MESSAGE_BYTES, MIB
from attestream_contracts.log import subjects
from attestream_contracts.runs.events import CancelRequest

CONNECT_TIMEOUT_S = 2
IDLE_CHECK_S = 30.0
"""How often a client of a cluster checks its server while no request fails. It may be missing notices."""

_SEED = re.compile(r"\bSU[A-Z2-7]{56}\b")
_JWT = re.compile(r"\beyJ[\w-]+\.[\w-]+\.[\w-]+")
_TOKEN_SECRET = re.compile(r"(?<=ats_[0-9a-f]{16}_)[0-9a-f]+")
_LOGIN = re.compile(r"(?<=://)\S*@")
_CREDS = re.compile(rb"BEGIN NATS USER JWT-+\n\S+\n.*BEGIN USER NKEY SEED-+\nSU[A-Z2-7]{56}\n", re.DOTALL)
_MAX_CREDENTIALS_BYTES = MIB
_SAYS_NOTHING = (nats.errors.NoServersError, TimeoutError, ConnectionError)

# The way in which nats-py starts TLS makes asyncio warn of this at the end of every connection.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received() has no effect" not in str(record.msg))


class Misconfigured(Unreachable):
    """No wait will help: a setting, or a file that it names, is wrong."""


@dataclass(frozen=True)
class ConnectOptions:
    servers: list[str]
    """Without users and passwords, so they may be shown."""
    tls: ssl.SSLContext | None
    login: dict[str, str] = field(repr=False)

    @property
    def options(self) -> dict[str, Any]:
        """For `nats.connect`."""
        return {"servers": self.servers, "tls": self.tls, **self.login}

    def __str__(self) -> str:
        return ",".join(self.servers)


def connect_options(settings: Settings, url: str) -> ConnectOptions:
    """Raises `Misconfigured`."""
    servers, login = read_url(url)
    if settings.nats_credentials and login:
        cause = "ATTESTREAM_NATS_URL holds a login, and ATTESTREAM_NATS_CREDENTIALS is set too"
        raise Misconfigured(f"{cause}; keep one of them")
    if settings.nats_credentials:
        login = _read_credentials(settings.nats_credentials)
    return ConnectOptions(servers, _tls(settings), login)


def without_secrets(text: str) -> str:
    text = _TOKEN_SECRET.sub("[a secret]", text)  # the id before it is public
    return _LOGIN.sub("", _JWT.sub("[a JWT]", _SEED.sub("[a key]", text)))


def objection(error: BaseException) -> str | None:
    """Why trying again is of no use, and the remedy, if a connection failed for such a cause."""
    text = str(error).lower()
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message}); check ATTESTREAM_NATS_CA"
    if "certificate required" in text or "bad certificate" in text or "unknown ca" in text:
        return "it wants a client certificate that it trusts; check ATTESTREAM_NATS_CERT"
    if "secure connection not available" in text:
        return "it does not offer TLS; check ATTESTREAM_NATS_URL"
    if "authorization" in text or "authentication expired" in text or "authentication revoked" in text:
        return "it does not accept these credentials; check ATTESTREAM_NATS_CREDENTIALS, or the URL's login"
    return None


def read_url(url: str) -> tuple[list[str], dict[str, str]]:
    """The servers of a list with commas between, and the login that any of them carries."""
    servers, logins = [], set()
    for piece in re.split(r",\s*(?=[a-z]+://)", url.strip()):
        scheme = found[0] if (found := re.match(r"[A-Za-z]+://", piece)) else "nats://"
        # Up to the last `@`, so that no part of a password with a `/` or a `,` is taken for a host.
        login, _, places = piece.removeprefix(scheme).rpartition("@")
        servers += [scheme.lower() + place.strip() for place in places.split(",")]
        logins |= {login} - {""}
    if not all(map(_is_address, servers)):  # not shown: this may be a password whose `@` is missing
        remedy = "write nats://HOST:PORT or tls://HOST:PORT, with commas between"
        raise Misconfigured(f"ATTESTREAM_NATS_URL is not a list of brokers; {remedy}")
    if len(logins) > 1:
        raise Misconfigured("the brokers in ATTESTREAM_NATS_URL have different logins; give them the same")
    if not logins:
        return servers, {}
    user, colon, password = map(unquote, logins.pop().partition(":"))
    return servers, {"user": user, "password": password} if colon else {"token": user}


def _is_address(server: str) -> bool:
    try:
        parts = urlsplit(server)
        return parts.scheme in ("nats", "tls", "ws", "wss") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _read_credentials(path: Path) -> dict[str, str]:
    setting = f"ATTESTREAM_NATS_CREDENTIALS ({without_secrets(str(path))})"
    if not find_spec("nkeys"):
        raise Misconfigured(f"{setting} needs the package nkeys; install attestream-sdk[nkeys]")
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_CREDENTIALS_BYTES)
    except OSError as error:
        raise Misconfigured(f"cannot read {setting}: {error.strerror}; name a file of credentials") from None
    # Checked here, because nats-py reads for ever in a file that lacks the JWT's first line.
    if _CREDS.search(content):
        return {"user_credentials": str(path)}
    if b"NATS USER JWT" not in content and (seed := _SEED.search(content.decode(errors="replace"))):
        return {"nkeys_seed_str": seed[0]}
    remedy = "name a key from `attestream broker config`, or a .creds file with Unix line ends"
    raise Misconfigured(f"{setting} holds no NATS credentials; {remedy}")


def _tls(settings: Settings) -> ssl.SSLContext | None:
    """None leaves it to the URL and the broker, with the system's authorities."""
    if not (settings.nats_ca or settings.nats_cert or settings.nats_key):
        return None
    if settings.nats_key and not settings.nats_cert:
        raise Misconfigured("ATTESTREAM_NATS_KEY is set without its certificate; set ATTESTREAM_NATS_CERT")
    setting = "ATTESTREAM_NATS_CA"
    try:
        context = ssl.create_default_context(cafile=settings.nats_ca)
        if settings.nats_cert:  # an empty password, or OpenSSL would ask for one on the terminal
            setting = "ATTESTREAM_NATS_CERT with ATTESTREAM_NATS_KEY"
            context.load_cert_chain(settings.nats_cert, settings.nats_key, password="")
    except OSError as error:
        cause = "it holds no such PEM data" if isinstance(error, ssl.SSLError) else error.strerror
        raise Misconfigured(f"cannot use {setting}: {cause}; name a PEM file that is not encrypted") from None
    return context


async def open_link(broker: ConnectOptions, name: str, server: str) -> Link:
    """To one server, without reconnection."""
    link = Link()
    connection = await nats.connect(
        **{**broker.options, "servers": [server]},
        name=name,
        allow_reconnect=False,
        max_reconnect_attempts=1,
        reconnect_time_wait=0,
        connect_timeout=CONNECT_TIMEOUT_S,
        **link.callbacks(),
    )
    await link.attach(connection)
    return link


async def _link_to_any(broker: ConnectOptions, name: str) -> Link:
    """Without reconnection, nats-py gives up at the first server that takes a connection and stays silent."""
    failures: list[Exception] = []
    for server in majority.shuffled(broker.servers):
        try:
            return await open_link(broker, name, server)
        except (nats.errors.Error, OSError) as failure:
            failures.append(failure)
    raise min(failures, key=lambda failure: isinstance(failure, _SAYS_NOTHING))


class _Notices(NamedTuple):
    """A namespace's cancel requests and changes of settings, as they are announced on NATS."""

    link: Link
    subscriptions: list[nats.aio.subscription.Subscription]

    @property
    def ended(self) -> bool:
        return not (self.subscriptions and self.link.connected)

    async def close(self) -> None:
        while self.subscriptions:
            with suppress(nats.errors.Error, OSError):
                await self.subscriptions.pop().unsubscribe()


class Broker:
    """Connects when it is first used, and again after an outage. It never repeats a request by itself."""

    completes = False

    def __init__(self, settings: Settings, name: str) -> None:
        self._settings, self._name = settings, name
        self._link = Link()
        self._connecting: asyncio.Task[Link] | None = None
        self._watching: asyncio.Task[None] | None = None

    async def close(self) -> None:
        for task in filter(None, (self._connecting, self._watching)):
            task.cancel()
        await self._link.close()

    async def link(self) -> Link:
        if self._link.connected:
            return self._link
        # One attempt serves everyone who waits, so that an outage costs each of them one timeout at most.
        if self._connecting is None or self._connecting.done():
            self._connecting = asyncio.create_task(self._connect())
            self._connecting.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._connecting)

    async def _connect(self) -> Link:
        if self._watching:
            self._watching.cancel()
        url = self._settings.broker_url()
        if url is None:
            raise Unreachable(self._settings.paths.no_ledger("ATTESTREAM_NATS_URL"))
        broker = connect_options(self._settings, url)
        try:
            link = await _link_to_any(broker, self._name)
        except (nats.errors.Error, OSError, ValueError) as error:
            if why := objection(error):
                raise Misconfigured(f"cannot use the broker at {broker}: {why}") from error
            cause = str(error).removeprefix("nats: ") or "timed out"
            remedy = "start it with `attestream up`, or check ATTESTREAM_NATS_URL"
            if broker.tls and isinstance(error, ConnectionResetError):  # TLS 1.3 does not always say why
                remedy = "if it asks for a client certificate, check ATTESTREAM_NATS_CERT"
            raise Unreachable(f"cannot reach the broker at {broker} ({cause}); {remedy}") from error
        if len(broker.servers) > 1:
            try:
                link = await self._with_majority(link, broker)
            except BaseException:
                await link.close()
                raise
            self._watching = asyncio.create_task(self._watch(broker))
        self._link = link
        return link

    async def _with_majority(self, link: Link, broker: ConnectOptions) -> Link:
        """The same link, unless its server is cut off and another is not."""
        works = partial(majority.reaches_ledger, self._settings.namespace)
        connect = partial(open_link, broker, self._name)
        if better := await majority.better_link(link, broker.servers, connect, works):
            self._link = better
            await link.close()
        return better or link

    async def _watch(self, broker: ConnectOptions) -> None:
        while True:
            self._link.failed.clear()
            await asyncio.sleep(majority.CHECK_INTERVAL_S)
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_CHECK_S):
                    await self._link.failed.wait()
            if not self._link.connected:
                return
            await self._with_majority(self._link, broker)

    async def reach(self) -> None:
        await self.link()

    async def append(self, namespace: str, body: bytes, caller: Caller | None) -> list[Result]:
        subject = subjects.append_subject(namespace)
        link, headers = await self.link(), WANTS_PULSE | ({CALLER_HEADER: str(caller)} if caller else {})
        if len(body) > MAX_MESSAGE_BYTES:
            upload, starts = uuid4().hex, range(0, len(body), MAX_MESSAGE_BYTES)
            for number, start in enumerate(starts, 1):
                part = {UPLOAD_HEADER: upload, PART_HEADER: f"{number}/{len(starts)}"}
                await link.request(
                    subjects.blob_subject(namespace), body[start : start + MAX_MESSAGE_BYTES], part
                )
            headers, body = headers | part, b""
        return decode_results((await link.request(subject, body, headers)).payload)

    async def query(self, namespace: str, query: Query[Any], body: bytes, complete: bool) -> Answer:
        return await (await self.link()).request(
            subjects.query_subject(namespace, query.name), body, WANTS_PULSE
        )

    async def subscribe(self, namespace: str, listener: Listener) -> Subscription:
        async def on_cancel(message: Msg) -> None:
            request = msgspec.json.decode(message.data, type=CancelRequest)
            listener.on_cancel(subjects.unescape(message.subject.rpartition(".")[2]), request)

        async def on_settings(_: Msg) -> None:
            listener.on_settings()

        link = await self.link()
        try:
            cancels = await link.connection.subscribe(
                subjects.view_subject(namespace, "cancel.*"), cb=on_cancel
            )
            changes = await link.connection.subscribe(subjects.settings_subject(namespace), cb=on_settings)
        except nats.errors.Error as error:
            raise Unreachable(f"cannot subscribe ({error})") from error
        return _Notices(link, [cancels, changes])
