"""The dashboard: static files that use the HTTP API like any other client."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

# Trusted Types with no policy: the browser refuses to parse any string as markup or script.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",  # so that an upgrade never mixes the modules of two versions
}
# A machine's own table may call a module text/plain, and a browser then refuses to run it.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class _Files(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        media_type = _MEDIA_TYPES.get(Path(path).suffix, "text/plain")
        response.headers.update({**_HEADERS, "Content-Type": f"{media_type}; charset=utf-8"})
        return response


def dashboard_routes() -> list[BaseRoute]:
    files = _Files(directory=Path(__file__).parent / "static")

    async def index(request: Request) -> Response:
        return await files.get_response("index.html", request.scope)

    return [Route("/", index), Mount("/dashboard", files)]
