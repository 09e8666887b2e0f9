"""A host: one FastStream application on one connection, and the services that it runs."""

import asyncio
import fcntl
import logging
import sqlite3
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import nats.aio.client
import nats.errors
from fast_depends.msgspec import MsgSpecSerializer
from faststream import FastStream
from faststream.nats import NatsBroker
from faststream.nats.security import NatsCredentials, NatsNKey, NatsSecurity, NatsToken, NatsUserPassword
from nats.aio.client import Client as Connection
from nats.aio.transport import TcpTransport

from attestream.transport import majority
from attestream.transport.broker import Broker, ConnectOptions, connect_options, objection, open_link
from attestream.transport.client import Client
from attestream.transport.link import Link
from attestream.transport.settings import Settings
from attestream_projections.projection import Projection
from attestream_projections.store import Store
from attestream_services.runtime.service import PATIENCE_S, Service, cancel_and_wait, together
from attestream_services.runtime.startup import CannotStart

log = logging.getLogger(__name__)

RECONNECT_WAIT_S = 0.2
WATCH_INTERVAL_S = 0.2
RESTART_WAIT_S = 5.0

Opener = Callable[[Link, Settings], AbstractContextManager[Sequence[Service]]]
"""Opens what the services keep on disk, and wires them. The link is not connected yet."""


class _Socket(TcpTransport):
    """Drops what is written after its end, as asyncio does.

    uvloop raises `RuntimeError` instead, at which nats-py gives up closing, or reconnecting for good.
    """

    def write(self, payload: bytes) -> None:
        self.writelines([payload])

    def writelines(self, payload: list[bytes]) -> None:
        if self._io_writer and not self._io_writer.is_closing():
            self._io_writer.writelines(payload)


nats.aio.client.TcpTransport = _Socket  # type: ignore[attr-defined]  # it makes one at each attempt


class Host:
    def __init__(self, name: str, settings: Settings, opener: Opener) -> None:
        self._broker = WatchedBroker(name, settings)
        self._open = partial(opener, self._broker.link, settings)
        self._app = FastStream(
            self._broker,
            lifespan=self._lifespan,
            after_startup=[self._start_services],
            on_shutdown=[self._stop_services],
            logger=log,
        )

    async def run(self) -> None:
        """Until cancelled. `FastStream.run` would take the signals, and a process may have several hosts."""
        async with self._app.lifespan_context(), self._app:
            await asyncio.shield(self._running)

    @asynccontextmanager
    async def _lifespan(self) -> AsyncIterator[None]:
        with self._open() as self._services:
            yield

    async def _start_services(self) -> None:
        """The routers join a broker that runs, so each service takes requests as soon as it is prepared."""
        self._broker.include_routers(*(service.router for service in self._services))
        run = Service.run if len(self._services) == 1 else _keep_running
        jobs = [partial(run, service) for service in self._services]
        self._running = asyncio.create_task(together(self._broker.watch, self._broker.follow_majority, *jobs))

    async def _stop_services(self) -> None:
        await cancel_and_wait(self._running)


async def _keep_running(service: Service) -> None:
    """A service that is alone ends its process, to be started again. One of several must not end the rest."""
    while True:
        try:
            await service.run()
        except Exception:
            log.exception("%s has failed, and starts again in %g s", service.name, RESTART_WAIT_S)
        await asyncio.sleep(RESTART_WAIT_S)


