"""Where access tokens are kept: in the broker's bucket, or by way of a gateway."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

import msgspec

from attestream.transport.client import Client
from attestream.transport.gateway import Gateway, refusal_of
from attestream.transport.link import Unreachable
from attestream.transport.settings import Settings
from attestream_contracts.api.access import ALL_NAMESPACES, IssuedToken, NewToken, Token, Tokens, is_token_id
from attestream_contracts.jsontext import encode
from attestream_services.ops.up.access import as_services
from attestream_services.runtime.jetstream.streams import TOKENS, stream_info
from attestream_services.runtime.jetstream.tokens import TokenBucket, no_such_token

AnswerT = TypeVar("AnswerT")


class GatewayTokens:
    """A `TokenBucket` that sees one namespace at a time: the settings' own, where none is named."""

    def __init__(self, gateway: Gateway, settings: Settings) -> None:
        self._gateway, self._settings = gateway, settings

    async def create(self, namespace: str, wanted: NewToken) -> IssuedToken:
        return await self._ask("POST", self._path(namespace), IssuedToken, encode(wanted))

    async def tokens(self, namespace: str) -> list[Token]:
        return (await self._ask("GET", self._path(namespace), Tokens)).tokens

    async def revoke(self, namespace: str, token_id: str) -> Token:
        if not is_token_id(token_id):  # it may be most of a token, which belongs in no URL
            raise no_such_token()
        return await self._ask("DELETE", f"{self._path(namespace)}/{token_id}", Token)

    def _path(self, namespace: str) -> str:
        return f"/api/v1/{self._settings.namespace if namespace == ALL_NAMESPACES else namespace}/tokens"

    async def _ask(self, method: str, path: str, answer: type[AnswerT], body: bytes = b"") -> AnswerT:
        reply = await self._gateway.request(method, path, body)
        if (method, reply.status) == ("DELETE", 404):
            raise no_such_token()
        try:
            return msgspec.json.decode(reply.body, type=answer)
        except ValueError:
            raise refusal_of(reply, self._settings.url or "") from None


@asynccontextmanager
async def keeper_of(settings: Settings) -> AsyncIterator[TokenBucket | GatewayTokens]:
    """A token alone does not choose the gateway, so that the home of `up` never needs an admin's."""
    if settings.url:
        gateway = Gateway(settings, patient=True)
        try:
            yield GatewayTokens(gateway, settings)
        finally:
            await gateway.close()
        return
    async with Client(as_services(settings.changed(url=None, token=None))) as client:
        link = await client.link()
        if await stream_info(link, TOKENS) is None:
            raise Unreachable("this broker has no bucket for tokens yet; start the ledger first")
        yield TokenBucket(link)
