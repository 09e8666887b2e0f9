"""The projectors of tracking and knowledge chains."""

from attestream._settings import Settings
from attestream_projections.knowledge import KnowledgeProjection
from attestream_projections.tracking import TrackingProjection
from attestream_services.projector.service import serve_projection


async def serve_tracking(settings: Settings) -> None:
    await serve_projection(TrackingProjection(), settings)


async def serve_knowledge(settings: Settings) -> None:
    await serve_projection(KnowledgeProjection(), settings)
