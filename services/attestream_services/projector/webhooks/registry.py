"""Adding, listing and removing webhooks. Each is sealed under a key of its own, which goes when it does."""

import asyncio
import secrets
from base64 import b64encode
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from attestream.transport.http import CONNECT_TIMEOUT_S
from attestream.transport.link import Link
from attestream_contracts.api.queries import AddWebhook, ListWebhooks, RemoveWebhook
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.times import format_time
from attestream_contracts.webhooks import hooks
from attestream_contracts.webhooks.hooks import IssuedWebhook, Network, Webhook, Webhooks
from attestream_services.projector.webhooks import post
from attestream_services.runtime.jetstream import webhooks as bucket
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.sealed.keys import Keys

ID_BYTES, SECRET_BYTES = 8, 32


class Hook(msgspec.Struct, frozen=True):
    namespace: str
    shown: Webhook
    url: str
    secret: str

    def __repr__(self) -> str:
        return f"Hook(id={self.shown.id!r})"


class Registry:
    def __init__(self, link: Link, master_path: Path, allowed: Sequence[Network]) -> None:
        self._link, self._master_path, self._allowed = link, master_path, allowed
        self._adding = asyncio.Lock()

    def _keys(self) -> Keys:
        """New each time, since another instance may have stored or destroyed a key."""
        return Keys(self._link, self._master_path)

    async def changes(
        self, namespace: str = "*", after: int = 0
    ) -> AsyncIterator[tuple[str, Hook | None, int]]:
        """The id, the webhook and the revision of each that was added or removed since."""
        async for key, value, revision in bucket.records(self._link, f"hook.{namespace}.*", after):
            hook = (
                await self._open(key, msgspec.json.decode(value, type=bucket.SealedHook)) if value else None
            )
            yield key.rpartition(".")[2], hook, revision

    async def _open(self, key: str, sealed: bucket.SealedHook) -> Hook | None:
        cipher = await self._keys().find(sealed.key)
        plain = None if isinstance(cipher, str) else cipher.unwrap(sealed.ciphertext, key.encode())
        return msgspec.json.decode(plain, type=Hook) if plain else None

    async def _of(self, namespace: str) -> list[Hook]:
        found = [hook async for _, hook, _ in self.changes(namespace) if hook]
        return sorted(found, key=lambda hook: hook.shown.created_at)

    async def add(self, namespace: str, query: AddWebhook) -> IssuedWebhook:
        """To add the same again gives the same, so a retry is safe."""
        target, on = hooks.read_url(query.url), hooks.occasions(query.on, query.cost_usd)
        try:
            with suppress(OSError):  # the name may resolve later, and every message checks it anew
                await asyncio.wait_for(post.addresses_of(target, self._allowed), CONNECT_TIMEOUT_S)
        except post.NotAllowed as fault:
            raise Refused(Code.FORBIDDEN, str(fault)) from None
        wanted = Webhook(
            id="", created_at="", origin=target.origin, on=on, cost_usd=query.cost_usd, format=query.format
        )
        async with self._adding:
            present = await self._of(namespace)
            same = (
                it
                for it in present
                if (it.url, replace(it.shown, id="", created_at="")) == (query.url, wanted)
            )
            if not (hook := next(same, None)):
                if len(present) >= hooks.MAX_WEBHOOKS:
                    message = f"a namespace is limited to {hooks.MAX_WEBHOOKS} webhooks; remove one first"
                    raise Refused(Code.INVALID_REQUEST, message)
                hook = await self._create(namespace, wanted, query.url)
        return IssuedWebhook(secret=hook.secret, **asdict(hook.shown))

    async def _create(self, namespace: str, wanted: Webhook, url: str) -> Hook:
        shown = replace(wanted, id=secrets.token_hex(ID_BYTES), created_at=format_time(datetime.now(UTC)))
        hook = Hook(namespace, shown, url, f"whsec_{b64encode(secrets.token_bytes(SECRET_BYTES)).decode()}")
        slot, (key, cipher) = bucket.hook_slot(self._link, namespace, shown.id), await self._keys().take()
        await bucket.progress_slot(self._link, shown.id).write(bucket.Progress(await Log(self._link).end()))
        await slot.write(bucket.SealedHook(key, cipher.wrap(encode(hook), slot.key.encode())))
        return hook

    async def listed(self, namespace: str, query: ListWebhooks) -> Webhooks:
        return Webhooks([await self._with_progress(hook.shown) for hook in await self._of(namespace)])

    async def _with_progress(self, shown: Webhook) -> Webhook:
        progress = (await bucket.progress_slot(self._link, shown.id).read())[0] or bucket.Progress()
        return replace(shown, delivered_at=progress.delivered_at, problem=progress.problem)

    async def remove(self, namespace: str, query: RemoveWebhook) -> Webhook:
        for hook in await self._of(namespace):
            slot = bucket.hook_slot(self._link, namespace, hook.shown.id)
            if hook.shown.id == query.webhook and (sealed := (await slot.read())[0]):
                await slot.write(None)
                await self._keys().destroy([sealed.key])
                return hook.shown
        # What was given may be the URL, so it is not repeated.
        raise Refused(Code.NOT_FOUND, "no webhook has this id; `attestream webhook list` shows the ids")
