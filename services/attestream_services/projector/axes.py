"""The runs under an axis. Only lineage knows what the runs below them have spent."""

from functools import partial

from attestream.transport.client import Client
from attestream.transport.reading import collect
from attestream_contracts.api.queries import GetTrajectory, ListAxisRuns, ListRuns
from attestream_contracts.runs.bounds import TREE_BREACHES
from attestream_projections.profiles import state, tables
from attestream_projections.store import Store
from attestream_services.runtime.feed import Feed

RUNS_UNDER_AN_AXIS = (GetTrajectory, ListAxisRuns)


async def read_runs_under_axis(
    store: Store, feed: Feed, client: Client, namespace: str, query: GetTrajectory | ListAxisRuns
) -> object:
    """Lineage is asked only about a profile with a run that has such a budget."""
    await feed.wait_for(query.after)
    with feed.reading():
        has_budgets = tables.has_tree_budgets(store.db, namespace, query.profile)
    overspent: state.Overspent = {}
    if has_budgets:
        overspent = await _overspent(client, namespace, query.profile, query.after)
        await feed.wait_for(query.after)  # a rebuild may have begun meanwhile
    with feed.reading():
        if isinstance(query, GetTrajectory):
            return state.get_trajectory(store.db, namespace, query, overspent)
        return state.list_axis_runs(store.db, namespace, query, overspent)


async def _overspent(client: Client, namespace: str, profile: str, after: str | None) -> state.Overspent:
    asked = ListRuns(profile=profile, flag=TREE_BREACHES, after=after)
    return {run.id: run.flags for run in await collect(partial(client.ask, namespace), asked, "runs")}
