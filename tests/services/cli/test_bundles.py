"""Bundles and claimed evidence from the whole system."""

import asyncio
import json
import tracemalloc
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pytest

from attestream import verify_bundle
from attestream.verify import main
from attestream_contracts.api.queries import GetKeys, GetWitnesses
from attestream_contracts.claims.rules import Answer
from attestream_contracts.jsontext import encode
from attestream_projections.notary import NotaryProjection
from tests.support import spans
from tests.support.api import run_cli
from tests.support.history import event, spawned_by, started, step, stopped
from tests.support.waiting import async_wait_until
from tests.support.witnesses import Litewitness, monitoring

ONE, TWO = {"customer": "c-1"}, {"customer": "c-2"}
MARCH = "--since", "2026-03-01", "--until", "2026-04-01"


@pytest.fixture
def bundle(cli, tmp_path):
    """The file's text, and what `verify` says of it."""

    def write(*flags, label="customer=c-1"):
        wrote = cli("evidence", "--label", label, *flags, "-o", tmp_path / "bundle")
        assert wrote.code == 0, wrote
        said = cli("verify", tmp_path / "bundle", "--key", cli("keys").out, "--json").json()
        assert said["verified"], said
        return (tmp_path / "bundle").read_text(), said

    return write


def on(day, sent):
    return sent | {"time": f"2026-{day}T12:00:00Z"}


def outcomes(said):
    return {run["id"]: run["outcome"] and run["outcome"]["stop_reason"] for run in said["runs"]}


def test_a_bundle_has_a_customers_period_with_content_on_request_and_nothing_of_another(api, bundle):
    api.record(
        on("02-10", started("february", labels=ONE, input="before")),
        on("03-05", started("a", labels=ONE, input="ours")),
        step("a", output="our secret") | {"private": ["output"]},
        on("04-02", started("b", parent=spawned_by("a"), input="ours too")),
        stopped("b", "error"),
        on("03-06", started("theirs-below", parent=spawned_by("a"), labels=TWO, input="theirs")),
        on("03-07", started("x", labels=TWO, task="theirs")),
        stopped("x", summary="theirs"),
        on("03-08", started("taken-over", parent={"run": "x"}, labels=ONE)),
    )
    lines = api.get("/log").text
    text, said = bundle(*MARCH)
    assert outcomes(said) == {"a": None, "b": "error", "taken-over": None}
    assert (said["completeness"], said["content"]["disclosed"]) == ("asserted", 0)
    assert not any(word in text for word in ("ours", "our secret", "theirs", "c-2", "february"))
    text, said = bundle(*MARCH, "--content")
    assert all(word in text for word in ("ours too", "our secret"))
    assert not any(word in text for word in ("theirs", "c-2", "before"))
    assert said["content"] == {"disclosed": 3, "erased": 0, "lost": 0, "withheld": 1}
    assert bundle(*MARCH, label="customer=c-9")[1]["runs"] == []
    assert api.get("/log").text == lines


def test_erased_is_told_from_withheld(api, cli, bundle):
    api.record(started("gone", labels=ONE, input="forget me"), started("kept", labels=ONE, input="hello"))
    api.record(event("content.erased", "run/gone", {"reason": "Request 7"}))
    for flags, kept in (((), "withheld"), (("--content",), "disclosed")):
        text, said = bundle(*flags)
        fates = [[fate for fate, count in run["content"].items() if count] for run in said["runs"]]
        assert (fates, "forget me" in text) == ([["erased"], [kept]], False)


def test_a_shared_trace_gives_each_customer_and_each_run_only_its_own(api, cli, bundle):
    def agent_of(number, customer):
        said = {"attestream.label.customer": customer, "input.value": f"said by {customer}"}
        answer = {"output.value": f"said to {customer}", "gen_ai.response.finish_reasons": ["stop"]}
        return spans.agent(number, 1, attributes=said), spans.chat(number + 1, number, attributes=answer)

    root = spans.span(1, attributes={"input.value": "said by all"})
    api.record(*spans.events(*agent_of(2, "c-1"), *agent_of(4, "c-2"), root))
    text, said = bundle("--content")
    assert [(run["id"], run["shared"]) for run in said["runs"]] == [(spans.run_id(2), True)]
    assert [word in text for word in ("said by c-1", "said to c-1", "c-2", "by all")] == [
        True,
        True,
        False,
        False,
    ]
    text = cli("evidence", spans.run_id(2), "--attachments").out
    assert [word in text for word in ("said to c-1", "said by c-2", "said to c-2", "by all")] == [
        True,
        *[False] * 3,
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "name a run"),
        (("r", "--label", "a=b"), "name a run"),
        (("r", "--since", "2026-03-01"), "name a run"),
        (("--label", "customer"), "must be KEY=VALUE"),
        (("--label", "a=b", "--label", "a=c"), "two values"),
        (("--label", "a=b", "--since", "March"), "is not a time"),
        (("--label", "a=b", "--since", "2026-04-01", "--until", "2026-03-01"), "must be before"),
        (("r", "--policy", "absent"), "cannot read absent"),
    ],
)
def test_wrong_usage_names_its_cause(capsys, flags, cause):
    code, _, err = run_cli(capsys, "evidence", *flags)
    assert (code, cause in err) == (2, True), err


