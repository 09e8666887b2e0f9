"""The SDK and the command line with real tokens, on a machine that knows only the gateway."""

import json
from contextlib import ExitStack

import pytest

from attestream import Ledger, Refused
from tests.support import wait_until
from tests.support.history import started, step


@pytest.fixture
def connect(guarded, namespace):
    with ExitStack() as ledgers:
        yield lambda token: ledgers.enter_context(
            Ledger(url=guarded.http_url, token=token, namespace=namespace, handle_sigterm=False)
        )


@pytest.fixture
def remotely(cli, guarded, monkeypatch, tmp_path):
    monkeypatch.setenv("ATTESTREAM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ATTESTREAM_URL", guarded.http_url)

    def run(token, *arguments, **options):
        monkeypatch.setenv("ATTESTREAM_TOKEN", token)
        return cli(*arguments, **options)

    return run


def test_a_token_that_is_not_accepted_is_reported_once_and_loses_nothing(connect, bearer, caplog, remotely):
    reader, producer = bearer("reader"), bearer("producer")
    wrong = {"none": None, "unknown": producer.text[:-4], "role": reader.text}
    wrong["namespace"] = bearer("producer", "another").text
    for name, token in wrong.items():
        caplog.clear()
        with (ledger := connect(token)).run(id=name):
            pass
        assert not ledger.flush(0.3)
        ledger.close()
        assert (ledger.stats, len(caplog.records)) == ((2, 2, 0, 0), 1)
        assert "until they are let in" in caplog.text
        assert str(token) not in caplog.text
    assert f"8 for {reader.namespace}" in remotely(producer.text, "doctor").out
    assert connect(reader.text).runs() == []
    assert connect(producer.text).flush()
    assert {run["id"] for run in reader.read("runs")["runs"] if run["state"] == "stopped"} == wrong.keys()


def test_a_producer_records_and_hears_the_cancel_of_an_operator(connect, bearer, remotely):
    producer, operator = bearer("producer"), bearer("operator")
    with (ledger := connect(producer.text)).run("Ann Example", private=["input"], max_steps=5) as run:
        assert ledger.flush()
        assert remotely(producer.text, "step", "joined", "--run", run.id).code == 0
        assert remotely(producer.text, "cancel", run.id).code == 1
        assert remotely(operator.text, "cancel", run.id).code == 0
        wait_until(lambda: run.cancelled)
    assert ledger.get_run(run.id).contract["input"] == "Ann Example"
    with pytest.raises(Refused, match="needs the role reader"):
        ledger.runs()
    assert remotely(operator.text, "erase", run.id, "--reason", "A request.", "--yes").code == 0
    entries = map(json.loads, operator.get("log").text.splitlines())
    authids = [entry["authid"] for entry in entries if entry["type"] != "run.alive"]
    assert authids == [producer.id, producer.id, operator.id, producer.id, operator.id]


def test_a_command_says_what_is_wrong_with_its_token_and_exits_1(bearer, remotely):
    reader, stranger = bearer("reader"), bearer("reader", "another")
    for token, command, says in (
        ("", "runs", "ATTESTREAM_TOKEN"),
        (reader.text[:-1], "runs", "[unauthenticated]"),
        (stranger.text, "runs", "is for namespace 'another'"),
        (stranger.text, "doctor", "export ATTESTREAM_NAMESPACE=another"),
        (reader.text, "emit", "needs the role producer"),
    ):
        code, out, err = remotely(token, command, input=json.dumps(started("r")))
        assert (code, says in out + err, reader.text[:-1] in out + err) == (1, True, False), out + err
    assert f"{reader.id} has the role reader" in remotely(reader.text, "doctor").out


def test_a_command_waits_out_its_tokens_rate(bearer, remotely):
    slow = bearer("operator", rate=1)
    slow.record(started("r"), step("r"))
    assert remotely(slow.text, "runs", "--json").json()["total"] == 1


def test_on_the_home_of_up_a_token_alone_is_checked_by_its_gateway(cli, bearer, monkeypatch):
    monkeypatch.setenv("ATTESTREAM_TOKEN", bearer("reader").text)
    assert [cli("runs").code, cli("emit", input=json.dumps(started("r"))).code] == [0, 1]


def test_an_operator_reruns_a_producers_run_and_the_producer_may_not(connect, bearer):
    producer, operator, ran = connect(bearer("producer").text), connect(bearer("operator").text), []
    refund = producer.tool("refund", private=True)(lambda: ran.append("refund") or "refunded")
    agent = producer.agent(id="r1")(lambda: refund())
    assert (agent(), producer.flush()) == ("refunded", True)
    with operator.rerun("r1") as rerun:
        assert agent() == "refunded"
    assert operator.get_run(rerun.run.id).rerun_of == "r1"
    with pytest.raises(Refused, match="needs the role"), producer.rerun("r1"):
        agent()
    assert ran == ["refund"]
