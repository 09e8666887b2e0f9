"""What a run imposes on all that it spawns, and the budgets that are counted over a tree of runs."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import TypeVar

from msgspec.structs import replace

from attestream_contracts.jsontext import decode_typed
from attestream_contracts.log.data import Flag
from attestream_contracts.runs.contract import Breach
from attestream_contracts.runs.cost import Spent, spent_in
from attestream_contracts.runs.events import Access, Bounds, Budget, RunStarted, Tools
from attestream_contracts.runs.views import RunView, UsageTotals

UNBOUNDED = Bounds()
TREE_BREACHES = (Flag.OVER_MAX_TOKENS, Flag.OVER_MAX_COST)
"""The flags that a run can also get for what the runs below it spend."""

_NumberT = TypeVar("_NumberT", int, float)


def bounds_of(terms: RunStarted) -> Bounds:
    budget = terms.budget or Budget()
    return Bounds(terms.tools, terms.models, bool(terms.read_only), budget.max_tokens, budget.max_cost_usd)


def narrowest(one: Bounds, other: Bounds | None) -> Bounds:
    """They allow what both allow."""
    if other is None or other == UNBOUNDED:
        return one
    return Bounds(
        _common_tools(one.tools, other.tools),
        _common(one.models, other.models),
        one.read_only or other.read_only,
        least(one.max_tokens, other.max_tokens),
        least(one.max_cost_usd, other.max_cost_usd),
    )


def narrowed(terms: RunStarted, imposed: Bounds | None) -> RunStarted:
    """The terms that a run's calls are judged by. Its budget stays its own."""
    if imposed is None:
        return terms
    both = narrowest(bounds_of(terms), imposed)
    return replace(terms, tools=both.tools, models=both.models, read_only=both.read_only or None)


def _common(one: Access | None, other: Access | None) -> Access | None:
    if one is None or other is None:
        return one or other
    if one.allow is None or other.allow is None:
        allow = other.allow if one.allow is None else one.allow
    else:
        allow = sorted({*one.allow} & {*other.allow})
    return Access(allow, sorted({*(one.block or ()), *(other.block or ())}) or None)


def _common_tools(one: Tools | None, other: Tools | None) -> Tools | None:
    if one is None or other is None:
        return one or other
    both, approve = _common(one, other) or one, sorted({*(one.approve or ()), *(other.approve or ())})
    timeout_s = least(one.approval_timeout_s, other.approval_timeout_s)
    return Tools(both.allow, both.block, approve or None, timeout_s)


def least(one: _NumberT | None, other: _NumberT | None) -> _NumberT | None:
    """None sets no limit."""
    return min((limit for limit in (one, other) if limit is not None), default=None)


def overspent(bounds: Bounds, used: UsageTotals, *, to_the_limit: bool = False) -> Iterator[Breach]:
    """The budgets that `used` has passed. With `to_the_limit`, also those with nothing left for a call."""
    tokens = used.input_tokens + used.output_tokens
    for flag, name, limit, amount in (
        (Flag.OVER_MAX_TOKENS, "max_tokens", bounds.max_tokens, tokens),
        (Flag.OVER_MAX_COST, "max_cost_usd", bounds.max_cost_usd, used.cost_usd),
    ):
        if limit is not None and (amount > limit or (to_the_limit and amount == limit)):
            yield Breach(flag, f"{amount} of a {name} of {limit} is spent", "budget_exhausted")


def with_overspending(run: RunView, spawned: Iterable[Spent]) -> tuple[str, ...]:
    """A run's flags, given what each tree that it spawned has used. No one chain can tell of their sum."""
    if "budget" not in run.contract:
        return run.flags
    bounds = bounds_of(RunStarted(budget=decode_typed(bytes(run.contract["budget"]), Budget)))
    used = reduce(Spent.plus, spawned, spent_in(run.usage)).totals()
    return tuple(dict.fromkeys((*run.flags, *(breach.flag.value for breach in overspent(bounds, used)))))
