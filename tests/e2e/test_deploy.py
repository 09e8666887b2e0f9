"""Each form of `deploy/`, run as local processes. Only addresses and the roots of paths are replaced."""

import json
import re
import shutil
import subprocess
from functools import partial
from itertools import chain
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import pytest

from attestream_services.runtime.startup import SERVICES, gateway_address
from tests.support import deployments
from tests.support.api import run_cli, verified
from tests.support.broker import free_port
from tests.support.deployments import DEPLOY
from tests.support.grpc import export, one_span
from tests.support.history import started
from tests.support.secured import Processes, node_port, probe, write_certificates
from tests.support.stack import ATTESTREAM

SERVERS = ("nats-0", "nats-1", "nats-2")
WITH_A_HOME = ("traces", "lineage", "axes", "shared-projectors", "notary")
PROCESSES = ("ledger", *WITH_A_HOME, "gateway")


class Rehearsal:
    """Each unit gets a root of its own, in which it finds only what is mounted for it."""

    def __init__(self, units, processes, nats_server):
        self.units, self.processes = {unit.name: unit for unit in units}, processes
        self._programs = {"attestream": ATTESTREAM, "nats-server": [nats_server]}
        hosts = re.findall(r"--node[= ](\S+)", " ".join(self.units["configure"].command))
        self.nodes = {host: node_port() for host in hosts}
        self.ports = {name: {8421: free_port(), 8420: free_port(), 4317: free_port()} for name in self.units}
        for name, port in zip(SERVERS, self.nodes.values(), strict=True):
            self.ports[name] = {8222: port + 4000}
        for unit in units:
            for target, source in unit.mounts.items():
                self.path(unit.name, target).parent.mkdir(parents=True, exist_ok=True)
                self.path(unit.name, target).symlink_to(source)

    def path(self, name, inside):
        return self.processes.folder / "roots" / name / inside.lstrip("/")

    def arguments(self, name):
        return [self._local(name, word) for word in self.units[name].command[1:]]

    def env(self, name):
        env = {key: self._local(name, value) for key, value in self.units[name].env.items()}
        if probe_port := env.get("ATTESTREAM_PROBE_PORT"):
            env["ATTESTREAM_PROBE_PORT"] = str(self.ports[name][int(probe_port)])
        servers = env.get("ATTESTREAM_NATS_URL", "").split(",") if env else ()
        assert all(urlsplit(each).hostname == "127.0.0.1" for each in servers), "a server is not a --node"
        return env | {"ATTESTREAM_HTTP_PORT": str(self.ports[name].get(8420))}

    def configure(self, cli):
        """Paths are written as the servers see them, and then moved under each server's root."""
        words = " ".join(self.units["configure"].command[4:]).replace("=", " ").split()
        flags = [f"127.0.0.1:{self.nodes[word]}" if word in self.nodes else word for word in words]
        assert cli(*self.arguments("configure")[:3], *flags).code == 0
        for name in SERVERS:
            file = Path(self.arguments(name)[-1])
            file.write_text(file.read_text().replace('"/', f'"{self.path(name, "")}/'))

    def start(self, name):
        program = self._programs[self.units[name].command[0]]
        return self.processes.start(name, [*program, *self.arguments(name)], self.env(name))

    def wait_for_probes(self, name):
        for url in map(urlsplit, self.units[name].probes):
            answer = partial(probe, self.ports[name][url.port], f"{url.path}?{url.query}")
            self.processes.wait(name, lambda answer=answer: answer() == 200)

    def _local(self, name, text):
        if text in ("4317", "--grpc-port=4317"):
            return text.replace("4317", str(self.ports[name].get(4317, 0)))
        for host, port in self.nodes.items():
            text = text.replace(f"//{host}:4222", f"//127.0.0.1:{port}")
        return str(self.path(name, text)) if text.startswith("/") else text.replace("0.0.0.0", "127.0.0.1")


