"""Keeping other sites out. A ledger on loopback is within reach of any page that its user visits."""

import re
from collections.abc import Collection, Mapping

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from attestream_contracts.errors import Code, Error, quoted
from attestream_services.gateway.problems import problem_response

_LOOPBACK = re.compile(r"(?:[a-z0-9-]+\.)*localhost|127(?:\.[0-9]{1,3}){3}|\[::1\]")


def objection(
    headers: Mapping[str, str], method: str, path: str, allowed_hosts: Collection[str] | None
) -> str | None:
    """Why a request may come from another site's page, if it may. Programs send none of these headers."""
    host = headers.get("host", "localhost").lower()
    name = re.sub(r":[0-9]*$", "", host)
    if allowed_hosts is not None and not _LOOPBACK.fullmatch(name) and name not in allowed_hosts:
        # A site can point its own name at 127.0.0.1, and the browser then takes us for that site.
        return f"this gateway does not answer to {quoted(name)}; add the name to ATTESTREAM_ALLOWED_HOSTS"
    origin = headers.get("origin")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        return f"pages of {quoted(origin)} may not use this gateway; call it from a server of yours"
    follows_a_link = method == "GET" and path == "/" and headers.get("sec-fetch-dest") == "document"
    if headers.get("sec-fetch-site") in ("cross-site", "same-site") and not follows_a_link:
        return "pages of other sites may not use this gateway; call it from a server of yours"
    return None


def keep_other_sites_out(app: ASGIApp, allowed_hosts: Collection[str] | None) -> ASGIApp:
    """None allows every host name: a page that borrows ours still has no token."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        why = objection(Headers(scope=scope), scope["method"], scope["path"], allowed_hosts)
        answer = app if why is None else problem_response(Error(Code.FORBIDDEN, why, False))
        await answer(scope, receive, send)

    return guarded
