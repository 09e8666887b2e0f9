"""Settings, read from `ATTESTREAM_*` variables and never written back to the environment."""

import os
import re
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field, fields
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from attestream.transport.home import Home, resolve_home
from attestream_contracts.limits import MIB

RUN_VARIABLE = "ATTESTREAM_RUN"
STEP_BUDGET_VARIABLE = "ATTESTREAM_STEP_BUDGET"
"""A `Budget` as JSON. Its `max_steps` and `max_tool_calls` count over all the runs of this process."""

_URL = re.compile(
    r"https?://(?:[\w.-]+|\[[0-9a-f:.]+\])(?::[1-9][0-9]{0,4})?(?:/[\w.~%/-]*)?", re.ASCII | re.IGNORECASE
)
_MAY_HOLD_SECRETS = ("token", "url", "public_url", "nats_url")
_YES_OR_NO = dict.fromkeys(("y", "yes", "on", "t"), True) | dict.fromkeys(("n", "no", "off", "f"), False)

Port = Annotated[int, Meta(ge=0, le=65535)]


class InvalidSetting(ValueError):
    def __init__(self, name: str, value: object, why: str) -> None:
        given = "what was given" if name in _MAY_HOLD_SECRETS else repr(value)
        super().__init__(f"the setting {name} cannot be {given}: {why}")


@dataclass(frozen=True, init=False)
class Settings:
    home: Path
    """The folder for local data."""
    namespace: str = "default"
    """Where to record and read."""
    url: str | None = None
    """A gateway. With it, the SDK and the command line work over HTTP alone."""
    token: str | None = field(default=None, repr=False)
    """For the gateway."""
    ca_file: Path | None = None
    """The certificates that vouch for an HTTPS gateway, in place of the system's."""
    nats_url: str | None = field(default=None, repr=False)
    """The broker's servers, with commas between."""
    nats_credentials: Path | None = field(default=None, repr=False)
    """A file with an NKey seed, or a `.creds` file."""
    nats_ca: Path | None = None
    """The authorities that may vouch for the broker, in place of the system's. TLS is then required."""
    nats_cert: Path | None = None
    """A client certificate for the broker."""
    nats_key: Path | None = field(default=None, repr=False)
    """That certificate's key."""
    nats_server: Path | None = None
    """The nats-server program that `up` starts."""
    nats_port: Port = 4222
    """The port of the broker that `up` starts."""
    replicas: Annotated[int, Meta(ge=1, le=5)] = 1
    """How many servers of a cluster keep each stream and bucket that is created."""
    http_port: Port = 8420
    """The gateway's port."""
    grpc_port: Port | None = None
    """Where the gateway takes OTLP over gRPC, usually 4317. Without it, it does not."""
    http_host: str = "127.0.0.1"
    """The gateway's address."""
    auth: bool = False
    """Whether the gateway asks for tokens, and the broker of `up` for the home's credential."""
    tls_cert: Path | None = None
    """The gateway's certificate in PEM, followed by any that vouch for it. With it, it speaks HTTPS."""
    tls_key: Path | None = field(default=None, repr=False)
    """That certificate's key, unless the same file holds it."""
    behind_tls_proxy: bool = False
    """Whether a proxy does TLS for the gateway, which may then speak plain HTTP beyond loopback."""
    allowed_hosts: str = ""
    """Names beside loopback's that the gateway answers to, with commas between: a proxy's, for example."""
    public_url: str | None = None
    """Where people reach the gateway, for the links in webhooks. By default, that of `up`."""
    webhook_networks: str = ""
    """Private or loopback addresses and networks that webhooks may reach, with commas between."""
    log_format: Literal["text", "json"] = "text"
    """Or `json`."""
    probe_host: str = "127.0.0.1"
    """The probe port's address."""
    probe_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    """Where `serve` answers /healthz and /readyz for its own process."""
    lost_notary: str | None = None
    """The ledger id whose signing key is lost for good. A notary with another key then takes its place."""
    content_key: Path | None = None
    """The master key's file. By default `content.key` beside the services' key, or else in the home."""
    lost_content_key: str | None = None
    """The id of a master key that is lost for good. A ledger then goes on with a new one."""
    spool_bytes: Annotated[int, Meta(ge=0)] = 256 * MIB
    """How much the SDK may keep under the home while the ledger is away."""

    def __init__(self, **given: Any) -> None:
        """An argument outranks its variable, and an empty variable is not set."""
        types = {each.name: each.type for each in fields(self)}
        for name in given.keys() - types.keys():
            raise TypeError(f"there is no setting {name!r}")
        environment = {name.upper(): value for name, value in os.environ.items() if value}
        variables = {name: environment.get(f"ATTESTREAM_{name.upper()}") for name in types}
        written = {"home": None} | {name: value for name, value in variables.items() if value} | given
        values = {name: _read(name, value, types[name]) for name, value in written.items()}
        for name in ("nats_credentials", "nats_ca", "nats_cert", "nats_key"):
            # These are for a named broker, and are read again after the program may have changed folder.
            if path := values.get(name):
                values[name] = path.absolute() if values.get("nats_url") else None
        vars(self).update(values)

    def is_set(self, name: str) -> bool:
        """Whether an argument or a variable gave it."""
        return name in vars(self)

    def changed(self, **values: Any) -> Self:
        """A copy with these values, as they are. The environment is not read again."""
        other = copy(self)
        vars(other).update(values)
        return other

    @property
    def paths(self) -> Home:
        return Home(self.home)

    @property
    def over_http(self) -> bool:
        """A token with no address at all is for the gateway of this home's `up`."""
        return bool(self.url or (self.token and not self.nats_url))

    @property
    def client_paths(self) -> Home:
        """Where a client keeps its spool. Each gateway has its own."""
        return self.paths.for_gateway(self.url) if self.over_http else self.paths

    def gateway_url(self) -> str | None:
        """The configured gateway, else the one that `up` runs on this home, else None."""
        return self.url or (up.http_url if (up := self.paths.addresses()) else None)

    def broker_url(self) -> str | None:
        """The configured broker, else the one that `up` runs on this home, else None."""
        if self.url and not self.nats_url:  # beside a gateway, the home's `up` may well be another ledger
            return None
        up = self.paths.addresses()
        if up is None or self.nats_url not in (None, "", up.nats_url):
            return self.nats_url or None
        credential = not self.nats_credentials and self.paths.credential()  # which goes to no other broker
        return up.nats_url.replace("://", f"://client:{credential}@", 1) if credential else up.nats_url


