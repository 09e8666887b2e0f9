"""Budgets that stick, and bounds that reach every run below, in this process and in others."""

import asyncio
from contextlib import suppress

import pytest

from attestream import BoundExceeded, received
from tests.client.reading import outcome, statuses

USAGE = {"input_tokens": 90, "output_tokens": 10}


def think(run, usage=USAGE, model="m"):
    with run.model(model) as call:
        call.usage = usage


def use(run, name="t", **options):
    with run.tool(name, **options):
        pass


def header(run):
    return run.headers["Attestream-Run"]


def priced(ledger, **prices):
    ledger.emit("namespace.configured", "settings/namespace", {"changes": {"prices": prices}})


def test_a_spent_budget_refuses_every_later_call_and_outlasts_a_finish(ledger):
    with ledger.run(max_tool_calls=0) as run:
        for call in (use, think, lambda run: run.step("tidied up"), lambda _: think(ledger.run())):
            with pytest.raises(BoundExceeded, match="max_tool_calls"):
                call(run)
        run.finish("Done anyway.")
    assert statuses(ledger, run) == [("t", "skipped"), ("m", "skipped"), ("tidied up", "completed")]
    assert outcome(ledger, run) == ("budget_exhausted", "partial")


@pytest.mark.parametrize(
    ("said", "ended"), [("completed", ("budget_exhausted", "partial")), ("error", ("error", "unresolved"))]
)
def test_a_stop_cannot_call_a_run_with_a_spent_budget_completed(ledger, said, ended):
    with ledger.run(max_tool_calls=0) as run:
        with pytest.raises(BoundExceeded):
            use(run)
        run.stop(said, "Done anyway.", claim="complete")
    assert outcome(ledger, run) == ended


def test_an_error_that_follows_a_swallowed_budget_ends_the_run_as_exhausted(ledger):
    with pytest.raises(RuntimeError), ledger.run(max_tool_calls=0) as run:
        with suppress(BoundExceeded):
            use(run)
        raise RuntimeError("out of turns")
    assert outcome(ledger, run)[0] == "budget_exhausted"


async def test_a_loop_that_swallows_the_budget_in_other_tasks_is_interrupted(async_ledger):
    turns = 0

    async def turn():
        with suppress(BoundExceeded):
            use(run)

    with pytest.raises(BoundExceeded):
        async with async_ledger.run(max_tool_calls=2) as run:
            while (turns := turns + 1) < 9:
                await asyncio.create_task(turn())
    assert (turns, (await async_ledger.get_run(run.id)).stop_reason) == (4, "budget_exhausted")


async def test_calls_that_began_together_are_not_interrupted(async_ledger):
    async def call():
        async with run.tool("t"):
            await asyncio.sleep(0)
        return "ran"

    async with async_ledger.run(max_tool_calls=2) as run:
        results = await asyncio.gather(*(call() for _ in range(5)), return_exceptions=True)
    assert [result == "ran" for result in results] == [True, True, False, False, False]


@pytest.mark.parametrize("budget", [{"max_tokens": 300}, {"max_cost_usd": 0.3}])
def test_tokens_and_dollars_count_over_the_tree(ledger, budget):
    priced(ledger, m={"input": 1000, "output": 1000})
    with ledger.run(**budget) as top:
        top.step("m", kind="model", model="m", usage=USAGE)
        with ledger.run(max_tokens=10**6) as first:
            think(first, {"prompt_tokens": 90, "completion_tokens": 10})
        with suppress(BoundExceeded), ledger.run() as second:
            think(second)
            use(second)
    assert statuses(ledger, second) == [("m", "completed"), ("t", "skipped")]
    reasons = [outcome(ledger, run)[0] for run in (top, first, second)]
    assert reasons == ["budget_exhausted", "completed", "budget_exhausted"]


def test_a_childs_own_budget_does_not_stop_its_parent(ledger):
    with ledger.run(max_tokens=1000) as top:
        with pytest.raises(BoundExceeded), ledger.run(max_tokens=50) as child:
            think(child)
            think(child)
        think(top)
    assert outcome(ledger, top)[0] == "completed"


def test_a_call_that_has_happened_is_recorded_before_the_budget_raises(ledger):
    with pytest.raises(BoundExceeded), ledger.run(max_tokens=100) as run:
        for _ in range(5):
            run.step("m", kind="model", usage=USAGE)
    record = ledger.get_run(run.id)
    assert (record.usage.input_tokens, record.flags) == (180, ("over_max_tokens",))


