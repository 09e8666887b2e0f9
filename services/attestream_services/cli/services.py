"""Commands that run the services, or tell them what to do."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.api.wire import Status
from attestream_contracts.text import count
from attestream_services.cli.common import Json, UsageError, on_the_broker
from attestream_services.cli.printing import EXIT_REFUSED, progress_bar, report
from attestream_services.ops.admin import rebuild_projection
from attestream_services.ops.up import launcher
from attestream_services.ops.up.access import as_services
from attestream_services.runtime.startup import GROUPS, PROJECTORS, SERVICES, members

if TYPE_CHECKING:
    from rich.progress import Progress

Service = Annotated[str, Parameter(help="Such as ledger, lineage or gateway.")]
Projection = Annotated[str, Parameter(help="Such as traces, lineage or axes; or all.")]
HttpPort = Annotated[int | None, Parameter(help="The gateway's port; 0 picks a free one. Default: 8420.")]
GrpcPort = Annotated[
    int | None, Parameter(help="Take OTLP over gRPC on this port, usually 4317; 0 picks a free one.")
]
NatsPort = Annotated[int | None, Parameter(help="The broker's port; 0 picks a free one. Default: 4222.")]
Host = Annotated[
    str | None,
    Parameter(help="The gateway's address; beyond loopback it needs --auth and TLS. Default: 127.0.0.1."),
]
TlsCert = Annotated[Path | None, Parameter(help="The gateway's certificate in PEM, for HTTPS.")]
TlsKey = Annotated[Path | None, Parameter(help="That certificate's key.")]
BehindTlsProxy = Annotated[bool, Parameter(help="A proxy does TLS, so allow plain HTTP beyond loopback.")]
Auth = Annotated[bool, Parameter(help="Let nobody in without a token. See `attestream token`.")]
LogFormat = Annotated[Literal["text", "json"] | None, Parameter(help="Default: text.")]
ProbePort = Annotated[int | None, Parameter(help="Answer /healthz and /readyz for this process on a port.")]
Demo = Annotated[bool, Parameter(help="Keep scripted agents running, on a home that is thrown away after.")]


def up(
    *,
    http_port: HttpPort = None,
    grpc_port: GrpcPort = None,
    nats_port: NatsPort = None,
    host: Host = None,
    auth: Auth = False,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    behind_tls_proxy: BehindTlsProxy = False,
    demo: Demo = False,
) -> None:
    """Start a local broker and every service, on loopback."""
    elsewhere = {"url": "", "token": "", "nats_url": ""}  # The shell's are those of another ledger.
    tls = {"tls_cert": tls_cert, "tls_key": tls_key, "behind_tls_proxy": behind_tls_proxy}
    ports = {"http_port": http_port, "grpc_port": grpc_port, "nats_port": nats_port}
    settings = _settings(**ports, http_host=host, auth=auth, **tls, **elsewhere)
    launcher.up(settings, demo=demo)


def serve(
    *names: Service,
    http_port: HttpPort = None,
    grpc_port: GrpcPort = None,
    host: Host = None,
    auth: Auth = False,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    behind_tls_proxy: BehindTlsProxy = False,
    log_format: LogFormat = None,
    probe_port: ProbePort = None,
) -> int:
    """Run one or more services against the broker at ATTESTREAM_NATS_URL.

    The name `projectors` stands for every service but the ledger, the notary and the gateway.
    """
    _check_names(names, [*SERVICES, *GROUPS], "service")
    tls = {"tls_cert": tls_cert, "tls_key": tls_key, "behind_tls_proxy": behind_tls_proxy}
    ports = {"http_port": http_port, "grpc_port": grpc_port, "probe_port": probe_port}
    settings = _settings(**ports, http_host=host, auth=auth, log_format=log_format, **tls)
    settings = as_services(on_the_broker(settings, "serve"))
    from attestream_services.ops.serve import run

    return 0 if run(names, settings) else EXIT_REFUSED


async def rebuild(*names: Projection, json: Json = False) -> None:
    """Throw projections away, in every namespace, and fold them again from the log."""
    _check_names(names, [*PROJECTORS, *GROUPS, "all"], "projection")
    chosen = PROJECTORS if "all" in names else members(names)
    async with Client(on_the_broker(Settings(), "rebuild")) as client:
        with progress_bar() as progress:
            statuses = {name: await _rebuild(client, name, progress) for name in chosen}
    report(json, statuses, *(_rebuilt(name, status) for name, status in statuses.items()))


def _rebuilt(name: str, status: Status) -> str:
    left_out = f"; {count(status.left_out, 'damaged line')} left out" if status.left_out else ""
    return f"Rebuilt {name} from {count(status.reached or 0, 'commit')}{left_out}."


async def _rebuild(client: Client, name: str, progress: "Progress") -> Status:
    bar = progress.add_task(name)
    return await rebuild_projection(
        client, name, lambda status: progress.update(bar, completed=status.reached, total=status.target)
    )


def _settings(**flags: Any) -> Settings:
    """A flag that is not given leaves its variable in force."""
    return Settings(
        **{name: value for name, value in flags.items() if value is not None and value is not False}
    )


def _check_names(names: tuple[str, ...], known: list[str], what: str) -> None:
    unknown = [name for name in names if name not in known]
    if unknown or not names:
        fault = f"there is no {what} {unknown[0]!r}" if unknown else f"name a {what}"
        raise UsageError(f"{fault}; choose from {', '.join(known)}")
