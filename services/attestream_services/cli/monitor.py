"""`attestream monitor`, and the check of the proof that it writes."""

import asyncio
import logging
import signal
import socket
import sqlite3
import sys
from contextlib import nullcontext, suppress
from pathlib import Path
from shlex import quote
from typing import Annotated

from cyclopts import App, Parameter

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.log.subjects import check_namespace
from attestream_contracts.proof.checkpoint import Invalid, VerifierKey, read_origin
from attestream_contracts.proof.policy import Witness
from attestream_contracts.text import count
from attestream_services.cli.common import Json, Repeated, UsageError, as_usage
from attestream_services.cli.files import Input, reading
from attestream_services.cli.printing import EXIT_REFUSED, report, say
from attestream_services.cli.proof import trusted_keys
from attestream_services.formats.saved import stored_lines
from attestream_services.monitor.follower import Alarm, Outdated, Trust
from attestream_services.monitor.monitor import Monitor, load_key, open_monitor
from attestream_services.monitor.proof_file import check_proof
from attestream_services.runtime.startup import LOOPBACK, CannotStart

MAX_NAME_CHARS = 100

Folder = Annotated[Path | None, Parameter(help="For the monitor's key and its place. Default: HOME/monitor.")]
Name = Annotated[str | None, Parameter(help="For a new key, such as auditor.example/monitor.")]

monitor = App(name="monitor")


@monitor.default
async def follow(
    *,
    namespace: Repeated = (),
    key: Repeated = (),
    listen: str | None = None,
    accept: Repeated = (),
    once: bool = False,
    folder: Folder = None,
    name: Name = None,
    json: Json = False,
) -> int:
    """Follow a ledger's log, check it and every claim in it, and cosign what holds.

    On a fork or a false claim it writes proof, and exits 1.

    Args:
        namespace: May be repeated. Default: ATTESTREAM_NAMESPACE, else default.
        key: A verifier key of the ledger, or a file of them. Default: those that it serves.
        listen: Also take checkpoints as a C2SP witness, at PORT or HOST:PORT.
        accept: Go on under this new origin, although it has lost lines of the one before.
        once: Check what has been written so far, and end.
    """
    settings, trust = Settings(), Trust(trusted_keys(key), accept)
    with as_usage(), as_usage(Invalid, "cannot use --accept: "):
        namespaces = [check_namespace(each) for each in namespace or [settings.namespace]]
        list(map(read_origin, accept))
    if once and listen:
        raise UsageError("pass --once or --listen, and not both")
    folder = folder or settings.home / "monitor"
    cosigner = load_key(folder, _checked_name(name))
    try:
        async with Client.for_user(settings, "attestream-monitor") as client:
            with open_monitor(client, folder, cosigner, namespaces, trust) as opened:
                await (_once(opened, json) if once else _until_stopped(opened, cosigner.key, listen))
    except Alarm as alarm:
        proof = str(alarm.proof) if alarm.proof else None
        shown = proof and f"Anyone can check the proof: attestream monitor check {quote(proof)} --key KEYS"
        answer = {"holds": False, "cause": alarm.cause, "proof": proof}
        report(json, answer, f"ALARM: {alarm.cause}.", shown, alarm.remedy)
        return EXIT_REFUSED
    except (OSError, sqlite3.DatabaseError) as error:
        raise CannotStart(f"the monitor cannot use {folder} ({error}); check its disk and rights") from None
    return 0


async def _once(opened: Monitor, json: bool) -> None:
    found = []
    for follower in opened.followers:
        try:
            signed = await opened.once(follower)
        except Outdated as outdated:
            raise Alarm(
                f"the ledger's newest checkpoint of {follower.namespace} is an old one: {outdated}"
            ) from None
        found.append((signed, follower.mirror.place))
    logs = [
        {"origin": each.origin, "size": each.size, "claims": place.claims, "checkpoint": place.cosigned}
        for each, place in found
    ]
    lines = (
        f"HOLDS: {each.origin}, with {count(each.size, 'line')} and {count(place.claims, 'claim')}."
        for each, place in found
    )
    report(json, {"holds": True, "logs": logs}, *lines)


async def _until_stopped(opened: Monitor, key: VerifierKey, listen: str | None) -> None:
    logging.getLogger("attestream_services.monitor").setLevel(logging.INFO)
    with _listener(listen) if listen else nullcontext() as listener:
        host, port = listener.getsockname()[:2] if listener else ("", 0)
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}" if listener else None
        print("To trust this monitor, put this line in a policy file:", file=sys.stderr)
        print(Witness(key.name, key, url, is_monitor=True), file=sys.stderr, flush=True)
        running = asyncio.create_task(opened.run(listener))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
        with suppress(asyncio.CancelledError):
            await running


def _listener(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    host = host.strip("[]") or LOOPBACK
    try:
        return socket.create_server(
            (host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (ValueError, OverflowError):
        raise UsageError("write --listen as PORT or HOST:PORT") from None
    except OSError as error:
        raise CannotStart(f"cannot listen at {address} ({error.strerror}); change --listen") from None


def _checked_name(name: str | None) -> str | None:
    if name is None or (
        0 < len(name) <= MAX_NAME_CHARS and name.isprintable() and not {" ", "+"} & set(name)
    ):
        return name
    raise UsageError(f"--name must be up to {MAX_NAME_CHARS} printable characters, with no space and no +")


@monitor.command(name="key")
def print_key(*, folder: Folder = None, name: Name = None) -> None:
    """Print the line that names this monitor in a policy file. It makes the key if there is none."""
    key = load_key(folder or Settings().home / "monitor", _checked_name(name)).key
    say(str(Witness(key.name, key, is_monitor=True)))


@monitor.command
def check(file: Input, /, *, key: tuple[str, ...], json: Json = False) -> int:
    """Check a monitor's proof of misconduct, offline. Exits 0 if it proves that, and 1 if not.

    Args:
        file: What the monitor wrote, gzipped or not.
        key: A verifier key of the ledger, or a file of them. May be repeated.
    """
    trusted = trusted_keys(key)
    try:
        with reading(file):
            cause = check_proof(stored_lines(file), trusted)
    except Invalid as fault:
        report(json, {"proven": False, "cause": str(fault)}, f"NOT PROVEN: {fault}.")
        return EXIT_REFUSED
    report(json, {"proven": True, "cause": cause}, f"MISCONDUCT PROVEN: {cause}.")
    return 0