@pytest.mark.parametrize(
    ("budget", "usage", "why"),
    [({"max_cost_usd": 5}, USAGE, "no price is known for 'm'"), ({"max_tokens": 500}, None, "no usage")],
)
def test_what_cannot_be_counted_is_not_free(ledger, budget, usage, why):
    with pytest.raises(BoundExceeded, match=why), ledger.run(**budget) as run:
        think(run, usage)
        think(run, usage)
    assert outcome(ledger, run)[0] == "policy_stop"


def nested(ledger, parent, **bounds):
    return ledger.run(parent=parent, **bounds)


def by_header(ledger, parent, **bounds):
    with received(header(parent)):
        return ledger.run(**bounds)


def by_bare_header(ledger, parent, **bounds):
    with received(header(parent).partition(";bounds")[0]):
        return ledger.run(**bounds)


def continued(ledger, parent, **bounds):
    (child := ledger.run(parent=parent)).stop("awaiting_input")
    return ledger.continue_run(child, **bounds)


def attached(ledger, parent, **bounds):
    return ledger.attach(ledger.run(parent=parent, **bounds).id)


@pytest.mark.parametrize("below", [nested, by_header, by_bare_header, continued, attached])
def test_bounds_pass_down_and_can_only_be_narrowed(ledger, below):
    top = ledger.run(allow_tools=["a", "b"], block_models=["big"], read_only=True, max_tokens=150)
    think(top)
    middle = below(ledger, top)
    low = below(ledger, middle, allow_tools=["a", "c"], block_models=[], read_only=False)
    use(low, "a")
    for forbidden in (lambda: use(low, "b"), lambda: use(low, "c"), lambda: use(low, "a", mutates=True)):
        with pytest.raises(BoundExceeded):
            forbidden()
    with pytest.raises(BoundExceeded, match="is blocked"):
        think(low, model="big")
    think(low)
    with pytest.raises(BoundExceeded, match="max_tokens"):
        think(low)


def test_bounds_too_long_for_a_header_are_asked_of_the_ledger(ledger):
    top = ledger.run(block_tools=[f"tool{number}" for number in range(2000)])
    assert len(header(top)) < 100
    with pytest.raises(BoundExceeded):
        use(by_header(ledger, top), "tool7")


def test_the_header_holds_a_child_without_the_ledger(connect, relay):
    top = connect().run(block_tools=["rm"], max_tokens=150)
    think(top)
    relay.cut()
    child = by_header(connect(nats_url=relay.url), top)
    with pytest.raises(BoundExceeded, match="is blocked"):
        use(child, "rm")
    think(child)
    with pytest.raises(BoundExceeded, match="max_tokens"):
        think(child)


@pytest.mark.parametrize("name_of", [header, lambda run: run.id])
def test_a_dollar_budget_holds_across_processes(connect, script, name_of):
    ledger, a_quarter = connect(), {"input_tokens": 100_000}
    with pytest.raises(BoundExceeded, match="max_cost_usd"), ledger.run(max_cost_usd=0.6) as run:
        think(run, a_quarter, "gpt-4o")
        assert ledger.flush()
        child = script(f"""
            with Ledger().run(parent={name_of(run)!r}) as run:
                while True:
                    with run.model("gpt-4o") as call:
                        call.usage = {a_quarter}
        """)
        assert "0.75 of a max_cost_usd of 0.6 is spent" in child.communicate(timeout=60)[1]
        think(run, a_quarter, "gpt-4o")
    record = ledger.get_run(run.id)
    assert (record.tree_usage.cost_usd, record.flags) == (0.75, ("over_max_cost",))
    assert [each.stop_reason for each in ledger.runs()] == ["budget_exhausted"] * 2


@pytest.mark.parametrize("real", [False, True])
def test_a_tree_that_overspends_together_is_flagged_and_a_continuation_begins_again(ledger, connect, real):
    ledger = connect() if real else ledger
    with ledger.run(max_tokens=150) as first:
        think(first)
    with ledger.continue_run(first) as second:
        for _ in range(2):
            think(ledger.run())
    assert [ledger.get_run(run.id).flags for run in (first, second)] == [(), ("over_max_tokens",)]
    assert [run.flags for run in ledger.runs()] == [(), (), ("over_max_tokens",), ()]


def test_a_run_with_a_reused_id_does_not_spend_the_earlier_runs_tokens(connect):
    ledger = connect()
    for _ in range(2):
        with ledger.run(id="nightly", max_tokens=200) as run:
            think(run)
            think(run)
    assert [run.stop_reason for run in ledger.runs()] == ["completed"] * 2
