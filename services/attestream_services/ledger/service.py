"""The ledger's wiring."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import cast

from nats.aio.msg import Msg

from attestream.transport.link import Link
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import (
    GetErasures,
    GetLedgerId,
    GetRates,
    GetSettings,
    ReadAttachment,
    ReadLines,
)
from attestream_contracts.api.wire import UPLOAD_HEADER, LedgerId, Rejection, Results, Status
from attestream_contracts.errors import Code, Refused
from attestream_contracts.limits import MAX_WAITING_EVENTS
from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.log.kind import Event, Facts
from attestream_contracts.log.subjects import (
    append_subject,
    blob_subject,
    namespace_of,
    settings_chain,
    tenant_append_subject,
)
from attestream_contracts.runs.cost import rates_for
from attestream_contracts.runs.price_table import listed_rates
from attestream_contracts.runs.views import ModelRates
from attestream_contracts.times import format_time
from attestream_services.ledger.intake import read_request, take_request
from attestream_services.ledger.reads import Contents, read_lines
from attestream_services.ledger.waiting import WaitingEvent
from attestream_services.ledger.writer import Writer
from attestream_services.runtime.host import Host
from attestream_services.runtime.jetstream.api import check_writable
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.notary_record import NOBODY, UNKNOWN, mark_if_new, read_record
from attestream_services.runtime.jetstream.streams import (
    UPLOADS,
    UnsafeStream,
    create_streams,
    ensure_streams,
)
from attestream_services.runtime.jetstream.uploads import Uploads, read_part
from attestream_services.runtime.metrics import AppendMeter
from attestream_services.runtime.requests import caller_of
from attestream_services.runtime.sealed.keys import Keys
from attestream_services.runtime.sealed.master import NoMasterKey, master_path, take_up_master
from attestream_services.runtime.sealed.opener import new_opener
from attestream_services.runtime.service import Route, Service, persist
from attestream_services.runtime.startup import CannotStart

MAX_UPLOADS_IN_MEMORY = 2

_APPEND = Route(
    append_subject("{namespace}"), "Appends one event, an array of events, or JSON Lines.", Event, Results
)
_TENANT_APPEND = _APPEND._replace(
    subject=tenant_append_subject("{namespace}", "{role}", "{tenant}"),
    about="A tenant's append, as the broker delivers it.",
)
_BLOB = Route(
    blob_subject("{namespace}"), "Takes one part of an append that is larger than a message.", bytes, dict
)


class LedgerService:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link, self._settings, self._replicas = link, settings, settings.replicas
        self.log, self._uploads, keys = Log(link), Uploads(link), Keys(link, master_path(settings))
        self.contents = Contents(link, keys)
        self.writer = Writer(link, keys, self.contents, notary_nearby=settings.paths.notary.exists())
        self._uploads_in_memory = asyncio.Semaphore(MAX_UPLOADS_IN_MEMORY)
        self._waiting_events = 0

    async def prepare(self) -> None:
        try:
            await ensure_streams(self._link, self._replicas)
            await take_up_master(self._link, self._settings)
        except UnsafeStream as hazard:
            raise CannotStart(str(hazard)) from None
        except NoMasterKey as fault:
            raise CannotStart(fault.message) from None
        await mark_if_new(self._link)
        await self._link.connection.subscribe(settings_chain("*").log_subject, cb=self._settings_change)

    async def keep_uploads_stream(self) -> None:
        """It lies in memory, so a single server forgets it when it restarts."""
        lost = asyncio.Event()
        self._link.on_lost.add(lost.set)
        while await lost.wait():
            lost.clear()
            await persist(partial(create_streams, self._link, self._replicas, [UPLOADS]))

    async def _settings_change(self, _: Msg) -> None:
        self.writer.chains.distrust_settings()

    async def append(self, request: Msg) -> Results:
        namespace, headers = namespace_of(request.subject), request.headers or {}
        caller = caller_of(request)
        if UPLOAD_HEADER not in headers:
            if self._waiting_events >= MAX_WAITING_EVENTS:
                limit = f"its limit of {MAX_WAITING_EVENTS:,} events waiting"
                raise Refused(Code.OVERLOADED, f"the ledger has {limit}; wait a moment and try again")
            return await self._take(read_request(namespace, request.data, caller))
        async with self._uploads_in_memory:
            body = await self._uploads.take(read_part(namespace, headers))
            # Reading this much can take many seconds, in which other requests and the pulse must go on.
            items = await asyncio.to_thread(read_request, namespace, body, caller)
            return await self._take(items)

    async def _take(self, items: list[WaitingEvent | Rejection]) -> Results:
        self._waiting_events += len(items)
        try:
            return await take_request(self.writer, items)
        finally:
            self._waiting_events -= len(items)

    async def stage(self, request: Msg) -> object:
        await self._uploads.stage(
            read_part(namespace_of(request.subject), request.headers or {}), request.data
        )
        return {}

    async def settings(self, namespace: str, _: GetSettings) -> NamespaceSettings:
        return cast(NamespaceSettings, (await self.writer.chains.fresh(settings_chain(namespace))).state)

    async def ledger_id(self, _namespace: str, _: GetLedgerId) -> LedgerId:
        record = (await read_record(self._link)).record
        return LedgerId(None if record.ledger in (NOBODY, UNKNOWN) else record.ledger, record.earlier)

    async def rates(self, namespace: str, query: GetRates) -> ModelRates:
        listed = partial(listed_rates, format_time(datetime.now(UTC)))
        facts = Facts(await self.settings(namespace, GetSettings()), listed_rates=listed)
        return ModelRates(*rates_for([query.model], query.provider, None, facts) or ())

    async def status(self) -> Status:
        try:
            check_writable(self._link)
            await self.log.end()
        except Refused as refusal:
            return Status(ready=False, problem=refusal.message)
        if self.writer.gate.is_waiting:
            return Status(ready=False, problem="appends wait for the notary's check of the log")
        return Status(ready=True, held=sorted(self.writer.gate.held))


async def serve(settings: Settings) -> None:
    await Host("ledger", settings, open_ledger).run()


@contextmanager
def open_ledger(link: Link, settings: Settings) -> Iterator[list[Service]]:
    ledger = LedgerService(link, settings)
    service = Service("ledger", link, settings, ledger.status, ledger.prepare)
    service.work += [ledger.keep_uploads_stream, ledger.writer.gate.follow]
    appends = AppendMeter(service.meter)

    async def append(request: Msg) -> Results:
        answer = await ledger.append(request)
        appends.count(answer.results)
        return answer

    service.on_hot_path("append", _APPEND, append)
    service.on_hot_path("append.tenant", _TENANT_APPEND, append)
    service.on_hot_path("blob", _BLOB, ledger.stage)
    service.on_query(
        ReadLines, partial(read_lines, ledger.log, partial(new_opener, link, master_path(settings)))
    )
    service.on_query(ReadAttachment, ledger.contents.read)
    service.on_query(GetErasures, ledger.contents.erasures)
    service.on_query(GetLedgerId, ledger.ledger_id)
    service.on_query(GetSettings, ledger.settings)
    service.on_query(GetRates, ledger.rates)
    yield [service]