@pytest.mark.parametrize("read", [deployments.compose, deployments.kubernetes, deployments.systemd])
def test_a_deployment_comes_up_serves_and_stops(read, tmp_path, nats_server, capsys, monkeypatch):
    def cli(*arguments, env=(), **options):
        with monkeypatch.context() as patch:
            for key, value in dict(env).items():
                patch.setenv(key, str(value))
            return run_cli(capsys, *arguments, **options)

    monkeypatch.chdir(tmp_path)
    write_certificates(tmp_path / "tls")
    with Processes(tmp_path) as processes:
        site = Rehearsal(read(tmp_path), processes, nats_server)
        assert set(site.units) == {"configure", "setup", *SERVERS, *PROCESSES}
        site.configure(cli)
        for name in (*SERVERS, *PROCESSES):
            site.start(name)
        made = cli(*site.arguments("setup"), "--json", env=site.env("setup"))
        assert made.code == 0, made.err
        assert {each["replicas"] for each in made.json()["streams"]} == {3}
        for name in (*SERVERS, *PROCESSES):
            site.wait_for_probes(name)
        processes.wait_ready("gateway", site.ports["gateway"][8420])

        [tenant_key] = [*tmp_path.glob("config/tenants/*.nk"), *tmp_path.glob("volumes/tenant-keys/*.nk")]
        for number, server in enumerate(site.env("ledger")["ATTESTREAM_NATS_URL"].split(",")):
            tenant = {"ATTESTREAM_NATS_URL": server, "ATTESTREAM_NATS_CREDENTIALS": tenant_key}
            sent = cli("emit", input=json.dumps(started(f"r{number}")), env=site.env("ledger") | tenant)
            assert sent.code == 0, sent
        token = cli("token", "create", "--role", "admin", env=site.env("gateway")).out.strip()
        api = f"http://127.0.0.1:{site.ports['gateway'][8420]}/api/v1/default"
        with httpx.Client(base_url=api, trust_env=False, timeout=60) as http:
            assert http.get("/runs").status_code == 401
            http.headers["Authorization"] = f"Bearer {token}"
            assert http.post("/events", json=started("r3")).status_code == 200
            assert http.get("/runs?after=latest").json()["total"] == 4
            assert http.get("/runs/r3/evidence").status_code == 200
            entries = verified(http.get("/log").content.splitlines()).values()
        assert [each["authid"] for each in entries] == ["default"] * 3 + [token.split("_")[1]]
        assert export(f"127.0.0.1:{site.ports['gateway'][4317]}", one_span(), token) == ("OK", b"")

        for name in PROCESSES:
            processes.running[name].terminate()
        for name in PROCESSES:
            assert processes.running[name].wait(60) == 0
            levels = {json.loads(line)["level"] for line in processes.log(name).splitlines()}
            assert levels <= {"info", "warning"}, processes.log(name)
        for name in WITH_A_HOME:  # what it keeps lies on a volume
            assert site.path(name, site.units[name].env["ATTESTREAM_HOME"]).is_symlink()
        assert all(site.path(name, "/var/lib/nats").is_symlink() for name in SERVERS)

        for replicas, outcome in (("", ("kept", 3)), ("1", ("changed", 1))):
            again = cli(
                "broker", "setup", "--json", env=site.env("setup") | {"ATTESTREAM_REPLICAS": replicas}
            )
            assert {(each["outcome"], each["replicas"]) for each in again.json()["streams"]} == {outcome}


@pytest.mark.parametrize(
    ("read", "volume"),
    [
        (deployments.compose, "notary"),
        (deployments.kubernetes, "notary/home"),
        (deployments.systemd, "notary"),
    ],
)
def test_each_service_runs_once_and_the_notary_has_the_volume_of_the_first_release(read, volume, tmp_path):
    units = {unit.name: unit for unit in read(tmp_path)}
    served = {name: [word for word in units[name].command if word in SERVICES] for name in PROCESSES}
    assert sorted(chain(*served.values())) == sorted(SERVICES)
    assert all(served[name] == [name] for name in PROCESSES if name != "shared-projectors")
    notary = units["notary"]  # on another volume it would make a new key
    assert notary.mounts[notary.env["ATTESTREAM_HOME"]] == tmp_path / "volumes" / volume


@pytest.mark.parametrize("read", [deployments.compose, deployments.kubernetes])
def test_a_gateway_in_a_container_may_listen_where_it_is_told_to(read, tmp_path, capsys, monkeypatch):
    """A rehearsal moves it to loopback, where it needs neither tokens nor TLS."""
    addresses = []

    async def serve(_, settings):
        addresses.append(str(gateway_address(settings)))

    monkeypatch.setattr("attestream_services.ops.serve._serve", serve)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    [gateway] = [unit for unit in read(tmp_path) if unit.name == "gateway"]
    assert (run_cli(capsys, *gateway.command[1:]).code, addresses) == (0, ["0.0.0.0"])


def test_every_container_that_stays_has_probes_and_the_image_is_not_roots(tmp_path):
    for read, least in ((deployments.compose, 1), (deployments.kubernetes, 3)):
        unprobed = {unit.name for unit in read(tmp_path) if len(unit.probes) < least}
        assert unprobed == {"configure", "setup"}
    pods = [
        each["spec"]["template"]["spec"]
        for each in deployments.manifests()
        if "template" in each.get("spec", ())
    ]
    [user] = {pod["securityContext"]["runAsUser"] for pod in pods}
    assert user != 0
    assert f"\nUSER {user}:{user}\n" in (DEPLOY / "Dockerfile").read_text()


def test_a_shared_volume_of_compose_covers_only_a_folder_that_our_image_gives_to_its_user(tmp_path):
    """An empty volume takes its owner from the folder that it covers, in any container that mounts it."""
    units = {unit.name: unit for unit in deployments.compose(tmp_path)}
    written = {source: target for target, source in units["configure"].mounts.items()}
    for unit in units.values():
        assert all(written.get(source, target) == target for target, source in unit.mounts.items())
    assert set(written.values()) <= set((DEPLOY / "Dockerfile").read_text().split())


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd-analyze is not installed")
def test_systemd_finds_no_fault_in_the_units(tmp_path):
    shutil.copytree(DEPLOY / "systemd", tmp_path, dirs_exist_ok=True)
    for file in filter(Path.is_file, tmp_path.rglob("*")):  # it wants the programs to exist
        text = re.sub(r"^(Exec\w+)=\S+", rf"\1={shutil.which('true')}", file.read_text(), flags=re.MULTILINE)
        file.write_text(text)
    units = [
        "attestream.target",
        "attestream@ledger.service",
        "attestream@shared-projectors.service",
        "attestream-setup.service",
        "attestream-broker@nats-0.service",
    ]
    verdict = subprocess.run(
        ["systemd-analyze", "verify", *(tmp_path / each for each in units)], capture_output=True, text=True
    )
    assert (verdict.returncode, [line for line in verdict.stderr.splitlines() if "attestream" in line]) == (
        0,
        [],
    )
