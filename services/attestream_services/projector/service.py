"""The projectors' wiring. A host runs any set of them, each a service with its own store and cursor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from time import monotonic

from prometheus_client.core import Metric

from attestream.transport.link import Link
from attestream.transport.reading import attachment_if_kept
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import (
    GetCancellation,
    GetConversation,
    GetExpiring,
    GetPurge,
    ListMessages,
)
from attestream_projections.attachments import AttachmentsProjection
from attestream_projections.knowledge import KnowledgeProjection
from attestream_projections.profiles import AxesProjection
from attestream_projections.projection import Projection
from attestream_projections.runs.lineage import LineageProjection, count_by_state
from attestream_projections.runs.supervision import SupervisionProjection
from attestream_projections.search.large import Attachments
from attestream_projections.store import Store
from attestream_projections.tracefile.projection import TracesProjection
from attestream_projections.tracking import TrackingProjection
from attestream_services.projector.axes import RUNS_UNDER_AN_AXIS, read_runs_under_axis
from attestream_services.projector.conversations import read_messages
from attestream_services.projector.eraser import Eraser
from attestream_services.projector.supervisor import Supervisor
from attestream_services.projector.webhooks.service import attach_webhooks
from attestream_services.runtime.feed import Feed, catch_up_behind_peers
from attestream_services.runtime.host import Host, HostClient, open_store
from attestream_services.runtime.metrics import gauge_by
from attestream_services.runtime.sealed.keys import Keys
from attestream_services.runtime.sealed.master import master_path
from attestream_services.runtime.service import Service
from attestream_services.runtime.shared_log import SharedLog, in_thread

PROJECTOR_TABLE: dict[str, Callable[[Settings, SharedLog, HostClient], Projection]] = {
    "traces": lambda settings, log, _: TracesProjection(settings.home, log.reader, in_thread, monotonic),
    "lineage": lambda _, log, client: LineageProjection(
        log.reader, Attachments(partial(attachment_if_kept, client), in_thread)
    ),
    "axes": lambda *_: AxesProjection(),
    "tracking": lambda *_: TrackingProjection(),
    "knowledge": lambda *_: KnowledgeProjection(),
    "supervisor": lambda *_: SupervisionProjection(),
    "attachments": lambda *_: AttachmentsProjection(),
}


async def serve(settings: Settings, names: Sequence[str]) -> None:
    name = names[0] if len(names) == 1 else "projectors"
    await Host(name, settings, partial(open_projectors, names)).run()


@contextmanager
def open_projectors(names: Sequence[str], link: Link, settings: Settings) -> Iterator[list[Service]]:
    log, client, services = SharedLog(link, master_path(settings)), HostClient(link, settings), []
    with ExitStack() as stores:
        for name in names:
            projection = PROJECTOR_TABLE[name](settings, log, client)
            store = stores.enter_context(
                open_store(projection, settings.paths.projections, alone=len(names) == 1)
            )
            feed = Feed(link, store, log)
            prepare = partial(catch_up_behind_peers, link, store, feed)
            service = Service(name, link, settings, feed.status, prepare)
            feed.attach(service, store.namespaces)
            if name == "supervisor":
                supervisor = Supervisor(store, feed, client)
                service.on_query(GetCancellation, supervisor.cancellation)
                service.work += [supervisor.cascade, supervisor.watch_leases, supervisor.expire_approvals]
            else:
                for shape in projection.answerers:
                    with_lineage = partial(read_runs_under_axis, store, feed, client)
                    service.on_query(shape, with_lineage if shape in RUNS_UNDER_AN_AXIS else feed.answer)
            if name == "attachments":
                keepers = partial(_keepers, settings, log, client)
                eraser = Eraser(link, store, feed, Keys(link, master_path(settings)), client, keepers)
                service.on_query(GetPurge, eraser.purge)
                service.on_query(GetExpiring, eraser.expiring)
                service.work += eraser.jobs()
            if name == "lineage":
                for shape in (ListMessages, GetConversation):
                    service.on_query(shape, partial(read_messages, store, feed, client))
                attach_webhooks(service, link, settings, client, store, feed)
                service.meter.gauges.append(partial(_count_runs, store))
            services.append(service)
        yield services


def _keepers(settings: Settings, log: SharedLog, client: HostClient, kind: str) -> list[str]:
    projections = (make(settings, log, client) for make in PROJECTOR_TABLE.values())
    return [each.name for each in projections if each.keeps_content and kind in each.kinds]


async def _count_runs(store: Store) -> list[Metric]:
    about = "Runs of every namespace."
    return [gauge_by("state", "runs", about, count_by_state(store.db))] if store.is_open else []
