"""The axes projection: each profile's changes in the order of their times, and the runs under them."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from attestream_contracts.api import queries
from attestream_contracts.log.data import Erased
from attestream_contracts.log.entry import Record
from attestream_contracts.log.subjects import ChainName
from attestream_projections.profiles import state, tables
from attestream_projections.projection import Projection

_FOLDS = {"profile": tables.fold_changes, "run": tables.fold_run, "settings": tables.fold_settings}


class AxesProjection(Projection):
    name = "axes"
    layout = 6
    kinds = frozenset(_FOLDS)
    schema = tables.SCHEMA
    answerers = {
        queries.ListProfiles: state.list_profiles,
        queries.GetProfile: state.get_profile,
        queries.ListAxes: state.list_axes,
        queries.GetTrajectory: state.get_trajectory,
        queries.ListAxisRuns: state.list_axis_runs,
        queries.ListPolicies: state.list_policies,
        queries.GetPolicyHistory: state.get_policy_history,
    }

    def apply(self, db: Connection, chain: ChainName, position: int, records: Sequence[Record[Any]]) -> None:
        _FOLDS[chain.kind](db, chain, records)

    def erase(self, db: Connection, chain: ChainName, erased: Erased) -> None:
        if chain.kind == "profile":
            tables.erase_changes(db, chain, erased)
