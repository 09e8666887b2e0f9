import json
import re
import tracemalloc

import pytest

from attestream_services.formats import diff
from tests.support import REPOSITORY, spans
from tests.support.docs import code_block
from tests.support.history import axis_changed, event, spawned_by, started, step, stopped


def weather(run, city="Oslo", call_id="c1", **contract):
    asked = {
        "id": call_id,
        "type": "function",
        "function": {"name": "weather", "arguments": f'{{"city":"{city}"}}'},
    }
    reply = {"id": f"chat-{run}", "choices": [{"message": {"role": "assistant", "tool_calls": [asked]}}]}
    request = {"messages": [{"role": "user", "content": "Weather?"}], "temperature": contract.pop("heat", 0)}
    usage = {"input_tokens": 100, "output_tokens": len(city), "cost_usd": len(city) / 100}
    return [
        started(run, input="Weather?", **contract),
        step(run, "large", kind="model", input=request, output=reply, usage=usage),
        step(run, "weather", kind="tool", input={"city": city}, output={"c": 4, "at": run}),
        stopped(run, result=f"4 in {city}"),
    ]


def tools(run, *names, **fields):
    return [started(run), *(step(run, name, kind="tool", **fields) for name in names), stopped(run)]


def changes(found):
    return [(row["change"], (row["a"] or row["b"])["name"]) for row in found["rows"]]


def test_a_providers_ids_and_the_contract_are_not_behaviour(api, cli):
    api.record(*weather("a"), *weather("b", call_id="c2", budget={"max_steps": 9}))
    assert cli("diff", "a", "b").code == 1
    shown = cli("diff", "a", "b", "--ignore", "at")
    assert (shown.code, shown.out.splitlines()[0]) == (0, "The runs behaved the same.")
    assert 'budget: (absent) -> {"max_steps":9}' in shown.out


def test_the_route_gives_the_first_divergence_and_every_change(api, cli):
    api.record(axis_changed(new_value="3"), *weather("a", profile="default"))
    api.record(axis_changed(new_value="5"), *weather("b", "Bergen", profile="default", heat=1))
    found = api.read("/runs/a/diff/b", ignore="output.at")
    assert found["verdict"] == "different"
    assert [tuple(each.values()) for each in found["first_divergence"]["differences"]] == [
        ("input.temperature", "0", "1"),
        ("output[0].tool_calls[0].arguments.city", '"Oslo"', '"Bergen"'),
    ]
    assert changes(found) == [("changed", "large"), ("changed", "weather")]
    assert found["axes"] == [{"path": "risk_tolerance", "before": '"3"', "after": '"5"'}]
    assert [each["path"] for each in found["outcome"]] == ["result"]
    assert (found["change"]["output_tokens"], found["change"]["cost_usd"]) == (2, 0.02)
    assert cli("diff", "a", "b", "--ignore", "output.at", "--json").json() == found


def test_steps_are_lined_up_around_an_insertion_and_come_in_pages(api):
    api.record(*tools("a", "plan", "read", "write"), *tools("b", "plan", "search", "read"))
    first = api.read("/runs/a/diff/b", limit=3)
    assert changes(first) == [("same", "plan"), ("added", "search"), ("same", "read")]
    assert changes(api.read("/runs/a/diff/b", cursor=first["next"])) == [("removed", "write")]
    assert api.get("/runs/a/diff/b", cursor="x").status_code == 400


def test_order_counts_unless_the_calls_were_parallel(api, cli):
    api.record(*tools("a", "x", "y"), *tools("b", "y", "x"))
    api.record(*tools("c", "x", "y", tool_call_id="1"), *tools("d", "y", "x", tool_call_id="2"))
    for run, names in (("e", "xy"), ("f", "yx")):
        api.record(started(run))
        for status in ("attempted", "completed"):
            api.record(*(step(run, name, kind="tool", step_id=name, status=status) for name in names))
        api.record(stopped(run))
    assert [cli("diff", *pair).code for pair in ("ab", "cd", "ef")] == [1, 0, 0]


def test_spawned_runs_are_compared_too(api):
    for run, said in (("a", "yes"), ("b", "no")):
        child = f"{run}-child"
        api.record(started(run), started(child, role="judge", parent=spawned_by(run)))
        api.record(
            step(child, "decide", output=said, usage={"input_tokens": len(said)}),
            stopped(child),
            stopped(run),
        )
    found = api.read("/runs/a/diff/b")
    assert changes(found) == [("same", "judge"), ("changed", "decide")]
    assert (found["first_divergence"]["b"]["run"], found["change"]["input_tokens"]) == ("b-child", -1)


