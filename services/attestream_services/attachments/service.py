"""The attachments service's wiring: a projector, and the eraser that acts on its index."""

from attestream._client import Client
from attestream._settings import Settings
from attestream_projections.attachments import AttachmentsProjection
from attestream_services.attachments.eraser import Eraser
from attestream_services.broker.blobs import Blobs
from attestream_services.host import Host
from attestream_services.projector.service import open_store, route_projection, run_projector


async def serve(settings: Settings) -> None:
    host = Host(AttachmentsProjection.name, settings)
    with open_store(AttachmentsProjection(), settings.paths.projections) as store:
        feed = route_projection(host, store)
        async with Client(settings, "attestream-attachments") as client:
            await run_projector(host, store, feed, Eraser(store, feed, Blobs(host.link), client).run)
