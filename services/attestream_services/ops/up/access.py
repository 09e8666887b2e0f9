"""Who is who on the broker of `up`: the services by their key, and everyone else as a client.

`accounts.conf` says what each may do.
"""

import asyncio
import secrets
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
import nats.errors
import nkeys
from nats.aio.msg import Msg

from attestream.transport.client import Client
from attestream.transport.home import Home
from attestream.transport.settings import Settings
from attestream_contracts.api.access import LOCAL_ACCOUNT
from attestream_contracts.errors import Refused
from attestream_contracts.jsontext import encode
from attestream_services.ops.cluster import BadPlan
from attestream_services.ops.cluster.accounts import ACCOUNT
from attestream_services.ops.cluster.folder import ensure_key
from attestream_services.ops.up.broker import new_credential
from attestream_services.runtime.jetstream.streams import LOG, STREAM_NAMES
from attestream_services.runtime.startup import LOOPBACK, CannotStart

RECONNECT_WAIT_S = 0.05
PERMISSIONS_FILE = Path(__file__).with_name("client-permissions.json")


def services_key(home: Home) -> Path:
    """It outlasts `up`, so that a service beside it gets in again after a restart."""
    return home.root / "services.nk"


def as_services(settings: Settings) -> Settings:
    """Adds the services' key if the broker is that of this home's `up`."""
    up, key = settings.paths.addresses(), services_key(settings.paths)
    if up is None or settings.nats_credentials or not key.exists():
        return settings
    port = urlsplit(up.nats_url).port
    place = (settings.nats_url or up.nats_url).rpartition("@")[2].removeprefix("nats://")
    if place not in (f"{LOOPBACK}:{port}", f"localhost:{port}"):
        return settings
    return settings.changed(nats_url=up.nats_url, nats_credentials=key)


def adopt_streams(store: Path) -> None:
    """A broker without accounts keeps its streams under `$G`. Each moves to its account's folder."""
    old, ledgers, clients = (store / "jetstream" / account for account in ("$G", ACCOUNT, LOCAL_ACCOUNT))
    if old.is_dir() and not ledgers.exists():
        for stream in list(old.glob("streams/*")):
            if stream.name not in STREAM_NAMES:
                (clients / "streams").mkdir(parents=True, exist_ok=True)
                stream.rename(clients / "streams" / stream.name)
        old.rename(ledgers)
    elif (old / "streams" / LOG).is_dir():
        raise CannotStart(
            f"there is a log in {ledgers}, and another in {old}, which an older attestream has begun since; "
            "move away the folder of the one that you do not want"
        )


class Logins:
    """The secrets of one `up`. With a credential, clients must show it."""

    def __init__(self, home: Home, credential: str | None) -> None:
        self._credential = credential or new_credential()
        self._issuer = nkeys.from_seed(nkeys.encode_seed(secrets.token_bytes(32), nkeys.PREFIX_BYTE_ACCOUNT))
        try:
            services = ensure_key(services_key(home))
        except BadPlan as fault:
            raise CannotStart(str(fault)) from None
        self.broker_env = {
            "ATTESTREAM_BROKER_CREDENTIAL": self._credential,
            "ATTESTREAM_SERVICES_KEY": services,
            "ATTESTREAM_CALLOUT_KEY": self._issuer.public_key.decode(),
        }

    async def answer_callouts(self, settings: Settings) -> None:
        """Until cancelled, let in each client that passes the credential as its NATS token."""
        async with Client(settings, "attestream-up") as client:
            while True:
                with suppress(Refused, nats.errors.Error):
                    link = await client.link()
                    await link.connection.subscribe("$SYS.REQ.USER.AUTH", cb=self._answer)
                    while link.connected:
                        await asyncio.sleep(RECONNECT_WAIT_S)
                await asyncio.sleep(RECONNECT_WAIT_S)

    async def _answer(self, callout: Msg) -> None:
        request = msgspec.json.decode(urlsafe_b64decode(callout.data.split(b".")[1] + b"=="))["nats"]
        user, token = request["user_nkey"], request["connect_opts"].get("auth_token", "")
        if secrets.compare_digest(token.encode(), self._credential.encode()):
            permissions = msgspec.json.decode(PERMISSIONS_FILE.read_bytes())
            rights = {"pub": permissions["publish"], "sub": permissions["subscribe"]}
            verdict = {"jwt": self._jwt(user, LOCAL_ACCOUNT, type="user", **rights)}
        else:
            verdict = {"error": "its token is not the text of the home's broker.credential"}
        answer = self._jwt(user, request["server_id"]["id"], type="authorization_response", **verdict)
        await callout.respond(answer.encode())

    def _jwt(self, user: str, audience: str, **claims: Any) -> str:
        issuer = self._issuer.public_key.decode()
        body = {"iss": issuer, "sub": user, "aud": audience, "nats": claims | {"version": 2}}
        signed = ".".join(_base64(encode(part)) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
        return f"{signed}.{_base64(self._issuer.sign(signed.encode()))}"


def _base64(data: bytes) -> str:
    return urlsafe_b64encode(data).rstrip(b"=").decode()