def test_a_spawned_runs_continuation_is_compared_and_the_runs_own_is_not(api):
    def continuation(parent, said):
        run = f"{parent}-next"
        link = {"run": parent, "relation": "continues"}
        return started(run, parent=link), step(run, "decide", output=said), stopped(run)

    for run, said in (("a", "yes"), ("b", "no")):
        child = f"{run}-child"
        api.record(started(run), started(child, parent=spawned_by(run)), stopped(child, "awaiting_input"))
        api.record(*continuation(child, said), stopped(run), *continuation(run, said))
    found = api.read("/runs/a/diff/b", changes_only=True)
    assert [row["b"]["run"] for row in found["rows"]] == ["b-child-next"]


HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("request_with", "path"),
    [
        (lambda x: {"model": "m", "input": "Hello", "temperature": x}, "input.temperature"),
        (lambda x: {"model": "m", "prompt": "Hello", "context": x}, "input.context"),
        (lambda x: {"messages": HELLO, "input": x}, "input.input"),
        (lambda x: {"messages": HELLO, "system": "Be brief.", "instructions": x}, "input.instructions"),
        (lambda x: {"kwargs": {"messages": HELLO, "seed": x}}, "input.kwargs.seed"),
        (lambda x: {"input": HELLO, "previous_response_id": x, "top_p": x}, "input.top_p"),
    ],
)
def test_no_part_of_a_request_is_lost_in_reading_its_messages(api, request_with, path):
    for run in "ab":
        api.record(started(run), step(run, kind="model", input=request_with(run)), stopped(run))
    found = api.read("/runs/a/diff/b")
    assert [each["path"] for each in found["first_divergence"]["differences"]] == [path]
    assert found["change"]["input_tokens"] is None


def test_the_settings_of_a_model_call_count_in_runs_made_from_spans(api):
    for agent, heat in ((1, 0), (3, 1)):
        call = spans.chat(agent + 1, agent, attributes={"gen_ai.request.temperature": heat}, name="chat")
        api.record(*spans.events(spans.agent(agent), call))
    found = api.read(f"/runs/{spans.run_id(1)}/diff/{spans.run_id(3)}")
    (difference,) = found["first_divergence"]["differences"]
    assert difference["path"] == 'settings["gen_ai.request.temperature"]'


def test_the_spelling_of_a_number_is_no_difference(api):
    api.record(*tools("a", "add", output=1), *tools("b", "add", output=1.0))
    assert api.read("/runs/a/diff/b")["verdict"] == "same"


def test_the_runs_are_held_at_about_their_stored_size(api, cli):
    rows = [{"id": number} for number in range(1000)]
    for run in "ab":
        api.record(*tools(run, *["read"] * 100, output=rows))
    assert cli("diff", "a", "b").code == 0  # and all is imported
    tracemalloc.start()
    try:
        cli("diff", "a", "b")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 5 * 200 * len(json.dumps(rows))


def test_a_field_too_large_for_a_view_is_compared(api):
    api.record(*tools("a", "read", output="x" * 1_100_000), *tools("b", "read", output="x" * 1_100_000 + "y"))
    (found,) = api.read("/runs/a/diff/b")["first_divergence"]["differences"]
    assert found["after"].endswith('xy"')


@pytest.mark.parametrize("gap", ["erased", "has not stopped", "dropped 2 events", "too long"])
def test_what_could_not_be_compared_is_never_called_the_same(api, cli, monkeypatch, gap):
    for run in "ab":
        *events, stop = tools(run, "x", "y", "z", input="secret")
        api.record(*events, *[event("run.gap", f"run/{run}", {"count": 2})] * (gap == "dropped 2 events"))
        if gap != "has not stopped":
            api.record(stop)
    if gap == "erased":
        assert cli("erase", "a", "--reason", "Asked to.", "--yes").code == 0
    monkeypatch.setattr(diff, "MAX_COMPARED_STEPS", 2 if gap == "too long" else 3)
    shown = cli("diff", "a", "b", "--json")
    assert (shown.code, shown.json()["verdict"]) == (1, "unknown")
    assert gap in shown.json()["gaps"][0]


def test_a_run_that_does_not_exist_is_trouble_and_no_difference(api, cli):
    api.record(*tools("a", "\x1b[31m"), *tools("b"))
    shown = cli("diff", "a", "absent")
    assert (shown.code, "absent" in shown.err) == (2, True)
    assert "\x1b" not in cli("diff", "a", "b").out


def test_the_manuals_example_prints_what_it_shows(cli, monkeypatch):
    monkeypatch.chdir(REPOSITORY)
    shown = code_block("docs/diff.md", "console")
    commands = re.findall(r"^\$ attestream (.*)", shown, re.MULTILINE)
    assert "".join(f"$ attestream {each}\n{cli(*each.split()).out}" for each in commands) == shown
