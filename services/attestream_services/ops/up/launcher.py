"""`attestream up`: a local broker and every service, on loopback, until a signal says stop."""

import asyncio
import os
import shlex
import signal
import ssl
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from functools import partial
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import msgspec

from attestream.delivery import deliver_spool
from attestream.transport.home import resolve_home
from attestream.transport.settings import Settings
from attestream_services.gateway.health import Readiness
from attestream_services.ops.up.access import Logins, adopt_streams, services_key
from attestream_services.ops.up.broker import broker_child, broker_listens, reserved_port
from attestream_services.ops.up.home_lock import AddressesFile, leave_credential, locked_home
from attestream_services.ops.up.nats_server import find_nats_server
from attestream_services.ops.up.processes import Child, ProcessManager, Stage, show
from attestream_services.runtime.startup import LOOPBACK, CannotStart, gateway_address, gateway_tls, local_url

PROCESSES = ("ledger", "projectors", "notary", "gateway")
"""Beside the broker. Each is a name that `attestream serve` takes."""
READYZ_TIMEOUT_S = 5

_FOR_A_CLUSTER = ("NATS_CREDENTIALS", "NATS_CA", "NATS_CERT", "NATS_KEY", "REPLICAS", "PROBE_PORT")
"""Settings of the shell that would not fit the local broker."""

WELCOME = """\
attestream is ready.

  Dashboard {http_url}
  OpenAPI   {http_url}/openapi.json
{grpc_line}  NATS      {nats_url}
  Home      {home}

In another terminal, try:

{next_steps}

Ctrl-C stops everything."""


def up(settings: Settings, *, demo: bool = False) -> None:
    """Block until asked to stop. Raises `CannotStart` for whatever keeps the system from getting ready."""
    gateway_address(settings)  # A refusal comes before anything has started.
    gateway_tls(settings)
    # Until the event loop takes the signals over, each of them unwinds a download as Ctrl-C does.
    for number in _stop_signals():
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as held:
        if demo:
            scratch = held.enter_context(TemporaryDirectory(prefix="attestream-demo-"))
            settings = settings.changed(home=Path(scratch))
        held.enter_context(locked_home(settings.paths))
        with (
            reserved_port(settings.nats_port, "--nats-port") as nats_port,
            reserved_port(settings.http_port, "--http-port") as http_port,
            _reserved_if_asked(settings.grpc_port, "--grpc-port") as grpc_port,
        ):
            nats_server = find_nats_server(settings.nats_server)
        try:
            asyncio.run(_run(settings.changed(grpc_port=grpc_port), nats_server, nats_port, http_port, demo))
        except OSError as error:
            raise CannotStart(
                f"cannot run on {settings.home} ({error}); check its disk and rights"
            ) from error


def _reserved_if_asked(port: int | None, flag: str) -> AbstractContextManager[int | None]:
    return nullcontext() if port is None else reserved_port(port, flag)


async def _run(settings: Settings, nats_server: Path, nats_port: int, http_port: int, demo: bool) -> None:
    home = settings.paths
    nats_url = f"nats://{LOOPBACK}:{nats_port}"
    http_url = local_url(gateway_address(settings), http_port, tls=bool(settings.tls_cert))
    shown_url, certificate = certified(http_url, settings.tls_cert) if settings.tls_cert else (http_url, None)
    addresses = AddressesFile(home, nats_url, http_url, certificate)
    logins = Logins(home, leave_credential(home) if settings.auth else None)
    adopt_streams(home.broker)
    config = "broker-auth.conf" if settings.auth else "broker-open.conf"
    broker = broker_child(nats_server, home.broker, nats_port, config, logins.broker_env)
    grpc_line = (
        f"  OTLP gRPC {shown_url.rpartition(':')[0]}:{settings.grpc_port}\n" if settings.grpc_port else ""
    )
    welcome = WELCOME.format(
        http_url=shown_url,
        grpc_line=grpc_line,
        nats_url=nats_url,
        home=home.root,
        next_steps=_next_steps(settings, demo),
    )
    env = _children_env(settings, nats_url, http_port)
    python, key = [sys.executable, "-m"], {"ATTESTREAM_NATS_CREDENTIALS": str(services_key(home))}
    services = [
        Child(name, [*python, "attestream_services.ops.serve", name], env | key) for name in PROCESSES
    ]
    demo_env = env | {"ATTESTREAM_NAMESPACE": "default"}
    agents = [Child("demo", [*python, "attestream_services.ops.demo"], demo_env)] if demo else []
    stages = [
        Stage("the broker", [broker], partial(broker_listens, nats_port), addresses.publish),
        Stage("the services", services, partial(_services_have_started, http_url)),
        Stage("the agents", agents, lambda: True, partial(show, welcome, sys.stdout)),
    ]
    stop = asyncio.Event()
    for number in _stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    local = settings.changed(nats_url=nats_url)
    jobs = [asyncio.create_task(deliver_spool(local))]
    if settings.auth:
        with_key = local.changed(nats_credentials=services_key(home))
        jobs.append(asyncio.create_task(logins.answer_callouts(with_key)))
    try:
        await ProcessManager(home.logs, addresses.set_pid).run(stages, stop)
    finally:
        for job in jobs:
            job.cancel()


