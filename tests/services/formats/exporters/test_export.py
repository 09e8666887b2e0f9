"""`attestream export` as JSON Lines, CSV and PROV-JSON."""

import csv
import io
import json
import sys

import pytest
from prov.model import ProvDocument

from attestream_contracts.errors import Refused
from attestream_contracts.runs.views import RunView
from attestream_services.cli.files import streamed_to
from attestream_services.formats.exporters import table
from attestream_services.formats.pages import Reader
from tests.support import REPOSITORY
from tests.support.api import verified
from tests.support.history import History, axis_changed, cancel_requested, started, step, stopped

EXAMPLE = [json.loads(line) for line in (REPOSITORY / "examples/incident.jsonl").read_text().splitlines()]


@pytest.fixture(autouse=True)
def _short_pages(monkeypatch):
    monkeypatch.setattr("attestream_services.formats.pages.PAGE_ITEMS", 2)


def rows(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def test_with_no_filter_json_lines_is_the_whole_log(cli, api, tmp_path):
    api.record(*EXAMPLE, step("logs", "\x9b\u2028é"))
    assert cli("export", "-o", tmp_path / "log é.jsonl") == (0, "", "")
    assert (tmp_path / "log é.jsonl").read_bytes() == cli("export").out.encode() == api.get("/log").content


@pytest.mark.parametrize("read_alone", [1, 100])
def test_a_filter_gives_the_whole_chains_of_its_runs(cli, api, monkeypatch, read_alone):
    monkeypatch.setattr("attestream_services.formats.pages.MAX_CHAINS_READ_ALONE", read_alone)
    api.record(*EXAMPLE)
    lines = cli("export", "--parent", "triage").out.encode().splitlines()
    chains = (api.get(f"/chains/run/{run}").content.splitlines() for run in ("logs", "metrics", "follow-up"))
    assert sorted(lines) == sorted(line for chain in chains for line in chain)
    assert len(verified(lines)) == 9


def test_csv_has_a_row_for_each_run_that_runs_lists(cli, api):
    start = started("é", profile="default", labels={"a": "b"}, input={"n": 1}, task="secret")
    api.record(*EXAMPLE, start | {"time": "2020-01-01T09:00:00+09:00", "private": ["task"]})
    api.record(stopped("é", "error") | {"time": "2020-01-01T00:00:01.5Z"})
    found = rows(cli("export", "--format", "csv").out)
    assert [row["id"] for row in found] == [run["id"] for run in api.read("/runs")["runs"]]
    expected = {"started_at": "2020-01-01T00:00:00.000000Z", "duration_ms": "1500", "profile_seq": "1"}
    expected |= {"labels": '{"a":"b"}', "input": '{"n":1}', "task": "", "stop_reason": "error"}
    assert expected.items() <= found[-1].items()
    (triage,) = rows(cli("export", "--format", "csv", "--stop-reason", "awaiting_input").out)
    assert (triage["input_tokens"], triage["completion_claim"]) == ("1840", "partial")


@pytest.mark.parametrize(
    ("text", "cell"),
    [
        *((text, f"'{text}") for text in ("=1+1", "+1", "-1", "@A1", " \n=1", "\tx", "＝1", "'quoted'")),
        ("\r=1", "\\r=1"),
        ('a,"b"\r\n=c', 'a,"b"\n=c'),
        ("\x1b]0;title\x07\x9b\u202e", "\\x1b]0;title\\x07\\x9b\\u202e"),
        ("1 + 1 = 2", "1 + 1 = 2"),
    ],
    ids=ascii,
)
def test_in_csv_a_producers_text_stays_text(text, cell):
    time = "2026-01-01T00:00:00Z"
    texts = {"id": text, "chain": f"run/{text}", "role": text, "summary": text}
    run = RunView(state="running", started_at=time, updated_at=time, **texts)
    (row,) = rows((table.HEADER + table.row(run)).decode())
    assert (row["id"], row["role"], row["summary"]) == (cell, cell, cell)


def relations(document, kind):
    members = (
        record.formal_attributes for record in document.get_records() if record.get_type().localpart == kind
    )
    return {
        tuple(str(value) for name, value in each if value and name.localpart != "time") for each in members
    }


def test_prov_json_loads_with_the_tree_the_steps_and_the_profile(cli, api, monkeypatch):
    monkeypatch.setattr("attestream_services.formats.exporters.provenance.MAX_SECTION_BYTES_IN_MEMORY", 100)
    api.record(
        *EXAMPLE,
        started("a:b/é", profile="default", input="secret", labels={"k": "v"}) | {"private": ["input"]},
        *(step("a:b/é", name) for name in "xyz"),
        cancel_requested("a:b/é", by="ana"),
        stopped("a:b/é", "user_cancelled") | {"time": "2016-12-31T23:59:60Z"},
        axis_changed(),
        started("deaf", profile="default", input={"$": 1}),
        cancel_requested("deaf"),
        stopped("deaf"),
    )
    text = cli("export", "--format", "prov-json").out
    document, odd = ProvDocument.deserialize(content=text, format="json"), "a~3Ab~2F~C3~A9"
    assert "secret" not in text
    assert relations(document, "Communication") == {("run:follow-up", "run:triage")}
    assert relations(document, "Start") >= {("run:logs", "run:triage"), (f"step:{odd}.3", f"run:{odd}")}
    assert relations(document, "End") == {(f"run:{odd}", f"data:{odd}.cancel")}
    assert relations(document, "Derivation") == {("profile:default.2", "profile:default.1")}
    assert ("run:deaf", "agent:@", "profile:default.2") in relations(document, "Association")
    assert (f"run:{odd}", f"data:{odd}.input") in relations(document, "Usage")
    assert ("data:logs.summary", "run:logs") in relations(document, "Generation")
    (metrics,) = document.get_record("run:metrics")
    assert metrics.get_attribute("attest:completion_claim") == {"unresolved"}
    assert metrics.get_startTime() <= metrics.get_endTime()


def test_an_export_of_nothing_is_still_valid(cli):
    assert rows(cli("export", "--format", "csv").out) == []
    empty = ProvDocument.deserialize(content=cli("export", "--format", "prov-json").out, format="json")
    assert list(empty.get_records()) == []
    code, out, err = cli("export", "--role", "nobody")
    assert (code, out, "the export is empty" in err) == (0, "", True)


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        (("--format", "cp7", "--role", "a"), 2, "only --profile"),
        (("--history", "policy"), 2, "goes with"),
        (("--format", "csv", "--since", "yesterday"), 1, "not a time"),
        (("-o", "no/such/folder/x"), 2, "cannot write"),
    ],
)
def test_a_wrong_call_writes_nothing(cli, arguments, code, says):
    done = cli("export", *arguments)
    assert (done.code, done.out, says in done.err) == (code, "", True), done.err


def test_a_failed_export_leaves_the_earlier_file_and_a_whole_one_keeps_its_mode(cli, api, tmp_path):
    file = tmp_path / "runs.csv"
    file.write_text("earlier")
    file.chmod(0o600)
    assert cli("export", "--format", "csv", "--since", "yesterday", "-o", file).code == 1
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]
    assert cli("export", "--format", "csv", "-o", file).code == 0
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (table.HEADER, 0o600)


def test_a_terminal_gets_no_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    with streamed_to(None) as write:
        write('"é\x9b\u202e"\r\n'.encode())
    assert capsys.readouterr().out == '"é\\x9b\\u202e"\n'


async def test_a_damaged_chain_is_not_hashed_anew_and_a_stray_line_is_named():
    first, second, third = History(*(axis_changed(new_value=value) for value in "123")).lines

    class Stored:
        async def pages(self, *_):
            yield b"\n".join((first, b"junk", second.replace(b"risk_tolerance", b"verbosity"), third)), ""

    warnings = []
    with pytest.raises(Refused, match="the prev of entry 3"):
        [record async for record in Reader(Stored(), "default", warnings.append).records("profile/default")]
    assert [warning.split(":")[0] for warning in warnings] == ["left out a stored line"]