def test_verifying_holds_no_more_for_ten_times_the_runs(api, cli, tmp_path, monkeypatch):
    small = ({"customer": "c-1", "few": "yes"} if number < 40 else ONE for number in range(400))
    api.record(*(started(f"{number:0250}", labels=labels) for number, labels in enumerate(small)))
    key, peaks = cli("keys").out, []
    for label in ("few=yes", "customer=c-1"):
        cli("evidence", "--label", label, "-o", tmp_path / label)
    with (tmp_path / "out").open("w") as out, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", out)
        for label in ("few=yes", "few=yes", "customer=c-1"):  # the first fills the caches
            tracemalloc.start()
            assert (
                main([str(tmp_path / label), "--key", key, "--json", "--html", str(tmp_path / "page")]) == 0
            )
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert (tmp_path / "page").read_text().count("<tr><td>") == 400
    assert peaks[2] - peaks[1] < 100_000  # their ids alone would take more


async def test_a_line_of_format_1_is_handed_over_only_in_a_file_with_content(services, capsys, monkeypatch):
    monkeypatch.setenv("ATTESTREAM_NATS_URL", services.settings.nats_url)
    await services.start("ledger", "notary", "lineage")
    log = Path(__file__).parents[2] / "compatibility/format-1/log.jsonl"
    line = json.loads(log.read_text().partition("\n")[0])
    line["data"]["labels"] = ONE
    jetstream = (await services.client.link()).connection.jetstream()
    await jetstream.publish("attest.log.default.run.triage", encode(line) + b"\n")
    evidence = partial(asyncio.to_thread, run_cli, capsys, "evidence")
    for what, without in ((("--label", "customer=c-1"), ()), (("triage",), ("--no-content",))):
        code, out, err = await evidence(*what, *without)
        assert (code, out, "is of format 1" in err) == (1, "", True), err
        assert line["data"]["input"] in (await evidence(*what, "--content")).out


async def test_a_real_witness_and_monitor_vouch_for_the_truth_and_not_for_a_lie(
    services, capsys, tmp_path, monkeypatch
):
    monkeypatch.setenv("ATTESTREAM_NATS_URL", services.settings.nats_url)
    await services.start("ledger", "notary", "lineage")
    cli, policy, file = partial(asyncio.to_thread, run_cli, capsys), tmp_path / "policy", tmp_path / "file"

    async def verified(*what):
        wrote = await cli("evidence", *what, "-o", file)
        return wrote.code, (await cli("verify", file, "--policy", policy, "--json")).json()

    async def next_second():
        now = datetime.now(UTC).replace(microsecond=0)
        await async_wait_until(lambda: (datetime.now(UTC) - now).total_seconds() >= 1)
        return datetime.now(UTC).isoformat()

    await services.record(started("early", labels=ONE))
    with Litewitness(tmp_path) as witness:
        (key,) = (await services.client.ask("default", GetKeys())).keys
        witness.register((await services.client.ask("default", GetWitnesses())).origin, key)
        policy.write_text(f"{witness.line}\nquorum witness.test/w1\n")
        assert (await cli("witness", "set", policy)).code == 0
        async with monitoring(services.client, tmp_path / "monitor") as monitor:
            policy.write_text((await services.client.ask("default", GetWitnesses())).policy)
            code, said = await verified("early")
            assert (code, said["completeness"], len(said["witnesses"] + said["monitors"])) == (
                0,
                "checked",
                2,
            )

            since = await next_second()
            backdated = on("01-01", started("r", labels=ONE))
            await services.record(
                backdated, started("child", parent=spawned_by("r")), stopped("child", "error")
            )
            code, said = await verified(
                "--label", "customer=c-1", "--since", since, "--until", await next_second()
            )
            assert (code, said["completeness"], outcomes(said)) == (
                0,
                "checked",
                {"child": "error", "r": None},
            )
            assert verify_bundle(file, key).completeness == "asserted"

            def hiding(trees, *question, answer=NotaryProjection.answer):
                return Answer({"run/r": answer(trees, *question).chains["run/r"]}, {})

            monkeypatch.setattr(NotaryProjection, "answer", hiding)
            monkeypatch.setattr("attestream_services.formats.vouching.WITNESS_WAIT_S", 3)
            code, said = await verified("r", "--tree")
            assert "child" not in json.dumps(json.loads(file.read_text())["entries"])
            assert (code, said["check"], "no monitor has cosigned" in said["cause"]) == (3, "claim", True)
            assert "is false" in str(await asyncio.gather(monitor, return_exceptions=True))
