"""From what was seen to a verdict. What could not be seen is `unknown`, never `ok`."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import msgspec

from attestream.transport.home import absolute_root
from attestream.transport.majority import has_majority, silent_peers
from attestream_contracts.api.wire import Status
from attestream_contracts.errors import Refused
from attestream_contracts.limits import MIB
from attestream_services.ops.up.nats_server import (
    OLDEST_VERSION,
    SUPPORTED_VERSION,
    WANTED_VERSION,
    Version,
    dotted,
)
from attestream_services.runtime.jetstream.streams import MIN_PAYLOAD_BYTES, hazards

SAME_HOME = "same home"
MIN_FREE_BYTES = 1024 * MIB
MAX_FILL = 0.9
"""Of a stream's limit in bytes."""


class Check(msgspec.Struct, frozen=True):
    name: str
    status: Literal["ok", "unknown", "problem"]
    detail: str
    remedy: str | None = None


def refused(name: str, refusal: Refused) -> Check:
    cause, _, remedy = refusal.message.partition("; ")
    return Check(name, "problem", cause, remedy or None)


def home_setting(home: Path, setting: str) -> Check:
    if setting.strip() and absolute_root(setting) is None:
        detail = f"ATTESTREAM_HOME={setting!r} is not an absolute path, so {home} is used"
        return Check("home", "problem", detail, "set it to an absolute path")
    return Check("home", "ok", f"this shell reads {home}")


def shared_home(home: Path, here: Mapping[str, Path], elsewhere: Mapping[str, str]) -> Check:
    """`here` has the homes of the services on this machine, and `elsewhere` the machines of the others."""
    name = SAME_HOME
    if apart := {service: other for service, other in here.items() if other != home}:
        homes = list(dict.fromkeys(map(str, apart.values())))
        detail = (
            f"{', '.join(apart)} write under {' and '.join(homes)}, but this shell reads {home}, "
            "so it will not find their files"
        )
        remedy = f"export ATTESTREAM_HOME={shlex.quote(homes[0])}, or start the services on this shell's home"
        return Check(name, "problem", detail, remedy)
    if elsewhere:
        places = ", ".join(f"{service} on {machine}" for service, machine in elsewhere.items())
        detail = f"some services write on another machine or in a container: {places}"
        return Check(name, "unknown", detail, "look for their files there, or use `attestream trace`")
    if not here:
        return Check(name, "unknown", "no service says where it writes", "start the services")
    return Check(name, "ok", "the services write under the home that this shell reads")


def server_version(version: Version) -> Check:
    detail = f"nats-server {dotted(version)}"
    if version < SUPPORTED_VERSION:
        detail += " is unsupported, and lacks fixes for loss of data"
        return Check("version", "problem", detail, f"upgrade to {dotted(WANTED_VERSION)} or newer")
    return Check("version", "ok", detail)


def message_size(max_payload: int) -> Check:
    if max_payload < MIN_PAYLOAD_BYTES:
        detail = f"the broker takes messages of only {max_payload:,} bytes"
        return Check("max_payload", "problem", detail, "set it to 1MB or more")
    return Check("max_payload", "ok", f"the broker takes messages of {_size(max_payload)}")


def syncing(version: Version, started_by_up: bool) -> Check:
    if version < OLDEST_VERSION:
        detail = "this server acknowledges before it syncs, so a power cut loses acknowledged events"
        return Check("syncing", "problem", detail, "upgrade it, and set `sync_interval: always`")
    if started_by_up:
        return Check("syncing", "ok", "`up` started this broker, which it does with `sync_interval: always`")
    detail = "a broker does not tell its clients when it syncs, and `up` did not start this one on this home"
    return Check("syncing", "unknown", detail, "see that its jetstream block has `sync_interval: always`")


def stream(name: str, info: Mapping[str, Any] | None, version: Version) -> Check:
    check = f"stream {name}"
    if info is None:
        return Check(
            check,
            "problem",
            "it does not exist",
            "start the ledger service, which creates it, or run `attestream broker setup`",
        )
    if found := hazards(info["config"], version):
        remedy = "correct its settings, then run `attestream chain verify`"
        return Check(check, "problem", "; ".join(found), remedy)
    if not has_majority(info):
        detail = "it has no leader with a majority of its servers, so it takes no writes"
        return Check(check, "problem", detail, "start the servers that are away, or wait for the election")
    if silent := silent_peers(info):
        detail = f"its leader does not hear from {', '.join(silent)}, so it has fewer copies than it should"
        return Check(check, "problem", detail, "start that server, or read its log and restart it")
    used, limit = info["state"]["bytes"], info["config"].get("max_bytes", -1)
    if limit > 0 and used >= MAX_FILL * limit:
        detail = f"it holds {_size(used)} of {_size(limit)}, and refuses writes when it is full"
        return Check(check, "problem", detail, "raise its max_bytes")
    return Check(check, "ok", f"its settings are safe, and it holds {_size(used)}")


def disk(name: str, folder: Path, free_bytes: int) -> Check:
    detail = f"{_size(free_bytes)} free for {folder}"
    if free_bytes < MIN_FREE_BYTES:
        return Check(name, "problem", f"only {detail}", f"keep at least {_size(MIN_FREE_BYTES)} free")
    return Check(name, "ok", detail)


def service(name: str, status: Status, due: int | None) -> Check:
    """`due` is where the log ended a moment before `status` was given, for a busy log is always ahead."""
    check, lag = f"service {name}", max(0, (status.target or 0) - (status.reached or 0))
    if status.problem:
        return Check(check, "problem", status.problem, f"read its log, or run `attestream serve {name}`")
    if not status.ready or (status.reached or 0) < (due or 0):
        detail = f"it has not caught up with the log; lag {lag:,}"
        return Check(check, "problem", detail, "wait, and read its log if the lag does not shrink")
    if status.left_out:
        detail = f"it has left out damaged lines: {status.left_out:,}"
        return Check(check, "problem", detail, "run `attestream chain verify`")
    return Check(check, "ok", "ready" if status.target is None else f"ready; lag {lag:,}")


def spool(name: str, file: Path, unsent: Mapping[str, int], *, for_gateway: bool) -> Check:
    if not unsent:
        return Check(name, "ok", "no event waits for a broker under this home")
    counts = ", ".join(f"{number:,} for {namespace}" for namespace, number in unsent.items())
    sender = (
        "a program with a Ledger of that namespace, gateway and a valid token,"
        if for_gateway
        else "`attestream up`, or a program with a Ledger of that namespace and their broker,"
    )
    remedy = (
        f"run {sender} on this home; events that stay wait for their run's start or their parent's stop, "
        "or were written for another ledger"
    )
    return Check(name, "problem", f"unsent events wait in {file}: {counts}", remedy)


def _size(size: int) -> str:
    return f"{size / MIB / 1024:,.1f} GiB" if size >= 1024 * MIB else f"{size / MIB:,.1f} MiB"
