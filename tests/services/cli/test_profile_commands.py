"""Profiles through the command line, the routes and the SDK."""

import gzip
import json
from datetime import UTC, datetime

import pytest

from attestream import AsyncLedger, Ledger
from tests.support.episteme import change, history, policy_change, verified
from tests.support.history import axis_changed, configured, policy_changed, started, stopped

REASON = "Two incidents in one week."
GATE = ("history", "policy", "workflow_policy", "--record", "--reason", REASON, "--section", "Gate")


def words(text):
    return [" ".join(line.split()) for line in text.splitlines()]


@pytest.fixture
def save(tmp_path):
    def write(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.fixture
def story(api):
    api.record(
        axis_changed(old_value="1", new_value="2") | {"time": "2026-03-01T00:00:00Z"},
        started("calm", profile="default"),
        stopped("calm", claim="complete", summary="Done."),
        axis_changed(old_value="3", new_value="4") | {"time": "2026-03-02T00:00:00Z"},
        axis_changed(new_value="confidence=elicited") | {"time": "2026-03-03T00:00:00Z"},
        policy_changed(new_content="Ask \x1b[2J first.") | {"time": "2026-03-04T00:00:00Z"},
        started("bold", profile="default"),
        stopped("bold", "error"),
    )


def test_one_command_shows_what_became_of_the_runs_after_a_change(cli, story):
    lines = words(cli("history", "axis", "risk_tolerance").out)
    assert lines[2].startswith("2026-03-02 00:00:00 ! 3 4 ")
    assert lines[3].startswith("2026-03-03 00:00:00 [confidence] elicited ")
    assert "starts from '3', but the one before it left the value at '2'" in lines[5]
    assert lines[8:10] == [
        "1 2026-03-01 00:00:00 2 1 1 completed 1 complete",
        "2 2026-03-02 00:00:00 4 1 1 error 1 unresolved",
    ]
    assert words(cli("history", "axis", "risk_tolerance", "--runs-under", 2).out)[1].startswith("bold ")
    assert words(cli("profile", "show", "--run", "calm").out)[2:] == ["risk_tolerance 2 2026-03-01 00:00:00"]
    assert cli("profile", "show").out.endswith("\n    Ask \\x1b[2J first.\n")


def test_json_is_what_the_route_gives(cli, api, story):
    for command, path in {
        "profile show --at 2026-03-02T00:30:00+01:00": "?at=2026-03-02T00:30:00+01:00",
        "profile show --run bold": "?run=bold",
        "history policy --list": "/policies",
        "history policy workflow_policy --section Gate": "/policies/workflow_policy?section=Gate",
        "history axis risk_tolerance --runs-under 1": "/axes/risk_tolerance/runs?under=1",
    }.items():
        assert cli(*command.split(), "--json").json() == api.get(f"/profiles/default{path}").json()


def test_a_policy_change_is_recorded_and_shown_as_a_diff(cli):
    assert cli(*GATE, "--from", "", "--to", "- one\n- two").code == 0
    assert cli(*GATE, "--from", "- one\n- two", "--to", "- one\n\x1b[2J").code == 0
    assert (
        cli(*GATE, "--from", "other", "--to", "").out == "Recorded workflow_policy, section Gate (entry 3).\n"
    )
    out = cli("history", "policy", "workflow_policy").out
    assert "\n     - one\n    -- two\n    +\\x1b[2J\n" in out
    assert out.count("! It starts from another text") == 1


@pytest.mark.parametrize(
    ("arguments", "code", "says"),
    [
        (("history", "policy"), 2, "name a policy"),
        (("history", "policy", "rules"), 2, "unknown policy"),
        ((*GATE[:-2], "--to", "a"), 2, "needs --section and --from"),
        (("history", "policy", "workflow_policy", "--to", "a"), 2, "add --record"),
        ((*GATE[:-1], " ", "--from", "", "--to", "a"), 1, "section is blank"),
        (("profile", "show", "--at", "2026-01-01", "--run", "r"), 2, "not both"),
        (("profile", "sync", "-"), 1, "standard input: it is empty"),
        (("profile", "sync", "-", "--reason", "ok"), 1, "placeholder"),
        (("profile", "sync", "rules.md"), 2, "--policy"),
        (("profile", "sync", "gone.yaml"), 2, "cannot read"),
        (("export", "--format", "cp7"), 1, "has no axis history"),
    ],
)
def test_a_wrong_call_says_what_to_do(cli, arguments, code, says):
    done = cli(*arguments)
    assert (done.code, done.out, says in done.err) == (code, "", True), done.err


def test_a_sync_records_a_change_once_however_the_file_is_saved(cli, api, save):
    text = "risk_tolerance: 2\nprompt: 1.10\n"
    assert "namespace set own_axes=prompt`" in cli("profile", "sync", save("p.yaml", text)).err
    assert cli("namespace", "set", "own_axes=prompt").code == 0
    assert cli("profile", "sync", save("p.yaml", text), "--dry-run").out.endswith("Would record 2 changes.\n")
    assert cli("profile", "sync", save("p.yaml", text)).out.splitlines() == [
        "risk_tolerance: (absent) -> 2",
        "prompt: (absent) -> 1.10",
        "Recorded 2 changes.",
    ]
    for same in (
        save("P.YML", text.replace("\n", "\r\n"), "utf-16"),
        save("p.json", '{"prompt": 1.10, "risk_tolerance": "2"}', "utf-8-sig"),
    ):
        assert cli("profile", "sync", same) == (0, "Nothing has changed.\n", "")
    policy = save("Workflow-Policy.MD", "## Gate\nTwo approvals.\n")
    assert [cli("profile", "sync", policy, "--json").json()["recorded"] for _ in range(2)] == [1, 0]
    packed = policy.with_name("workflow_policy.md.GZ")
    packed.write_bytes(gzip.compress(policy.read_bytes()))
    assert cli("profile", "sync", packed).out == "Nothing has changed.\n"
    assert api.read("/profiles")["profiles"][0]["changes"] == 3


def test_a_backfilling_sync_compares_with_the_profile_of_that_time(cli, api, story):
    backfill = ("profile", "sync", "-", "--time", "2026-03-01T12:00:00Z")
    assert cli(*backfill, input="risk_tolerance: 3").out.startswith("risk_tolerance: 2 -> 3\n")
    assert cli(*backfill, input="risk_tolerance: 3").out == "Nothing has changed.\n"
    assert not any(each["mismatch"] for each in api.read("/profiles/default/axes/risk_tolerance")["changes"])


def test_a_section_that_the_ledger_refuses_stops_no_other(cli):
    done = cli(
        "profile", "sync", "-", "--policy", "agent_feedback", input=f"## Long\n{'a' * 300_000}\n## B\nb"
    )
    assert (done.code, done.out.splitlines()[-1]) == (1, "Recorded 1 change.")
    assert "not recorded: agent_feedback, section Long" in done.err


def histories(cli, namespace):
    """Every trajectory, without what belongs to one chain's entries."""

    def changes(*command):
        found = cli("history", *command, "--namespace", namespace, "--json").json()["changes"]
        return [{key: each[key] for key in each.keys() - {"seq", "hash", "recordedtime"}} for each in found]

    axes = cli("history", "axis", "--list", "--namespace", namespace, "--json").json()["axes"]
    return [changes("axis", axis["name"]) for axis in axes], changes("policy", "workflow_policy")


def export_both(cli, folder):
    for kind in ("axis", "policy"):
        assert cli("export", "--format", "cp7", "--history", kind, "-o", folder / f"{kind}.jsonl").code == 0
    return [(folder / f"{kind}.jsonl").read_bytes().decode() for kind in ("axis", "policy")]


def test_the_samples_export_as_they_were_and_import_again(cli, api, namespace, samples, tmp_path):
    files = [samples / f"episteme/{name}_history.jsonl" for name in ("profile", "policy")]
    assert [each["added"] for each in cli("import", *files, "--json").json()["files"]] == [40, 8]
    expected = json.loads((samples / "episteme/expected.json").read_bytes())["policy_history.jsonl"]
    policies = api.read("/profiles/default/policies")["policies"]
    assert {each["file_name"]: each["changes"] for each in policies} == expected["per_file"]

    exported = export_both(cli, tmp_path)
    assert [len(verified(text)) for text in exported] == [40, 8]
    assert exported == [file.read_bytes().decode() for file in files]
    assert cli("import", tmp_path, "--namespace", f"{namespace}-b").code == 0
    assert histories(cli, f"{namespace}-b") == histories(cli, namespace)


def test_our_own_changes_verify_and_import_with_the_same_trajectories(cli, api, namespace, tmp_path):
    api.record(
        configured(own_axes=["top_k", "prompt"]),
        axis_changed(new_value="2", reason="Line\u2028ends\x85of every\u2029kind.\n"),
        axis_changed(old_value="0", new_value="1", recorder="ana") | {"time": "2020-01-01T09:00:00+09:00"},
        axis_changed(axis="top_k", evidence_refs=["r1"], imported={"format": "cp7"}),
        axis_changed(axis="prompt"),
        policy_changed(),
        policy_changed(new_content=None, old_content="Two approvals."),
        configured(own_axes=[]),
    )
    assert "namespace set own_axes=prompt,top_k`" in cli("export", "--format", "cp7").err
    exported = export_both(cli, tmp_path)
    assert [each["old_value"] for each in verified(exported[0])] == ["(absent)", "0", "(absent)", "(absent)"]
    assert [each["new_content"] for each in verified(exported[1])] == ["Two approvals.", ""]

    other = ("--namespace", f"{namespace}-b")
    refused = cli("import", tmp_path, *other)
    assert (refused.code, "needs 'prompt', 'top_k' among" in refused.out) == (1, True)
    cli("namespace", "set", "own_axes=prompt,top_k", *other)
    assert cli("import", tmp_path, *other, "--json").json()["added"] == 2
    assert histories(cli, other[1]) == histories(cli, namespace)
    assert cli("export", "--format", "cp7", *other).out == exported[0]


def test_a_history_that_begins_with_a_reset_comes_out_with_it_and_grows_at_its_end(cli, api, save):
    file = save("h.jsonl", history({"type": "chain_reset", "reason": "Edited."}, change(1), change(2)))
    assert cli("import", file, save("p.jsonl", history(policy_change(3))), "--json").json()["added"] == 3
    api.record(axis_changed() | {"time": "2020-01-01T00:00:00Z"})
    done = cli("export", "--format", "cp7")
    assert done.out.startswith(file.read_text())
    assert (len(verified(done.out)), "--history policy exports its 1 policy change" in done.err) == (4, True)


def test_the_sdk_records_and_reads_profiles(stack, namespace):
    with Ledger(namespace=namespace, nats_url=stack.nats_url, handle_sigterm=False) as ledger:
        ledger.change_axis("risk_tolerance", 2, reason=REASON, profile="p", time="2026-03-01T00:00:00Z")
        with ledger.run("Go", profile="p") as run:
            ledger.change_policy(
                "agent_feedback", "Tone", "Brief.", reason=REASON, profile="p", evidence_refs="r"
            )
        seen = ledger.get_profile(run=run.id)
        assert (seen.id, seen.seq, [axis.value for axis in seen.axes], seen.policies) == ("p", 1, ["2"], [])
        assert ledger.get_profile("p", at=datetime(2026, 2, 1, tzinfo=UTC)).axes == []
        (only,) = ledger.policy_history(profile="p")
        assert (only.diff, only.evidence_refs) == ("@@ -0,0 +1 @@\n+Brief.\n", ["r"])
        with pytest.raises(TypeError, match="'when'"):
            ledger.get_profile(when="now")


async def test_the_async_sdk_reads_alike(stack, namespace, story):
    async with AsyncLedger(namespace=namespace, nats_url=stack.nats_url, handle_sigterm=False) as ledger:
        assert (await ledger.get_profile()).axes[0].confidence == "elicited"
        assert await ledger.policy_history("workflow_policy", section="Other") == []
