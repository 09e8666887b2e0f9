"""Where everything on disk lies. Writers and readers alike resolve the home here."""

import logging
import os
import re
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import msgspec
from platformdirs import user_data_path

from attestream_contracts.jsontext import decode_fields, encode
from attestream_contracts.log.data import NamespaceSettings

log = logging.getLogger("attestream")


def resolve_root(value: str | Path | None, default: Path, setting: str) -> Path:
    """Turn a setting into an absolute folder, without ever consulting the working directory.

    Two processes that start in different folders must agree, so a relative path gives the default.
    """
    text = str(value or "").strip()
    path = absolute_root(text)
    if text and not path:
        log.warning("%s=%r is not an absolute path, so %s is used instead", setting, text, default)
    return path or default


def absolute_root(text: str) -> Path | None:
    """Only `~` is expanded. Variables, `..` and links stay as they are written."""
    try:
        path = Path(text.strip()).expanduser()
    except RuntimeError:  # `~name` of a user who does not exist
        return None
    return path if path.is_absolute() else None


def resolve_home(value: str | Path | None) -> Path:
    return resolve_root(value, user_data_path("attestream", appauthor=False), "ATTESTREAM_HOME")


class Addresses(msgspec.Struct, frozen=True):
    """What a running `attestream up` leaves in the home for clients to find."""

    nats_url: str
    http_url: str
    pids: dict[str, int] = {}
    certificate: str | None = None
    """The gateway's own, in PEM. It need not name the address above."""


class Home:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.addresses_file = root / "up.json"
        self.credential_file = root / "broker.credential"
        """What the broker of a running `up --auth` asks of its clients."""
        self.broker = root / "broker"
        self.ledger_id_file = root / "ledger.id"
        self.logs = root / "logs"
        self.notary = root / "notary"
        self.projections = root / "projections"
        self.traces = root / "traces"
        self.spool_file = root / "spool" / "events.sqlite3"

    def no_ledger(self, variable: str) -> str:
        remedy = f"start one with `attestream up`, or set {variable}"
        return f"no ledger is running on the home {self.root}; {remedy}"

    def settings_file(self, namespace: str) -> Path:
        return self.root / "settings" / f"{namespace}.json"

    def known_settings(self, namespace: str) -> NamespaceSettings | None:
        """The namespace's settings as a client last saw them, without those that only a newer one knows."""
        try:
            fields = decode_fields(self.settings_file(namespace).read_bytes())
            known = {name: fields[name] for name in NamespaceSettings.__struct_fields__ if name in fields}
            return msgspec.json.decode(encode(known), type=NamespaceSettings)
        except (OSError, ValueError):
            return None

    def remember_settings(self, namespace: str, settings: NamespaceSettings) -> None:
        """A new process then enforces them although it cannot reach the ledger."""
        if settings != self.known_settings(namespace):
            _remember(self.settings_file(namespace), encode(settings))

    def known_ledger_id(self) -> str | None:
        try:
            return self.ledger_id_file.read_text().strip() or None
        except (OSError, UnicodeError):
            return None

    def remember_ledger_id(self, ledger_id: str) -> None:
        _remember(self.ledger_id_file, ledger_id.encode())

    def credential(self) -> str | None:
        try:
            return self.credential_file.read_text().strip()
        except (OSError, UnicodeError):
            return None

    def for_gateway(self, url: str | None) -> "Home":
        """What clients keep for one gateway. With no address, it is that of this home's `up`."""
        return Home(self.root / "gateways" / (_folder_name(url) if url else "up"))

    def for_broker(self, address: str) -> "Home":
        """What clients remember of a named broker's ledger. Their spool is the home's own."""
        return Home(self.root / "brokers" / _folder_name(address))

    def gateways(self) -> list["Home"]:
        try:
            return [Home(folder) for folder in sorted((self.root / "gateways").iterdir())]
        except OSError:
            return []

    def addresses(self) -> Addresses | None:
        try:
            return msgspec.json.decode(self.addresses_file.read_bytes(), type=Addresses)
        except (OSError, msgspec.DecodeError):
            return None


def _folder_name(address: str) -> str:
    readable = re.sub(r"[^a-z0-9.]+", "-", address.rpartition("://")[2])[:60]
    return f"{readable}-{sha256(address.encode()).hexdigest()[:16]}"


def _remember(path: Path, content: bytes) -> None:
    draft = path.with_suffix(f".{os.urandom(4).hex()}")
    with suppress(OSError):  # a read-only home costs only the head start
        make_private_folder(path.parent)
        draft.write_bytes(content)
        draft.replace(path)


def make_private_folder(folder: Path) -> None:
    """The home too is for its owner alone: `up` will keep the whole ledger in it."""
    if not folder.parent.exists():
        make_private_folder(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
