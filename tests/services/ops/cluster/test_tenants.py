"""One server with the generated configuration and TLS, every service on it, and its tenants."""

import asyncio
import json
import re
import signal
from contextlib import asynccontextmanager
from pathlib import PurePosixPath

import nkeys
import pytest
from msgspec.structs import fields

from attestream import Ledger
from attestream.transport.client import Client
from attestream.transport.link import Denied, Unreachable
from attestream.transport.settings import Settings
from attestream_contracts.api.access import LOCAL_ACCOUNT, Caller
from attestream_contracts.api.producer_reads import ADMINS_QUERIES
from attestream_contracts.api.queries import (
    LATEST,
    QUERIES,
    GetCancellation,
    GetErasures,
    GetRemoval,
    GetRun,
    ListRuns,
    ReadAttachment,
    ReadLines,
)
from attestream_contracts.api.wire import CALLER_HEADER
from attestream_contracts.errors import Refused
from attestream_contracts.limits import MAX_MESSAGE_BYTES
from attestream_services.ops.cluster.accounts import read_tenant
from attestream_services.ops.cluster.folder import write_folder
from attestream_services.ops.cluster.servers import Cluster, Node
from attestream_services.runtime.jetstream.api import call
from attestream_services.runtime.jetstream.streams import BLOBS, LOG
from attestream_services.runtime.startup import SERVICES
from tests.support import async_wait_until, wait_until
from tests.support.api import run_cli, verified
from tests.support.broker import free_port
from tests.support.erasure import digests_in, erased, opened_with_keys_left, private
from tests.support.history import cancel_requested, configured, started, step, stopped
from tests.support.producers import work_together
from tests.support.secured import Processes, node_port, probe, write_certificates
from tests.support.services import codes
from tests.support.stack import ATTESTREAM

TENANTS = (
    *("acme", "acme-bot:producer:acme", "acme-ops:admin:acme", "audit:reader:acme"),
    *("globex", "loose:operator", "by-hand", "outdated:reader:acme"),
)


class Company:
    def __init__(self, folder, processes):
        self.folder, self.processes = folder, processes
        self.port, self.probe_port = node_port(), free_port()
        self.tls = write_certificates(folder / "tls")
        self.config = folder / "config"

    def configure(self):
        cluster = Cluster([Node("127.0.0.1", self.port)], PurePosixPath(self.folder), PurePosixPath(self.tls))
        write_folder(self.config, cluster, list(map(read_tenant, TENANTS)))
        accounts = self.config / "servers/accounts.conf"
        # Two slips of an operator's hand: no permissions, so that the account alone keeps its tenant in,
        # and imports that name no role.
        text = re.sub(r"default_permissions: .*append\.loose.*", "", accounts.read_text())
        text = text.replace("append.by-hand.producer.by-hand", "append.by-hand")
        accounts.write_text(text.replace("query.acme.*.reader.outdated", "query.acme.*"))

    def key(self, user):
        return self.config / (user if user in ("admin", "services") else "tenants") / f"{user}.nk"

    def env(self, user):
        return {
            "ATTESTREAM_NATS_URL": f"tls://127.0.0.1:{self.port}",
            "ATTESTREAM_NATS_CA": str(self.tls / "ca.crt"),
            "ATTESTREAM_NATS_CREDENTIALS": str(self.key(user)),
            "ATTESTREAM_HOME": str(self.folder / "homes" / user),
        }

    def options(self, user):
        return {name.removeprefix("ATTESTREAM_").lower(): value for name, value in self.env(user).items()}

    def client(self, user):
        return Client(Settings(**self.options(user)))

    @asynccontextmanager
    async def link(self, user):
        async with self.client(user) as client:
            yield await client.link()

    async def append(self, user, namespace, *events, caller=None):
        async with self.client(user) as client:
            return await client.append(namespace, json.dumps(events).encode(), caller)

    async def entries(self, namespace, subject=None):
        async with self.client("admin") as client:
            pages = [page async for page, _ in client.pages(namespace, ReadLines(subject=subject))]
        return list(verified(b"".join(pages).splitlines()).values())