def _children_env(settings: Settings, nats_url: str, http_port: int) -> dict[str, str]:
    return os.environ | {
        "ATTESTREAM_HOME": str(settings.home),
        "ATTESTREAM_URL": "",  # the shell's is that of another ledger
        "ATTESTREAM_TOKEN": "",
        "ATTESTREAM_NATS_URL": nats_url,
        **{f"ATTESTREAM_{name}": "" for name in _FOR_A_CLUSTER},
        "ATTESTREAM_HTTP_PORT": str(http_port),
        "ATTESTREAM_GRPC_PORT": str(settings.grpc_port or ""),
        "ATTESTREAM_HTTP_HOST": settings.http_host,
        "ATTESTREAM_AUTH": str(settings.auth),
        "ATTESTREAM_TLS_CERT": str(settings.tls_cert or ""),
        "ATTESTREAM_TLS_KEY": str(settings.tls_key or ""),
        "ATTESTREAM_BEHIND_TLS_PROXY": str(settings.behind_tls_proxy),
        "PYTHONUNBUFFERED": "1",
        "PYTHONIOENCODING": "utf-8:backslashreplace",
        "PYTHONSAFEPATH": "1",  # A `nats.py` in the user's working directory is not the library.
    }


def _stop_signals() -> Sequence[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]


def certified(url: str, file: Path) -> tuple[str, str]:
    """The gateway under a name that its certificate has, since a browser takes no other; and that in PEM."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding

    certificate = x509.load_pem_x509_certificate(file.read_bytes())
    pem = certificate.public_bytes(Encoding.PEM).decode()
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return url, pem
    local = urlsplit(url)
    hosts = [name for name in names.get_values_for_type(x509.DNSName) if "*" not in name]
    addresses = list(map(str, names.get_values_for_type(x509.IPAddress)))
    if local.hostname in addresses:
        return url, pem
    hosts += [f"[{address}]" if ":" in address else address for address in addresses]
    return f"https://{hosts[0]}:{local.port}" if hosts else url, pem


def _connection(url: str) -> HTTPConnection:
    """It carries no token, so it need not know whom it has reached."""
    if (parts := urlsplit(url)).scheme == "http":
        return HTTPConnection(parts.netloc, timeout=READYZ_TIMEOUT_S)
    unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
    return HTTPSConnection(parts.netloc, timeout=READYZ_TIMEOUT_S, context=unchecked)


def _get(url: str, path: str) -> tuple[int, bytes]:
    try:
        with closing(_connection(url)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read()
    except (OSError, HTTPException):
        return 0, b""


def gateway_answers(url: str, path: str) -> bool:
    return _get(url, path)[0] == 200


def _services_have_started(url: str) -> bool:
    try:
        services = msgspec.json.decode(_get(url, "/readyz")[1], type=Readiness).services
    except msgspec.DecodeError:
        return False
    # Whoever must mend a service needs the others running in order to do it.
    return all(status.ready or status.needs_operator for status in services.values())


def _next_steps(settings: Settings, demo: bool) -> str:
    home = settings.home
    command = shlex.quote(os.environ.get("ATTESTREAM_COMMAND") or "attestream")  # `./run` names itself.
    hints = ("tail", "runs", "cancel watcher-1") if demo else ("import PATH", "runs", "lineage RUN")
    steps = [f"{command} {hint}" for hint in hints]
    if settings.auth:
        steps.insert(0, f"{command} token create --role admin")
    if home != resolve_home(None):
        steps.insert(0, f"export ATTESTREAM_HOME={shlex.quote(str(home))}")
    if os.environ.get("ATTESTREAM_URL"):
        steps.insert(0, "unset ATTESTREAM_URL ATTESTREAM_TOKEN")
    return "\n".join(f"  {step}" for step in steps)
