from attestream_contracts.api.queries import GetTrajectory, ListAxisRuns
from tests.support.history import axis_changed, spawned_by, started, step, stopped

AXIS = {"profile": "default", "axis": "risk_tolerance", "after": "latest"}


async def standings(services):
    (change,) = (await services.client.ask("default", GetTrajectory(**AXIS))).changes
    return change.runs.standings


async def test_an_axis_counts_a_run_that_overspent_with_its_children_as_out_of_bounds(services):
    await services.start("ledger", "axes", "lineage")
    await services.record(axis_changed(), started("lead", profile="default", budget={"max_tokens": 15}))
    await services.record(step("lead"), *(started(child, parent=spawned_by("lead")) for child in "ab"))
    await services.record(stopped("lead", claim="complete"))
    assert await standings(services) == {"completed": 1}
    await services.record(*(step(child, usage={"input_tokens": 10}) for child in "ab"))
    assert await standings(services) == {"out_of_bounds": 1}
    (run,) = (await services.client.ask("default", ListAxisRuns(**AXIS))).runs
    assert run.flags == ("over_max_tokens",)


async def test_without_such_a_budget_an_axis_needs_no_other_projector(services):
    await services.start("ledger", "axes")
    await services.record(axis_changed(), started("r", profile="default", budget={"max_steps": 3}))
    assert await standings(services) == {"running": 1}