@pytest.fixture(scope="module")
def company(tmp_path_factory, nats_server):
    """Started in the worst order: the services, then the broker, then its set-up."""
    folder = tmp_path_factory.mktemp("company")
    with Processes(folder) as processes:
        company = Company(folder, processes)
        company.configure()
        serve = ["serve", *SERVICES, "--http-port", 0, "--probe-port", company.probe_port]
        processes.start("services", [*ATTESTREAM, *serve], company.env("services"))
        processes.wait("services", lambda: probe(company.probe_port) == 503)
        processes.start_broker(
            "nats", [nats_server, "-c", company.config / "servers/nats-0.conf"], company.port
        )
        processes.wait("services", lambda: "run `attestream broker setup`" in processes.log("services"))
        assert processes.start("setup", [*ATTESTREAM, "broker", "setup"], company.env("admin")).wait() == 0
        processes.wait_ready("services", company.probe_port)
        yield company


@pytest.fixture
def cli_as(company, capsys, monkeypatch):
    def run(user, *args, namespace="acme", **options):
        for name, value in (company.env(user) | {"ATTESTREAM_NAMESPACE": namespace}).items():
            monkeypatch.setenv(name, value)
        return run_cli(capsys, *args, **options)

    return run


def test_the_sdk_records_as_its_tenant_and_the_command_line_reads_and_proves_it(company, cli_as, tmp_path):
    large = "x" * 3 * MAX_MESSAGE_BYTES  # goes up in parts, and comes back in parts
    with Ledger(namespace="acme", strict=True, **company.options("acme")) as ledger:
        with ledger.run("Summarise the incident") as run:
            run.step("drafted", output=large)
            run.finish("Two causes found.")
        ledger.flush()
    assert {each["authid"] for each in asyncio.run(company.entries("acme", f"run/{run.id}"))} == {"acme"}
    assert large.encode() in asyncio.run(_attachment(company, run.id))
    proof, keys = tmp_path / "proof", tmp_path / "keys"
    for command in (
        ["runs"],
        ["lineage", run.id],
        ["trace", run.id],
        ["stats"],
        ["tail", "--no-follow"],
        ["namespace", "show"],
        ["chain", "verify"],
        ["keys", "-o", keys],
        ["evidence", run.id, "-o", proof],
        ["verify", proof, "--key", keys],
    ):
        outcome = cli_as("audit", *command)
        assert outcome.code == 0, (command, outcome.err)


def test_a_cancel_request_reaches_a_tenants_run(company, cli_as):
    with Ledger(namespace="acme", **company.options("acme")) as ledger, ledger.run("Watch") as run:
        ledger.flush()
        assert "needs the role operator" in cli_as("acme", "cancel", run.id).err
        assert cli_as("acme-ops", "cancel", run.id).code == 0
        wait_until(lambda: run.cancelled)


async def test_a_slow_answer_keeps_its_pulse_across_accounts(company):
    await company.append("acme", "acme", started("slow"))
    async with company.client("acme") as client:
        link, pulses = await client.link(), []
        await link.connection.subscribe("_INBOX.>", cb=_collect(pulses))
        polling = asyncio.create_task(client.ask("acme", GetCancellation(run="slow", after=LATEST)))
        await async_wait_until(lambda: pulses)
        await company.append("acme-ops", "acme", cancel_requested("slow"))
        assert (await polling).cancel_requested


async def test_a_tenant_cannot_choose_its_name_or_its_role(company):
    boss = Caller("service", "somebody-else")
    results = await company.append("acme", "acme", started("named"), configured(), caller=boss)
    assert codes(results) == [None, "forbidden"]
    assert [each["authid"] for each in await company.entries("acme", "run/named")] == ["acme"]
    assert codes(await company.append("audit", "acme", started("read"), caller=boss)) == ["forbidden"]


async def test_an_import_that_names_no_role_gets_none(company):
    with pytest.raises(Refused, match="names no role"):
        await company.append("by-hand", "by-hand", started("r"), caller=Caller("admin", "x"))


