"""The streams, and the settings without which the broker would quietly drop history."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec

from attestream.transport import majority
from attestream.transport.link import Denied, Link
from attestream_contracts.errors import Code, Refused
from attestream_contracts.limits import MIB
from attestream_contracts.log.subjects import WHOLE_LOG
from attestream_services.runtime.jetstream.api import NO_STREAM, BrokerError, call

LOG = majority.LOG
UPLOADS = "ATTEST_UPLOADS"
KEYS = "ATTEST_KEYS"
CONTENT = "ATTEST_CONTENT"
BUCKET = "ATTEST_BLOBS"
BLOBS = f"OBJ_{BUCKET}"
TOKEN_BUCKET = "ATTEST_TOKENS"
TOKENS = f"KV_{TOKEN_BUCKET}"
RESTORING = "ATTEST_RESTORING"
"""Exists only from the beginning of a restore to its end."""

UPLOAD_LIFETIME_S = 300
MAX_STAGED_BYTES = 512 * MIB
MAX_CONSUMERS = 100_000
"""Each read of the log under way has one. Where a stream names no limit, nats-server 2.15 allows 1,000."""
MIN_PAYLOAD_BYTES = MIB
"""The broker's default. It closes the connection of whoever sends more than its limit."""
_SAFE_CLUSTER_VERSION = (2, 10, 23)
_ONE_SYNC_A_BATCH_VERSION = (2, 15)
_NO_PEERS = 10005
_NOT_CLUSTERED = 10074

_KEEPS_EVERYTHING = {
    "storage": "file",
    "retention": "limits",
    "discard": "new",
    "max_age": 0,
    "max_msgs": -1,
    "max_msgs_per_subject": -1,
}
# What each stream must have. Its limit in bytes and its replicas are the operator's to choose.
_STREAMS: dict[str, dict[str, Any]] = {
    LOG: {"subjects": [WHOLE_LOG], "deny_delete": True, "deny_purge": True, **_KEEPS_EVERYTHING},
    KEYS: {"subjects": ["attest.keys.>"], "deny_purge": True, **_KEEPS_EVERYTHING},
    CONTENT: {"subjects": ["attest.content.>"], **_KEEPS_EVERYTHING},
    BLOBS: {
        "subjects": [f"$O.{BUCKET}.C.>", f"$O.{BUCKET}.M.>"],
        "allow_rollup_hdrs": True,
        **_KEEPS_EVERYTHING,
    },
    # In memory, because a request holds content, which must reach no disk unsealed.
    UPLOADS: {"subjects": ["attest.upload.>"], "storage": "memory", "discard": "new"},
    TOKENS: {"subjects": [f"$KV.{TOKEN_BUCKET}.>"], "storage": "file", "discard": "new"},
}
_UNSAFE: dict[str, tuple[object, str]] = {
    "persist_mode": ("async", "acknowledges a write before it is on disk"),
    "allow_msg_ttl": (True, "lets a message expire"),
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    LOG: {"max_consumers": MAX_CONSUMERS},
    BLOBS: {"allow_direct": True},
    TOKENS: {"max_msgs_per_subject": 1, "allow_rollup_hdrs": True, "deny_delete": True},
    UPLOADS: {"max_bytes": MAX_STAGED_BYTES, "max_age": UPLOAD_LIFETIME_S * 10**9},
}
STREAM_NAMES = tuple(_STREAMS)


class UnsafeStream(Exception):
    pass


class NotSetUp(Refused):
    """A ledger waits this out, so that it may start before the streams are set up."""

    def __init__(self, name: str) -> None:
        super().__init__(
            Code.UNAVAILABLE,
            f"stream {name} does not exist, and these credentials may not create it; "
            "run `attestream broker setup` with the admin's",
        )


def hazards(config: Mapping[str, Any], version: tuple[int, ...]) -> list[str]:
    found = [
        f"{setting} is {config.get(setting)!r} and must be {safe!r}"
        for setting, safe in _STREAMS[config["name"]].items()
        if config.get(setting) != safe
    ]
    found += [
        f"{setting} is {unsafe!r}, which {harm}, and only a new stream can be without it"
        for setting, (unsafe, harm) in _UNSAFE.items()
        if config.get(setting) == unsafe
    ]
    if config.get("num_replicas", 1) > 1 and version < _SAFE_CLUSTER_VERSION:
        found.append("it is replicated, and a cluster of servers older than 2.10.23 can fork a chain")
    return found