@contextmanager
def open_store(projection: Projection, folder: Path, *, alone: bool = True) -> Iterator[Store]:
    """Locked, since two projectors on one store would each fold every commit into it.

    One of several in a host is given even if it does not open, and its feed keeps trying.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / f"{projection.name}.lock").open("w")
    except OSError as error:
        raise CannotStart(f"cannot write in {folder} ({error.strerror}); check ATTESTREAM_HOME") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CannotStart(
                f"another {projection.name} service uses {folder}; give this one its own ATTESTREAM_HOME"
            ) from None
        store = Store(projection, folder / f"{projection.name}.sqlite3", opened=False)
        try:
            store.open()
        except (sqlite3.DatabaseError, OSError) as error:
            message = f"cannot write in {folder} ({projection.name}: {error}); check its disk and rights"
            if alone:
                raise CannotStart(message) from None
            log.error("%s", message)
        with closing(store):
            yield store


class WatchedBroker(NatsBroker):
    """Left to itself, nats-py tries again whatever the cause, and says nothing."""

    def __init__(self, name: str, settings: Settings) -> None:
        if not (url := settings.broker_url()):
            message = "no broker is named; set ATTESTREAM_NATS_URL, or run everything with `attestream up`"
            raise CannotStart(message)
        self.link = Link()
        self._name, self._target = name, connect_options(settings, url)
        self._fault = "no answer yet"
        self._is_only_a_client = False
        self._objections = 0
        """In a row. One server with a stale configuration is no reason to give up on the others."""
        callbacks: dict[str, Any] = {**self.link.callbacks(), "error_cb": self._note}
        super().__init__(
            majority.shuffled(self._target.servers),
            dont_randomize=True,  # or it would not go where `follow_majority` sends it
            name=f"attestream-{name}",
            security=_security(self._target),
            max_reconnect_attempts=-1,
            reconnect_time_wait=RECONNECT_WAIT_S,  # type: ignore[arg-type]  # nats-py takes a float
            serializer=MsgSpecSerializer(),
            logger=None,  # it would write two lines for each request
            **callbacks,
        )

    async def connect(self) -> Connection:
        """Waits without limit."""
        warning = asyncio.get_running_loop().call_later(PATIENCE_S, self._warn_of_wait)
        try:
            connection = await super().connect()
        except nats.errors.Error as error:
            message = f"the broker refused {self._name} ({error}); check ATTESTREAM_NATS_URL"
            raise CannotStart(message) from error
        finally:
            warning.cancel()
        await self.link.attach(connection)
        return connection

    async def stop(self, *exception: Any) -> None:
        with suppress(nats.errors.Error, OSError):  # the broker may have gone first
            await super().stop(*exception)
        with suppress(nats.errors.Error, OSError):  # FastStream leaves a reconnecting connection open
            await self.link.connection.close()

    async def watch(self) -> None:
        """Raises `CannotStart` once the broker has shut the host out, as it does for a removed key."""
        connection, was_connected = self.link.connection, True
        while not connection.is_closed:
            if self._is_only_a_client:
                raise CannotStart(
                    f"the broker at {self._target} does not let {self._name} take requests; name the "
                    "services' key in ATTESTREAM_NATS_CREDENTIALS, such as services.nk in the home of `up`"
                )
            if self.link.connected:
                self._objections = 0
                if not was_connected:
                    log.info("%s has the broker again", self._name)
            elif self._objections >= len(self._target.servers):
                raise self._shut_out()
            elif was_connected:
                log.warning("%s has lost the broker, and waits for it", self._name)
            was_connected = self.link.connected
            await asyncio.sleep(WATCH_INTERVAL_S)
        error = connection.last_error or nats.errors.ConnectionClosedError()
        self._fault = objection(error) or str(error)
        raise self._shut_out()

    async def follow_majority(self) -> None:
        """No request reaches a service on a server that is cut off, so it cannot wait for one to fail."""
        servers, connect = self._target.servers, partial(open_link, self._target, f"attestream-{self._name}")
        while len(servers) > 1:
            await asyncio.sleep(majority.CHECK_INTERVAL_S)
            if not self.link.connected:
                continue
            if better := await majority.better_link(self.link, servers, connect, majority.reaches_log):
                chosen = better.server
                await better.close()
                if chosen and self.link.connected:
                    log.warning(
                        "%s leaves a server that is cut off from its cluster, for %s", self._name, chosen
                    )
                    self.link.connection.set_server_pool([chosen, *(set(servers) - {chosen})])
                    await self.link.connection.force_reconnect()

    async def _note(self, error: Exception) -> None:
        await self.link.callbacks()["error_cb"](error)
        self._is_only_a_client |= "permissions violation for subscription" in str(error).lower()
        why = objection(error)
        self._fault = why or str(error).removeprefix("nats: ") or "timed out"
        self._objections = self._objections + 1 if why else 0
        is_first_attempt = not hasattr(self.link, "connection")
        if is_first_attempt and self._objections >= len(self._target.servers):
            raise self._shut_out()

    def _warn_of_wait(self) -> None:
        log.warning("%s is waiting for the broker at %s (%s)", self._name, self._target, self._fault)

    def _shut_out(self) -> CannotStart:
        return CannotStart(f"{self._name} cannot use the broker at {self._target}: {self._fault}")


def _security(target: ConnectOptions) -> NatsSecurity:
    match target.login:
        case {"user_credentials": file}:
            return NatsCredentials(file, ssl_context=target.tls)
        case {"nkeys_seed_str": seed}:
            return NatsNKey.from_seed(seed, ssl_context=target.tls)
        case {"user": user, "password": password}:
            return NatsUserPassword(user, password, ssl_context=target.tls)
        case {"token": token}:
            return NatsToken(token, ssl_context=target.tls)
    return NatsSecurity(ssl_context=target.tls)


class HostClient(Client):
    """For a service that asks other services. It uses the host's connection, and so needs no closing."""

    def __init__(self, link: Link, settings: Settings) -> None:
        self.transport = self._broker = _HostTransport(link, settings)


class _HostTransport(Broker):
    def __init__(self, link: Link, settings: Settings) -> None:
        super().__init__(settings, "attestream")
        self._host_link = link

    async def link(self) -> Link:
        return self._host_link