async def test_a_producer_cannot_read_its_namespace(company):
    await company.append("acme", "acme", started("listed", input="Secret"))
    by_id = {"settings", "run", "steps", "cancellation", "proposal", "attachment", "erasures", "removal"}
    by_id |= {"messages", "conversation", "rates", "ledger_id", "approvals"}
    values = {"old_size": 1, "offer": 1, "digests": [], "excerpts": [], "subjects": [], "days": 1}
    values["of"] = {"kind": "label", "labels": {"customer": "c-9"}}
    posing = {CALLER_HEADER: "admin x", "Nats-Request-Info": json.dumps({"acc": LOCAL_ACCOUNT})}
    for tenant in ("acme-bot", "outdated"):
        async with company.link(tenant) as link:
            for query in (each for each in QUERIES if each.name not in by_id):
                body = {each.name: values.get(each.name, "listed") for each in fields(query) if each.required}
                role = "admin" if query.name in ADMINS_QUERIES else "reader"
                with pytest.raises(Refused, match=f"needs the role {role}, and that of {tenant} is producer"):
                    await link.request(f"attest.query.acme.{query.name}", json.dumps(body).encode(), posing)
            with pytest.raises(Refused, match="every run's approvals needs the role reader"):
                await link.request("attest.query.acme.approvals", b"{}", posing)
            asked = b'{"run": "listed", "producer": "acme", "after": "latest"}'
            assert b"Secret" not in (await link.request("attest.query.acme.run", asked, posing)).payload


async def test_a_producer_reads_the_attachments_of_its_own_runs_only(company):
    await company.append("acme", "acme", private(started("held", task="Secret"), "task"))
    await company.append(
        "acme-bot", "acme", private(step("held", output="Secret"), "output"), stopped("held")
    )
    await company.append("acme-bot", "acme", started("heir", parent={"run": "held"}))
    lines = [json.dumps(entry) for entry in await company.entries("acme", "run/held")]
    task, output = digests_in(lines)
    async with company.client("acme") as starter, company.client("acme-bot") as other:
        for digest in (task, output):
            assert (await starter.attachment("acme", digest))[1] == b'"Secret"'
        await company.append("acme-ops", "acme", erased(output))
        assert (await starter.ask("acme", GetErasures(digests=(output,)))).erased.keys() == {output}
        for digest in (task, output, "0" * 64):
            batch = {"digests": (digest,)}
            for query in (ReadAttachment(digest=digest), GetErasures(**batch), GetRemoval(**batch)):
                with pytest.raises(Refused, match="of no run that this producer started"):
                    await other.query("acme", query)


async def test_a_producer_hears_of_cancels_and_settings_and_no_reason_or_change(company):
    async with company.link("acme-bot") as producer, company.link("audit") as reader:
        heard, read = [], []
        for link, messages in ((producer, heard), (reader, read)):
            await link.connection.subscribe(">", cb=_collect(messages))
            await link.connection.flush()
        await company.append("acme", "acme", started("a.b"))
        await async_wait_until(lambda: any(b"run/a.b" in each.data for each in read))
        await company.append("acme-ops", "acme", cancel_requested("a.b", by="ana", reason="Secret"))
        await company.append("acme-ops", "acme", configured(own_axes=["tone"]))
        await async_wait_until(lambda: len(heard) >= 2 and any(b"Secret" in each.data for each in read))
    assert [each.subject for each in heard] == ["attest.view.acme.cancel.a~2Eb", "attest.view.acme.settings"]
    assert json.loads(heard[0].data).keys() == {"seq", "requested_at", "by"}


def test_two_producers_work_together_and_neither_reads_the_other(company):
    ledgers = [
        Ledger(namespace="acme", strict=True, **company.options(name))
        for name in ("acme", "acme-bot", "acme-ops")
    ]
    with ledgers[0] as first, ledgers[1] as second, ledgers[2] as operator:
        work_together(first, second, operator)


FOREIGN = (
    "attest.append.acme",
    "attest.append.acme.admin.acme-ops",
    "attest.append.{own}.admin.{own}",
    "attest.blob.acme",
    "attest.query.acme.runs",
    "attest.query.{own}.runs.admin.{own}",
    "attest.log.{own}.run.r",
    "attest.admin.ledger.status",
    "attest.admin.notary.rotate",
    "$KV.ATTEST_TOKENS.x",
)


