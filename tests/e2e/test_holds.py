"""Holds, from the command line."""

import json

from tests.support import claims, wait_until
from tests.support.erasure import content_erased, private
from tests.support.history import configured, spawned_by, started
from tests.support.holds import placed

WHY = ("--reason", "Case 114")


def test_erase_takes_nothing_while_one_of_its_runs_is_held(cli, api):
    api.record(
        started("root", input="kept", labels={"customer": "c-9"}), started("child", parent=spawned_by("root"))
    )
    assert (
        cli("hold", "place", "child", "--id", "case-1", *WHY).out
        == "Placed hold case-1. It holds 1 run so far.\n"
    )
    assert "2 runs so far" in cli("hold", "place", "--label", "customer=c-9", "--id", "case-2", *WHY).out
    assert [hold["id"] for hold in api.read("/holds")["holds"]] == ["case-1", "case-2"]
    for hold, target in (("case-2", ["root", "--alone"]), ("case-1", ["--label", "customer=c-9"])):
        done = cli("erase", *target, *WHY, "--yes")
        assert (done.code, f"the hold '{hold}'" in done.err) == (1, True), done.err
        assert api.read("/runs/root")["contract"]["input"] == "kept"
        assert hold in cli("hold", "list").out
        assert cli("hold", "release", hold, "--reason", "Settled").code == 0
    assert cli("erase", "--label", "customer=c-9", *WHY, "--yes").code == 0
    assert cli("hold", "list").out == "No holds.\n"
    assert len(json.loads(cli("hold", "list", "--released", "--json").out)["holds"]) == 2


def test_a_hold_keeps_the_proposals_of_its_runs(cli, api):
    api.record(started("r", labels={"case": "1"}), placed(labels=["case=1"]))
    api.record(*(claims.proposed(run, {}, run=run, task="asked") for run in ("free", "r")))
    api.record(content_erased("knowledge/kb", through=1))
    done = cli("erase", "--chain", "knowledge/kb", *WHY, "--yes")
    assert (done.code, "'run/r' is under the hold 'h'" in done.err) == (1, True), done.err
    assert [each["question"] for each in api.read("/knowledge/kb")["proposals"]] == [None, "asked"]
    assert cli("hold", "release", "h", "--reason", "Settled").code == 0
    assert cli("erase", "--chain", "knowledge/kb", *WHY, "--yes").code == 0


def test_a_mistaken_hold_is_not_placed_in_silence(cli):
    assert cli("hold", "place", "--id", "h", *WHY).code == 2
    assert "has no run 'nobody'" in cli("hold", "place", "nobody", "--id", "h", *WHY).err
    assert "was never placed" in cli("hold", "release", "h", *WHY).err
    assert (
        "No run has that label yet" in cli("hold", "place", "--label", "custmer=c-9", "--id", "h", *WHY).out
    )


def test_age_passes_over_a_held_run_until_the_release(cli, api):
    def is_erased(run):
        return "erased" in api.read(f"/runs/{run}")

    api.record(
        placed(labels=["case"]),
        private(started("held", input="kept", task="kept", labels={"case": "1"}), "task"),
        started("free", input="gone"),
        configured(erase_after_days=1e-6),
    )
    wait_until(lambda: is_erased("free"))
    assert api.read("/runs/held")["contract"] == {"input": "kept", "task": "kept", "labels": {"case": "1"}}
    assert cli("hold", "release", "h", "--reason", "Settled").code == 0
    wait_until(lambda: is_erased("held"))
    api.record(configured(erase_after_days=0))