def _read(name: str, value: Any, kind: Any) -> Any:
    if name == "home":
        return resolve_home(value)
    try:
        meant = _YES_OR_NO.get(str(value).lower(), value) if kind is bool else value
        typed = msgspec.convert(meant, kind, strict=False, dec_hook=lambda _, path: Path(path))
        return _CHECKS[name](typed) if name in _CHECKS and typed is not None else typed
    except ValueError as error:
        raise InvalidSetting(name, value, str(error)) from None


def _checked_url(value: str) -> str | None:
    """One spelling for each gateway, since its spool goes by it."""
    if not value:
        return None
    if not _URL.fullmatch(value := value.strip()):
        raise ValueError("write it as https://HOST[:PORT][/PATH], or http://, with no password or query")
    parts = urlsplit(value)
    host = parts.netloc.lower()
    if parts.port == {"http": 80, "https": 443}[parts.scheme]:
        host = host.rpartition(":")[0]
    return f"{parts.scheme}://{host}{parts.path.rstrip('/')}"


def _checked_token(value: str) -> str | None:
    if not re.fullmatch("[!-~]*", token := value.strip()):
        raise ValueError("a token is one word of printable ASCII")
    return token or None


def _checked_file(path: Path) -> Path:
    if not path.is_file():
        raise ValueError("there is no such file")
    return path.absolute()


def _checked_networks(value: str) -> str:
    return ",".join(str(ip_network(each, strict=False)) for each in value.replace(",", " ").split())


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "url": _checked_url,
    "public_url": _checked_url,
    "webhook_networks": _checked_networks,
    "token": _checked_token,
    "ca_file": _checked_file,
}