@pytest.mark.parametrize(("tenant", "refusal"), [("globex", Denied), ("loose", Unreachable)])
async def test_a_tenant_reaches_nothing_but_its_own_subjects(company, tenant, refusal):
    async with company.link(tenant) as link:
        for subject in FOREIGN:
            with pytest.raises(refusal, match=r"does not let|no service answers"):
                await link.request(subject.format(own=tenant), b"{}")
        for operation in (f"STREAM.INFO.{LOG}", f"STREAM.MSG.GET.{BLOBS}", f"STREAM.DELETE.{LOG}"):
            with pytest.raises(Refused, match=r"does not let|no service answers|JetStream not enabled"):
                await call(link, operation)


async def test_a_tenant_hears_and_finds_nothing_of_another(company):
    async with company.client("loose") as client:
        heard, connection = [], (await client.link()).connection
        await connection.subscribe(">", cb=_collect(heard))
        await connection.flush()
        await company.append("acme", "acme", started("secret-plan"))
        await company.append("loose", "loose", started("own"))
        await async_wait_until(lambda: any(each.subject == "attest.view.loose.lineage" for each in heard))
        assert [each.subject for each in heard if "acme" in each.subject or b"secret" in each.data] == []
        assert [each.id for each in (await client.ask("loose", ListRuns(after=LATEST))).runs] == ["own"]
        with pytest.raises(Refused, match="secret-plan"):
            await client.ask("loose", GetRun(run="secret-plan", after=LATEST))


async def test_a_tenant_cannot_write_to_the_log_directly_or_through_a_reply_subject(company):
    async with company.link("loose") as link:
        answers, before = [], await company.entries("loose")
        await link.connection.publish("attest.log.loose.run.forged", b"{}")
        for target in ("attest.log.loose.run.forged", "attest.log.acme.run.forged"):
            await link.connection.subscribe(target, cb=_collect(answers))
            await link.connection.publish("attest.query.loose.settings", b"{}", reply=target)
            await link.connection.publish("attest.append.loose", b"[]", reply=target)
        await async_wait_until(lambda: len(answers) == 4)  # they came, and stayed in the tenant's account
    assert await company.entries("loose") == before
    assert await company.entries("acme", "run/forged") == []


async def test_the_services_cannot_change_or_drop_history(company):
    await company.append("acme", "acme", started("kept"))
    async with company.link("services") as link:
        before = await call(link, f"STREAM.INFO.{LOG}")
        for stream in (LOG, BLOBS):
            for operation in ("UPDATE", "PURGE", "DELETE", "CREATE", "RESTORE", "PEER.REMOVE"):
                with pytest.raises(Denied):
                    await call(link, f"STREAM.{operation}.{stream}", before["config"] | {"max_msgs": 1})
        with pytest.raises(Denied):
            await call(link, f"STREAM.MSG.DELETE.{LOG}", {"seq": 1})
        after = await call(link, f"STREAM.INFO.{LOG}")
    assert (after["config"], after["state"]["first_seq"]) == (before["config"], 1)


def test_erasure_still_takes_the_bytes_off_the_brokers_disk(company, cli_as):
    def on_disk():
        master = company.config / "services/content.key"
        return "Jane's diagnosis" in opened_with_keys_left(company.folder / "nats-0", master, digests)

    diagnosis = step("erased", output="Jane's diagnosis") | {"private": ["output"]}
    assert cli_as("acme", "emit", input=json.dumps([started("erased"), diagnosis])).code == 0
    digests = digests_in(map(json.dumps, asyncio.run(company.entries("acme", "run/erased"))))
    assert on_disk()
    assert cli_as("acme", "erase", "erased", "--reason", "asked to", "--yes").code == 1
    outcome = cli_as("acme-ops", "erase", "erased", "--reason", "asked to", "--yes")
    assert outcome.code == 0, outcome.err
    assert not on_disk()


