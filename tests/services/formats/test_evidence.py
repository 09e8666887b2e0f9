"""Evidence of large runs and trees: what is held and asked for, and what a failure on the way leaves."""

import asyncio
import json
import socket
import sqlite3
import tracemalloc
from collections import Counter
from contextlib import contextmanager
from functools import partial

import httpx
import pytest

from attestream import verify_evidence
from attestream.transport.client import Client
from attestream_contracts.api.queries import GetEvidence, GetKeys, ListExcerpts
from attestream_contracts.claims.events import LabelQuery
from attestream_contracts.errors import Code, Refused
from attestream_contracts.limits import KIB, MAX_CARRIED_BYTES, MAX_MESSAGE_BYTES, MIB
from attestream_services.formats import disclosure, evidence, vouching
from attestream_services.formats.bundle import BundleWriter
from attestream_services.formats.evidence import EvidenceWriter
from attestream_services.gateway.app import create_app
from attestream_services.gateway.connection import BoundedConnection
from attestream_services.ledger import reads
from attestream_services.notary import prover
from attestream_services.runtime.health import http_server
from attestream_services.runtime.jetstream.blobs import Blobs
from tests.support.api import run_cli
from tests.support.history import axis_changed, event, spawned_by, started, step, stopped


@pytest.fixture
async def ledger(services, monkeypatch):
    monkeypatch.setenv("ATTESTREAM_NATS_URL", services.settings.nats_url)
    await services.start("ledger", "notary", "lineage", "attachments")
    return services