async def stream_info(link: Link, name: str) -> Any:
    """None if there is no such stream."""
    try:
        return await call(link, f"STREAM.INFO.{name}")
    except BrokerError as error:
        if error.number != NO_STREAM:
            raise
        return None


async def ensure_streams(link: Link, replicas: int = 1) -> None:
    if await stream_info(link, RESTORING):
        raise UnsafeStream("a restore into this broker has not finished; wait for it, or run it again")
    await create_streams(link, replicas)


def server_version(link: Link) -> tuple[int, int, int]:
    server = link.connection.connected_server_version
    return server.major, server.minor, server.patch


def check_replicas(replicas: int, version: tuple[int, ...]) -> None:
    if replicas > 1 and version < _SAFE_CLUSTER_VERSION:
        raise UnsafeStream(
            f"ATTESTREAM_REPLICAS is {replicas}, and a cluster of nats-server {'.'.join(map(str, version))} "
            "can fork a chain; upgrade every server to 2.10.23 or newer"
        )


async def create_stream(link: Link, config: Mapping[str, Any], replicas: int) -> Any:
    try:
        return await replicated(link, "CREATE", config, replicas)
    except Denied:
        raise NotSetUp(config["name"]) from None


async def replicated(link: Link, operation: str, config: Mapping[str, Any], replicas: int) -> Any:
    """Create or update a stream, so that this many servers keep it."""
    check_replicas(replicas, server_version(link))
    try:
        return await call(link, f"STREAM.{operation}.{config['name']}", {**config, "num_replicas": replicas})
    except BrokerError as error:
        if error.number == _NO_PEERS:
            raise Refused(
                Code.UNAVAILABLE,
                f"the cluster cannot find {replicas} servers for stream {config['name']} "
                f"({error.description}); start them all",
            ) from None
        if error.number != _NOT_CLUSTERED:
            raise
        raise UnsafeStream(
            f"ATTESTREAM_REPLICAS is {replicas}, and the broker is a single server; set it to 1"
        ) from None


async def create_streams(link: Link, replicas: int = 1, names: Sequence[str] = STREAM_NAMES) -> None:
    """Create the streams that are missing. One that exists is checked, and keeps what it was given."""
    if (limit := link.connection.max_payload) < MIN_PAYLOAD_BYTES:
        raise UnsafeStream(f"the broker's max_payload is {limit:,} bytes; set it to 1MB or more")
    for name in names:
        if (info := await stream_info(link, name)) is None:
            config = {"name": name, **_STREAMS[name], **_DEFAULTS.get(name, {})}
            info = await create_stream(link, config, replicas)
        if found := hazards(info["config"], server_version(link)):
            raise UnsafeStream(f"stream {name} is not safe to use: {'; '.join(found)}. Correct its settings.")
        if name == LOG and (lacking := _lacking(info["config"], server_version(link))):
            # A cluster's services may not, so there `broker setup` does it. 2.10 cannot, and needs none.
            with suppress(Denied, BrokerError):
                await call(link, f"STREAM.UPDATE.{LOG}", info["config"] | lacking)


def _lacking(log: Mapping[str, Any], version: tuple[int, ...]) -> dict[str, Any]:
    batches = version >= _ONE_SYNC_A_BATCH_VERSION and log["num_replicas"] == 1
    return (_DEFAULTS[LOG] if log["max_consumers"] <= 0 else {}) | (
        {"allow_atomic": True} if batches and not log.get("allow_atomic") else {}
    )


class Prepared(msgspec.Struct, frozen=True):
    name: str
    outcome: Literal["created", "changed", "kept"]
    replicas: int


async def set_up(link: Link, replicas: int | None) -> list[Prepared]:
    """Of a stream that exists the replicas change. With None, new streams get the log's."""
    try:
        found = {name: await stream_info(link, name) for name in STREAM_NAMES}
        configs = {name: info["config"] for name, info in found.items() if info}
        first = next((config["num_replicas"] for config in configs.values()), 1)
        await ensure_streams(link, replicas or first)
        prepared = []
        for name in STREAM_NAMES:
            if name not in configs:
                prepared.append(Prepared(name, "created", replicas or first))
            elif replicas and replicas != configs[name]["num_replicas"]:
                await replicated(link, "UPDATE", (await stream_info(link, name))["config"], replicas)
                prepared.append(Prepared(name, "changed", replicas))
            else:
                prepared.append(Prepared(name, "kept", configs[name]["num_replicas"]))
    except (Denied, NotSetUp):
        raise Refused(
            Code.FORBIDDEN,
            "these credentials may not set streams up; name the admin's key in ATTESTREAM_NATS_CREDENTIALS",
        ) from None
    return prepared
