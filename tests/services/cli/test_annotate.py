import shlex

import pytest

from attestream import Ledger, Refused
from tests.support import spans
from tests.support.docs import code_block
from tests.support.history import started, stopped

ACME, GLOBEX = spans.run_id(2), spans.run_id(3)


def two_customers():
    agents = (
        spans.agent(number, 1, attributes={"attestream.label.customer": name, "input.value": f"{name} asks"})
        for number, name in ((2, "acme"), (3, "globex"))
    )
    return spans.events(spans.span(1), *agents)


@pytest.mark.parametrize("run", ["r", ACME])
def test_the_manuals_annotation_is_shown_found_proved_and_erased(api, cli, tmp_path, run):
    api.record(started("r"), stopped("r"), *spans.events(spans.agent(2, attributes={"input.value": "Hello"})))
    command = code_block("docs/approvals.md", "sh", "Annotations").replace("RUN", run)
    assert cli(*shlex.split(command)[1:]).out == f"Annotated {run}.\n"
    assert "tone 0.4; reviewed=yes; Too curt." in cli("view", run).out
    assert [each["id"] for each in cli("runs", "--label", "reviewed=yes", "--json").json()["runs"]] == [run]
    exported = cli("export", "--label", "reviewed=yes").out
    assert ("Too curt." in exported, "Hello" in exported) == (True, run == ACME)
    assert cli("evidence", run, "-o", file := tmp_path / "evidence.json").code == 0
    (keys := tmp_path / "keys").write_text(cli("keys").out)
    assert ("Too curt." in file.read_text(), cli("verify", file, "--key", keys).code) == (True, 0)

    assert cli("erase", run, "--reason", "asked to", "--yes").code == 0
    [left] = api.read(f"/runs/{run}/annotations")["annotations"]
    assert (left["note"], left["score"], left["erased"]["reason"]) == (None, 0.4, "asked to")
    assert "Too curt." not in cli("export", "--content").out


def test_a_customer_of_a_shared_trace_gets_no_annotation_of_another(api, cli, stack, tmp_path):
    api.record(*two_customers())
    with Ledger(url=stack.http_url, namespace=api.namespace) as ledger:
        ledger.annotate(ACME, "about-acme", score=1)
        ledger.annotate(GLOBEX, "about-globex", name="of-globex", labels={"customer": "acme"})
        ledger.annotate(spans.run_id(), "about-both", name="of-both")
        assert ledger.get_run(ACME).annotations[0].note == "about-acme"
        with pytest.raises(Refused, match="has not started"):
            ledger.annotate("absent", "Lost words.")
    bundle = tmp_path / "bundle.jsonl"
    assert cli("evidence", "--label", "customer=acme", "--content", "-o", bundle).code == 0
    (keys := tmp_path / "keys").write_text(cli("keys").out)
    assert cli("verify", bundle, "--key", keys).code == 0
    for text in (bundle.read_text(), cli("export", "--label", "customer=acme").out):
        assert [word in text for word in ("about-acme", "-globex", "-both")] == [True, False, False]


def test_a_label_that_cannot_take_effect_is_pointed_out_and_an_added_one_is_not_held(api, cli):
    api.record(started("r", labels={"customer": "acme"}))
    said = cli("annotate", "r", "--label", "customer=globex", "--label", "case=1").err
    assert "customer=acme stands" in said
    assert (
        "No run has" in cli("hold", "place", "--label", "case=1", "--id", "h", "--reason", "A dispute.").out
    )
    assert [cli("annotate", *words).code for words in (["r"], ["absent", "--score", "1"])] == [1, 1]
