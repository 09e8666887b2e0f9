import pytest

from attestream_services.formats.surfaces import FROM_THE_TRACE, SURFACES
from tests.support.history import cancel_requested, started, step, stopped


@pytest.fixture
def runs(api):
    reads = [
        step("b", "read_file", kind="tool", input={"path": f"f{n % 2}"}, elapsed_ms=2) for n in range(11)
    ]
    api.record(
        started("a", input="why?", task="find out", role="analyst", model="large", budget={"max_steps": 50}),
        stopped("a", "awaiting_input", summary="Need access."),
        started("b", input="go on", role="writer\x1b[31m", parent={"run": "a"}),
        *reads,
        step("b", "deploy", kind="tool", status="failed", output="403"),
        step("b", "think", kind="model", model="small", usage={"input_tokens": 1200}),
        cancel_requested("b", by="ops"),
        stopped("b", "user_cancelled", missing=["the report"]),
    )


def surface(cli, name, *flags, run="b"):
    return cli("view", run, "--surface", name, "--json", *flags).json()


def test_every_surface_prints_and_keeps_escapes_as_text(cli, runs):
    for name in (*SURFACES, *FROM_THE_TRACE):
        shown = cli("view", "b", "--surface", name)
        assert (shown.code, shown.err) == (0, "")
        assert shown.out.strip()
        assert "\x1b" not in shown.out
    assert cli("view", "b", "--surface", "evidence-basis").code == 2


def test_a_list_shows_its_last_items_unless_an_offset_is_given(cli, runs):
    def numbers(*flags):
        return [item["number"] for item in surface(cli, "tool-ledger", *flags)["items"]]

    assert numbers() == [5, 6, 7, 8, 9, 10, 11, 12]
    assert numbers("--max-items", 2) == [11, 12]
    assert numbers("--offset", 1, "--max-items", 2) == [2, 3]
    assert numbers("--offset", 99) == []
    assert "Items 5 to 12 of 12" in cli("view", "b", "--surface", "tool-ledger").out


def test_the_surfaces_hold_what_was_recorded(cli, runs):
    assert surface(cli, "file-summary")["items"] == [{"file": "f0", "reads": 6}, {"file": "f1", "reads": 5}]
    assert [
        (each["tool"], each["calls"], each["elapsed_ms"]) for each in surface(cli, "tool-summary")["items"]
    ] == [
        ("read_file", 11, 22),
        ("deploy", 1, 0),
    ]
    origins = {each["field"]: each["origin"] for each in surface(cli, "request-contract")["items"]}
    assert (origins["input"], origins["task"], origins["role"]) == ("explicit", "inherited", "overridden")
    assert surface(cli, "conversation-brief")["parents_answer"] == "Need access."
    history = [each["event"] for each in surface(cli, "status-history")["items"]]
    assert history == ["run.started", "run.cancel_requested", "run.stopped"]
    assert surface(cli, "timeline")["total"] == 16
    assert surface(cli, "outcome")["items"][0]["missing"] == "the report"
    assert surface(cli, "carry-handoff")["items"][0]["stop_reason"] == "awaiting_input"
    assert [each["id"] for each in surface(cli, "lineage", run="a")["items"]] == ["b"]
    assert surface(cli, "state-json")["result"]["stopReason"] == "user_cancelled"


def test_stats_roles_and_models(api, cli, runs):
    assert cli("stats", "--json").json()["total"]["outcomes"] == {"awaiting_input": 1, "user_cancelled": 1}
    assert cli("stats", "--by", "role", "--json").json() == api.read("/stats", by="role")
    assert "1,200" in cli("stats").out
    assert [each["model"] for each in cli("models", "--json").json()["models"]] == ["large", "small"]
    assert "writer\\x1b[31m" in cli("roles").out


def test_continue_shows_what_was_inherited_and_leaves_the_parent_alone(api, cli, runs):
    before = api.get("/chains/run/a").content, api.get("/runs/a/trace", after="latest").content

    shown = cli("continue", "a", "once more", "--run", "c", "--model", "small")

    rows = {line.split()[0]: line.split()[1:] for line in shown.out.splitlines()}
    assert (rows["model"], rows["role"]) == (["overridden", "small"], ["inherited", "analyst"])
    assert "awaiting_input" in rows["continues"]
    assert api.read("/runs/c")["state"] == "running"
    assert (api.get("/chains/run/a").content, api.get("/runs/a/trace", after="latest").content) == before
    assert "only a run that has stopped" in cli("continue", "c").err
    assert cli("continue", "nobody").code == 1


def test_a_request_after_the_stop_is_kept_and_changes_nothing(api, cli, runs):
    assert "had already stopped as awaiting_input" in cli("cancel", "a").out
    run = api.read("/runs/a")
    assert (run["stop_reason"], run["cancel"]["via"]) == ("awaiting_input", "cli")
    assert "no run 'nobody'" in cli("cancel", "nobody").err


def test_each_change_of_a_namespace_is_an_entry(api, cli):
    assert cli("namespace", "show", "--json").json()["blocked_models"] is None
    assert cli("namespace", "set", "blocked_models=a, b").code == 0
    after = cli("namespace", "set", "--block-model", "c", "--unblock-model", "a", "--json").json()
    assert after["blocked_models"] == ["b", "c"]
    assert api.get("/chains/settings/namespace").content.count(b"\n") == 2
    assert api.record(started("r", model="c"))[0]["flags"] == ["model_blocked"]


@pytest.mark.parametrize("arguments", [(), ("colour=red",), ("blocked_models",), ("blocked_models=[1]",)])
def test_a_wrong_setting_is_wrong_usage(cli, arguments):
    assert cli("namespace", "set", *arguments).code == 2


def test_a_step_with_no_run_says_how_to_name_one(cli):
    outcome = cli("step", "look")
    assert (outcome.code, "--run" in outcome.err) == (2, True)
