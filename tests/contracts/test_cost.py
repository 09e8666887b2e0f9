import json
import random
from itertools import permutations

import pytest

from attestream_contracts.api.queries import GetRun, GetStats, ListRuns
from attestream_contracts.log.data import Rates, Tier
from attestream_contracts.runs.cost import cost_in_words, cost_of
from attestream_contracts.runs.events import Usage
from attestream_contracts.runs.views import UsageTotals
from attestream_projections.runs.lineage import LineageProjection
from tests.projections.folding import folded
from tests.support.history import History, configured, spawned_by, started, step
from tests.support.spans import agent, chat, events, run_id

PRICED = configured(
    prices={"own": {"input": 2, "output": 10, "cached": 1}, "free": {"input": 0, "output": 0}}
)
MILLION = {"input_tokens": 1_000_000}


def call(run="r", model="own", **data):
    return step(run, "chat", kind="model", model=model, **data)


def spent(*events):
    usage = History(PRICED, started("r"), *events).run("r").usage
    return usage.cost_usd, usage.unpriced_calls


def test_each_part_costs_its_own_rate_and_a_tier_holds_for_the_whole_call():
    rates = Rates(2e6, 10e6, cached=1e6, cache_write=3e6, call=0.5, tiers=(Tier(4e6, 20e6, above=100),))
    assert cost_of(Usage(100, 7, 60, 5, cache_write_tokens=30), rates) == 0.5 + 20 + 60 + 90 + 70
    assert cost_of(Usage(101, 7, 60), rates) == 404 + 140


def test_a_reported_cost_is_kept_and_a_call_with_no_price_is_never_free():
    assert spent(call(usage=MILLION)) == (2, 0)
    assert spent(call(usage=MILLION | {"cost_usd": 0.25})) == (0.25, 0)
    assert spent(call(usage=MILLION | {"cost_usd": 0}), call(model="free", usage=MILLION)) == (0, 0)
    assert spent(call(model="other", usage=MILLION), call(), step("r", usage=MILLION)) == (0, 3)
    assert spent(call(status="skipped"), call(status="planned"), step("r", kind="tool")) == (0, 0)


def test_an_update_prices_its_step_once_and_with_what_it_knows_by_then():
    begun, ended = call(step_id="s", status="attempted"), step("r", step_id="s", usage=MILLION)
    assert spent(begun) == (0, 1)
    assert spent(begun, ended, ended, step("r", step_id="s", output="late")) == (2, 0)
    history = History(PRICED, started("r"), begun, ended)
    assert json.loads(bytes(history.steps("r")[0]["usage"])) == MILLION | {
        "cost_usd": 2,
        "priced_by": "namespace",
    }
    history.add(step("r", step_id="s", model="other"))
    assert history.run("r").usage == UsageTotals(1_000_000, unpriced_calls=1)
    assert json.loads(bytes(history.steps("r")[0]["usage"])) == MILLION


def test_the_price_is_stored_with_the_call_and_a_later_setting_leaves_it():
    history = History(PRICED, started("r"), call(usage=MILLION), configured(prices={}), call(usage=MILLION))
    assert json.loads(history.lines[2])["data"]["$ledger"]["price"] == {"cost_usd": 2, "by": "namespace"}
    with folded(LineageProjection, history.commits) as store:
        [tally] = store.answer("default", GetStats(by=("model",))).tallies
    assert (tally.model, tally.usage.cost_usd, tally.usage.unpriced_calls) == ("own", 2, 1)


def test_the_ledger_counts_a_providers_own_shape():
    sent = {"input_tokens": 700_000, "cache_read_input_tokens": 300_000, "output_tokens": 100_000}
    history = History(PRICED, started("r"), call(usage=sent))
    assert history.run("r").usage == UsageTotals(1_000_000, 100_000, 300_000, 0, 1.4 + 0.3 + 1)


@pytest.mark.parametrize(
    "rates", [{"input": 1}, {"input": -1, "output": 1}, {"input": 1, "output": 1, "cache": 0}]
)
def test_a_price_that_would_be_misread_is_refused(rates):
    assert History().refusal(configured(prices={"m": rates})).code == "invalid_data"


@pytest.mark.parametrize(
    ("usage", "words"),
    [
        (UsageTotals(), None),
        (UsageTotals(5), "0"),
        (UsageTotals(5, unpriced_calls=1), "unknown: 1 unpriced call"),
        (UsageTotals(5, cost_usd=0.000021, unpriced_calls=2), "0.000021 + 2 unpriced calls"),
    ],
)
def test_only_a_free_call_reads_as_free(usage, words):
    assert cost_in_words(usage) == words


@pytest.mark.parametrize("seed", range(3))
def test_tree_usage_sums_a_run_and_all_below_it_in_any_order_of_arrival(seed):
    chance = random.Random(seed)
    parents = {f"r{n}": f"r{chance.randrange(n)}" if n else None for n in range(25)}
    history, right = History(PRICED), {run: [0, 0] for run in parents}
    for run in chance.sample(sorted(parents), len(parents)):
        tokens, model = chance.randrange(1, 99), chance.choice(["own", "other"])
        history.add(started(run, parent=parents[run] and spawned_by(parents[run])))
        history.add(call(run, model, usage={"input_tokens": tokens}))
        while run:
            right[run] = [right[run][0] + tokens, right[run][1] + (model == "other")]
            run = parents[run]
    with folded(LineageProjection, history.commits) as store:
        listed = {run.id: run.tree_usage for run in store.answer("default", ListRuns(limit=99)).runs}
        assert {run: [usage.input_tokens, usage.unpriced_calls] for run, usage in listed.items()} == right
        for run, usage in listed.items():
            assert store.answer("default", GetRun(run=run)).tree_usage == history.run(run).tree_usage == usage


def test_a_line_of_runs_deeper_than_the_stack_is_summed():
    history = History(started("r0"))
    for n in range(1, 1100):
        history.add(started(f"r{n}", parent=spawned_by(f"r{n - 1}")))
    history.add(call("r1099", usage=MILLION))
    with folded(LineageProjection, history.commits) as store:
        assert store.answer("default", GetRun(run="r0")).tree_usage.input_tokens == 1_000_000


def test_a_call_that_several_spans_show_costs_once_and_a_reported_cost_comes_first():
    def total(*spans):
        totals = set()
        for order in permutations(events(agent(1), *spans)):
            with folded(LineageProjection, []) as store:
                for commit in History(PRICED, *order).commits:
                    store.fold([commit])
                usage = store.answer("default", GetRun(run=run_id(1))).tree_usage
            totals.add((usage.input_tokens, usage.cost_usd, usage.unpriced_calls))
        return totals

    own = {"gen_ai.request.model": "deployment", "gen_ai.response.model": "own", "gen_ai.response.id": "r"}
    reported = own | {"gen_ai.usage.cost": 0.5}
    assert total(chat(2, 1, 10**6, own), chat(3, 2, 10**6, own)) == {(10**6, 2, 0)}
    assert total(chat(2, 1, 10**6, {"llm.cost.total": 0.5}), chat(3, 2, 10**6, own)) == {(10**6, 0.5, 0)}
    assert total(chat(2, 1, 10**6, own), chat(3, 1, 10**6, reported)) == {(10**6, 0.5, 0)}
    assert total(chat(2, 1, 10**6, reported), chat(3, 1, 10**6, own)) == {(10**6, 0.5, 0)}
    assert total(chat(2, 1, 10**6, own), chat(3, 1, 10**6)) == {(2 * 10**6, 2, 1)}