def test_commands_beyond_a_tenants_reach_say_so(cli_as, tmp_path):
    for command in (["runs", "--namespace", "globex"], ["rebuild", "all"], ["backup", "-o", tmp_path / "b"]):
        outcome = cli_as("acme-ops", *command)
        assert (outcome.code, "does not let these credentials" in outcome.err) == (1, True), outcome.err


def test_doctor_tells_a_tenant_whether_it_reaches_its_namespace_and_blames_no_service(cli_as):
    for namespace, problems in (("acme", []), ("globex", ["tenant"])):
        checks = cli_as("acme", "doctor", "--json", namespace=namespace).json()["checks"]
        assert [each["name"] for each in checks if each["status"] == "problem"] == problems


def test_upkeep_works_with_the_services_key_and_set_up_only_with_the_admins(cli_as, tmp_path):
    assert cli_as("services", "rebuild", "axes").code == 0
    assert cli_as("services", "backup", "-o", tmp_path / "backup").code == 0
    assert {each["outcome"] for each in cli_as("admin", "broker", "setup", "--json").json()["streams"]} == {
        "kept"
    }
    assert "name the admin's key" in cli_as("acme-ops", "broker", "setup").err


@pytest.mark.parametrize(
    ("variable", "value", "remedy"),
    [
        ("ATTESTREAM_NATS_CREDENTIALS", "", "does not accept these credentials"),
        ("ATTESTREAM_NATS_CREDENTIALS", "{other}/stranger.nk", "does not accept these credentials"),
        ("ATTESTREAM_NATS_CA", "{other}/ca.crt", "certificate is not trusted"),
        ("ATTESTREAM_NATS_CA", "", "certificate is not trusted"),
    ],
)
def test_a_wrong_key_or_authority_is_named(company, capsys, monkeypatch, tmp_path, variable, value, remedy):
    seed = nkeys.encode_seed(bytes(32), nkeys.PREFIX_BYTE_USER).decode()
    (write_certificates(tmp_path) / "stranger.nk").write_text(seed)
    for name, setting in (company.env("acme") | {variable: value.format(other=tmp_path)}).items():
        monkeypatch.setenv(name, setting)
    outcome = run_cli(capsys, "runs", "--namespace", "acme")
    assert (outcome.code, remedy in outcome.err, seed in outcome.err) == (3, True, False), outcome.err


def test_a_key_is_replaced_without_a_gap_and_a_service_on_the_old_one_exits(company):
    async def accepts(key):
        async with Client(Settings(**company.options("services") | {"nats_credentials": key})) as client:
            try:
                return bool(await client.link())
            except Unreachable:
                return False

    def reload():
        company.configure()
        company.processes.running["nats"].send_signal(signal.SIGHUP)

    spare, port = company.key("services").with_name("services.old.nk"), free_port()
    spare.write_bytes(nkeys.encode_seed(bytes(range(32)), nkeys.PREFIX_BYTE_USER))
    reload()
    wait_until(lambda: asyncio.run(accepts(spare)))
    env = company.env("services") | {"ATTESTREAM_NATS_CREDENTIALS": spare}
    ledger = company.processes.start("old", [*ATTESTREAM, "serve", "ledger", "--probe-port", port], env)
    company.processes.wait_ready("old", port)
    spare.unlink()
    reload()
    assert ledger.wait(60) == 1
    assert "it does not accept these credentials" in company.processes.log("old")
    assert codes(asyncio.run(company.append("acme", "acme", started("after-reload")))) == [None]


def test_no_key_is_in_a_log_or_in_the_servers_files(company):
    files = [*company.folder.glob("*.log"), *company.config.glob("servers/*")]
    seeds = [file.read_text().strip() for file in company.config.glob("*/*.nk")]
    assert len(seeds) == len(TENANTS) + 3
    assert [file for file in files for seed in seeds if seed in file.read_text()] == []
    assert "Traceback" not in company.processes.log("services")


async def _attachment(company, run):
    drafted = (await company.entries("acme", f"run/{run}"))[1]
    async with company.client("audit") as client:
        return (
            await client.attachment("acme", drafted["data"]["$ledger"]["attachments"]["output"]["digest"])
        )[1]


def _collect(messages):
    async def take(message):
        messages.append(message)

    return take