@contextmanager
def holding_less_than(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def pieces_of(services, run, **options):
    return EvidenceWriter(services.client, "default", GetEvidence(run=run, **options)).pieces()


async def gathered(services, run, **options):
    """The file, and what it proves."""
    content = b"".join([piece async for piece in pieces_of(services, run, **options)])
    keys = await services.client.ask("default", GetKeys())
    return content, verify_evidence(content, keys.keys)


async def test_a_file_that_records_an_erasure_lacks_that_content_though_its_key_is_not_yet_gone(ledger):
    await ledger.record(started("r", input="Ada is ill.", labels={"customer": "acme"}))
    await ledger.stop("attachments")  # which destroys the keys
    await ledger.record(event("content.erased", "run/r", {"reason": "asked to"}), step("r", output="Later."))
    asked = vouching.Vouching(ledger.client, "default", claims=False)
    bundle = BundleWriter(asked, LabelQuery(labels={"customer": "acme"}), content=True)
    for file in (pieces_of(ledger, "r", after="latest"), bundle.pieces()):
        text = b"".join([piece async for piece in file])
        assert (b"Ada is ill." in text, b"Later." in text) == (False, True)


def test_the_command_holds_a_page_and_not_the_file(api, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(vouching, "PAGE_ENTRIES", 20)
    monkeypatch.setattr(vouching, "PIECE_BYTES", 64 * KIB)
    monkeypatch.setattr(disclosure, "PAGE_BYTES", 64 * KIB)
    monkeypatch.setattr(disclosure, "MAX_PARALLEL_ATTACHMENTS", 2)
    api.record(started("small"), started("r"))
    for _ in range(20):  # a page ends with a commit
        api.record(*[step("r", output="x" * 10_000)] * 30, *[step("r", output="é" * 50_000)] * 3)
    cli("evidence", "small")  # so that all is imported
    file = tmp_path / "e.json"
    with holding_less_than(3 * MIB):
        said = cli("evidence", "r", "--attachments", "-o", file, "--json").json()
    assert file.stat().st_size > 12_000_000
    assert (said["runs"][0]["entries"], len(said["attachments"])) == (661, 60)
    assert {"verified": True, **said} == cli("verify", file, "--key", cli("keys").out, "--json").json()


async def test_an_attachment_is_written_page_by_page_even_where_a_page_cuts_a_character(ledger, monkeypatch):
    monkeypatch.setattr(reads, "RAW_PAGE_BYTES", 1)
    monkeypatch.setattr(vouching, "PIECE_BYTES", KIB)
    await ledger.record(started("r"))
    output = "€" * (MAX_CARRIED_BYTES // 2) + '"\\\n'
    await ledger.client.append("default", json.dumps(step("r", output=output), ensure_ascii=False).encode())
    pieces = [piece.decode() async for piece in pieces_of(ledger, "r", attachments=True)]
    assert max(len(piece.encode()) for piece in pieces) < MAX_MESSAGE_BYTES + 2 * KIB
    (content,) = json.loads("".join(pieces))["attachments"].values()
    assert json.loads(content["json"]) == output


def deep(runs):
    parents = [{}, *({"parent": {"run": run}} for run in runs)]
    return [
        e for run, parent in zip(runs, parents, strict=False) for e in (started(run, **parent), stopped(run))
    ]


def wide(runs):
    return [started(runs[0]), *(started(run, parent=spawned_by(runs[0])) for run in runs[1:])]


@pytest.mark.parametrize("shape", [deep, wide])
async def test_a_tree_takes_a_few_queries_however_many_runs_it_has(ledger, shape, monkeypatch):
    runs = [f"{number:03}" for number in range(200)]
    await ledger.record(*shape(runs))
    asked, query = Counter(), Client.query

    async def counted(client, namespace, question, **options):
        asked[question.name] += 1
        return await query(client, namespace, question, **options)

    monkeypatch.setattr(Client, "query", counted)
    _, proven = await gathered(ledger, runs[0], tree=True)
    assert (sorted(run.id for run in proven.runs), proven.pinned) == (runs, [])
    assert asked == {"manifest": 1, "run": 1, "lineage": 1, "keys": 2, "excerpts": 1}


async def test_a_tree_whose_names_fill_several_messages_has_its_evidence(ledger):
    runs = [f"{number:04}" + '"' * 250 for number in range(1030)]
    await ledger.record(*wide(runs))
    content, proven = await gathered(ledger, runs[0], tree=True)
    assert len(json.loads(content)["manifest"]) > 2 * MAX_MESSAGE_BYTES
    assert len(proven.runs) == len(runs)


async def test_pages_may_end_anywhere_and_each_pin_and_attachment_is_written_once(ledger, monkeypatch):
    task = {"task": "t" * 70_000, "profile": "default"}
    await ledger.record(axis_changed(), started("a", **task), step("a"), axis_changed(new_value="4"))
    await ledger.record(stopped("a"), started("b", parent={"run": "a"}), step("b"), step("b"), stopped("b"))
    await ledger.record(started("c", parent=spawned_by("b")), step("a", "after the stop that b pins"))
    whole, proven = await gathered(ledger, "b", tree=True, attachments=True)
    assert ([pin.seq for pin in proven.pinned], len(proven.attachments)) == ([1, 2], 1)
    assert whole.decode() == json.dumps(json.loads(whole), indent=1, ensure_ascii=False) + "\n"
    for entries, excerpts in ((1, 1000), (2, 1000), (3, 2), (1000, 1)):
        monkeypatch.setattr(vouching, "PAGE_ENTRIES", entries)
        monkeypatch.setattr(evidence, "MAX_EXCERPTS", excerpts)
        monkeypatch.setattr(vouching, "MAX_EXCERPTS", excerpts)
        assert (await gathered(ledger, "b", tree=True, attachments=True))[0] == whole


async def test_the_notary_keeps_of_each_commit_only_what_was_asked_for(ledger, monkeypatch):
    monkeypatch.setattr(prover, "MAX_PARALLEL_READS", 1)
    runs = [str(number) for number in range(40)]
    for run in runs:
        await ledger.record(started(run), *[step(run, output="x" * 60_000)] * 5)
    query = ListExcerpts(excerpts=(("run/nobody", None), *((f"run/{run}", 1) for run in runs)))
    await gathered(ledger, runs[-1])  # so that every service has caught up
    with holding_less_than(6 * MIB):
        page = await ledger.client.ask("default", query)
    assert [json.loads(each.entry)["subject"] for each in page.entries] == [f"run/{run}" for run in runs]


async def damage_the_last_attachment(ledger):
    """The run `r` has more than a piece before it."""
    secret = step("r", output="40 euros") | {"private": ["output"]}
    await ledger.record(started("r"), *[step("r", output="x" * 60_000)] * 40, secret)
    digest = json.loads((await ledger.lines())[-1])["data"]["$ledger"]["attachments"]["output"]["digest"]
    await Blobs(await ledger.client.link()).put("default", digest, bytes(32) + b'"90 euros"')


async def test_a_late_failure_leaves_no_file_and_no_whole_output(ledger, capsys, tmp_path):
    await damage_the_last_attachment(ledger)
    cli = partial(asyncio.to_thread, run_cli, capsys, "evidence", "r", "--attachments")
    (folder := tmp_path / "out").mkdir()
    (folder / "e.json").write_text("earlier")
    code, _, err = await cli("-o", folder / "e.json")
    assert (code, "no longer matches" in err) == (1, True)
    assert [each.read_text() for each in folder.iterdir()] == ["earlier"]
    code, out, _ = await cli()
    assert (code, len(out) > MIB) == (1, True)
    with pytest.raises(json.JSONDecodeError):
        json.loads(out)


async def test_the_route_sends_as_it_gathers_and_never_ends_an_answer_that_failed(ledger):
    await damage_the_last_attachment(ledger)

    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/api/v1/default/runs/r/evidence"
    async with (
        http_server(create_app(ledger.client), listener, 1, BoundedConnection),
        httpx.AsyncClient(trust_env=False, timeout=60) as http,
    ):
        assert len((await http.get(url)).json()["entries"]) == 42
        async with http.stream("GET", url, params={"attachments": "true"}) as response:
            assert response.status_code == 200
            with pytest.raises(httpx.RemoteProtocolError):
                await response.aread()


async def test_a_full_temporary_folder_is_named(ledger, monkeypatch):
    def cramped(path):
        (db := connect(path)).execute("PRAGMA max_page_count = 8")
        return db

    await ledger.record(started("r"), *[step("r")] * 500)
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", cramped)
    with pytest.raises(Refused, match="set TMPDIR") as caught:
        await gathered(ledger, "r")
    assert caught.value.code == Code.STORAGE_FULL
