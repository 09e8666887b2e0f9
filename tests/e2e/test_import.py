"""`attestream import`, as a user runs it."""

import json
import subprocess

import pytest

from tests.support import tiinex
from tests.support.episteme import change, history
from tests.support.stack import ATTESTREAM


@pytest.fixture
def take(stack, namespace):
    def run(*arguments, into=namespace, code=0):
        done = stack.cli("import", *arguments, "--namespace", into, "--json")
        assert done.returncode == code, done.stderr
        return json.loads(done.stdout)

    return run


@pytest.fixture
def get(stack, namespace):
    def read(route, of=namespace):
        return stack.http.get(f"/api/v1/{of}/{route}", params={"after": "latest"}).raise_for_status()

    return read


def expected_of(samples, tool):
    return json.loads((samples / tool / "expected.json").read_bytes())


def by_file(runs):
    names = {run["id"]: run["labels"]["source_file"] for run in runs}
    return {
        names[run["id"]]: (
            run["stop_reason"],
            run["completion_claim"],
            run["trace_status"],
            names.get(run["parent"]),
        )
        for run in runs
    }


def transfer_test(samples):
    return {
        path.partition("/")[2]: tuple(
            facts[key] for key in ("stopReason", "completionClaim", "traceStatus", "parentFileName")
        )
        for path, facts in expected_of(samples, "tiinex")["files"].items()
        if path.startswith("transfer-test/")
    }


def test_the_transfer_test_is_one_tree_and_our_files_import_again(stack, namespace, samples, take, get):
    assert take(samples / "tiinex/transfer-test")["imported"] == 11
    runs = get("runs").json()["runs"]
    assert by_file(runs) == transfer_test(samples)
    tree = get(f"runs/{runs[0]['id']}/lineage").json()
    assert (len(tree["nodes"]), tree["depth"]) == (11, 8)

    get(f"runs/{runs[0]['id']}/trace")  # waits for the traces projector
    folder = stack.home / "traces" / namespace / "transfer-test"
    assert len([tiinex.accept_file(file) for file in folder.iterdir()]) == 11
    assert take(samples / "tiinex/transfer-test", folder)["unchanged"] == 22
    take(folder, into=f"{namespace}-again")
    assert by_file(get("runs", of=f"{namespace}-again").json()["runs"]) == transfer_test(samples)


def test_the_transfer_test_is_one_tree_when_each_file_comes_alone(samples, take, get, tmp_path):
    for number, file in enumerate(sorted((samples / "tiinex/transfer-test").iterdir())):
        alone = tmp_path / str(number) / file.name
        alone.parent.mkdir()
        alone.write_bytes(file.read_bytes())
        take(alone)
    assert by_file(get("runs").json()["runs"]) == transfer_test(samples)


def test_the_other_samples_are_runs_and_notes(samples, take, get):
    report = take(samples / "tiinex/other")
    assert (report["imported"], report["skipped"]) == (3, 2)
    runs = get("runs").json()["runs"]
    assert {run["label"]: (run["completion_claim"], run["step_count"], run["flags"]) for run in runs} == {
        "02": ("unresolved", 2, []),
        "04": ("partial", 7, ["claim_lowered"]),
        "05-05": ("partial", 5, ["parent_absent"]),
    }


def test_the_profile_history_gives_40_changes_over_16_axes(samples, take, get):
    expected = expected_of(samples, "episteme")["profile_history.jsonl"]
    assert take(samples / "episteme/profile_history.jsonl")["added"] == 40
    axes = get("profiles/default/axes").json()["axes"]
    assert {axis["name"]: axis["changes"] for axis in axes} == expected["per_axis"]
    last = {axis["name"]: get(f"profiles/default/axes/{axis['name']}").json()["changes"][-1] for axis in axes}
    assert {name: change["new_value"] for name, change in last.items()} == expected["last_new_value"]
    values = expected["last_new_value"] | {"risk_tolerance": "2", "feedback_mode": "written-async"}
    assert {axis["name"]: axis["value"] for axis in axes} == values
    assert take(samples / "episteme/profile_history.jsonl", samples / "episteme/edge")["added"] == 1


def test_each_broken_history_is_refused_at_its_line(samples, take, get):
    expected = expected_of(samples, "episteme")
    report = take(samples / "episteme/broken", code=1)
    assert report["failed"] == 4
    for file in report["files"]:
        facts, (problem,) = expected[file["path"].partition("episteme/")[2]], file["problems"]
        assert (problem["index"], problem["check"]) == (facts["break_index"], facts["failed_check"])
        assert problem["line"] == facts["break_index"] + 1
    assert get("profiles").json()["profiles"] == []


def test_the_reason_cases_hold(samples, take, tmp_path):
    cases = expected_of(samples, "episteme")["reason_cases"]
    file = tmp_path / "history.jsonl"
    file.write_bytes(history(*(change(1, reason=case["reason"]) for case in cases)).encode())
    refused = {problem["line"]: problem["check"] for problem in take(file, code=1)["files"][0]["problems"]}
    verdicts = {None: "ok", "lazy_reason": "lazy", "reason_too_short": "too_short"}
    assert [verdicts[refused.get(n)] for n in range(1, len(cases) + 1)] == [case["verdict"] for case in cases]


def test_the_good_prefix_is_imported_only_when_asked_for(take, get, tmp_path):
    file = tmp_path / "history.jsonl"
    file.write_text(history(change(1), change(2), change(3))[:-30])
    assert take(file, code=1)["added"] == 0
    assert take(file, "--good-prefix", "--profile", "ann", code=1)["added"] == 2
    assert get("profiles/ann/axes").json()["axes"][0]["value"] == "2"


def test_a_bad_file_stops_no_other_and_the_summary_says_so(stack, namespace, tmp_path):
    (tmp_path / "empty").mkdir()
    for name, text in {
        "01-cut.trace.md": tiinex.upstream_file("01-cut.trace.md")[:-50],
        "02-good.trace.md": tiinex.upstream_file("02-good.trace.md"),
        "03-note.trace.md": "# A topic\n",
        "events.jsonl": '{"type": "run.started"}\n',
        "README.md": "# Not looked at\n",
        "table.csv": "a,b\n",
    }.items():
        (tmp_path / name).write_bytes(text.encode())
    named = (tmp_path / name for name in ("table.csv", "gone", "empty"))
    done = stack.cli("import", tmp_path, *named, "--namespace", namespace)
    assert done.returncode == 1
    assert done.stdout.splitlines()[-1] == "7 files: 1 imported, 2 skipped, 4 failed. Added 3 events."
    causes = ("no JSON object", "its format is none of", "cannot be read", "the folder holds no")
    assert all(cause in line for cause, line in zip(causes, done.stderr.splitlines(), strict=True))


@pytest.mark.parametrize(("arguments", "code"), [((), 2), (("h", "--profile", ""), 2), (("h",), 3)])
def test_wrong_usage_exits_2_and_no_ledger_exits_3(tmp_path, arguments, code):
    (tmp_path / "h").write_text(history(change(1)))
    done = subprocess.run([*ATTESTREAM, "import", *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (code, 1)
