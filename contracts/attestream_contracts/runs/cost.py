"""What a call costs at given rates, the ledger's note of that, and sums that never take a call for free."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from attestream_contracts.log.data import Rates
from attestream_contracts.log.kind import Facts
from attestream_contracts.runs.events import Price, Usage
from attestream_contracts.runs.views import UsageTotals, to_cost_units, to_dollars
from attestream_contracts.text import count
from attestream_contracts.times import Time

OWN_PRICES = "namespace"
_TOKENS_PER_RATE = 1_000_000
_PRICE_DECIMALS = 12
_MAX_COST_USD = 2.0**53


def cost_of(usage: Usage, rates: Rates) -> float:
    """In dollars. A kind of token that has no rate of its own costs what the rest of its side does."""
    read, wrote = usage.input_tokens or 0, usage.output_tokens or 0
    rates = max((tier for tier in rates.tiers if read > tier.above), key=attrgetter("above"), default=rates)
    for_an_hour = usage.cache_write_1h_tokens or 0 if rates.cache_write_1h is not None else 0
    inputs = (
        (usage.cached_tokens, rates.cached),
        (for_an_hour, rates.cache_write_1h),
        (max((usage.cache_write_tokens or 0) - for_an_hour, 0), rates.cache_write),
        (usage.input_audio_tokens, rates.input_audio),
    )
    outputs = ((usage.reasoning_tokens, rates.reasoning), (usage.output_audio_tokens, rates.output_audio))
    millionths = _side(read, rates.input, inputs) + _side(wrote, rates.output, outputs)
    return min(round(rates.call + millionths / _TOKENS_PER_RATE, _PRICE_DECIMALS), _MAX_COST_USD)


def _side(tokens: int, rate: float, parts: Iterable[tuple[int | None, float | None]]) -> float:
    cost = 0.0
    for part, own_rate in parts:
        if part and own_rate is not None:
            part = min(part, tokens)
            tokens, cost = tokens - part, cost + part * own_rate
    return cost + tokens * rate


def rates_for(
    models: Iterable[str | None], provider: str | None, at: Time | None, facts: Facts
) -> tuple[Rates, str] | None:
    """The rates of a model that goes by these names, and whose they are. The namespace's own come first."""
    names, own = list(filter(None, models)), facts.settings.prices
    for name in names:
        if own and (rates := own.get(name)):
            return rates, OWN_PRICES
    for name in names:
        if found := facts.listed_rates(name, provider, at):
            return found
    return None


def price_call(
    usage: Usage | None, models: Iterable[str | None], provider: str | None, at: Time | None, facts: Facts
) -> Price | None:
    """None for a call that reports its own cost, or whose tokens or rates are not known."""
    if usage is None or usage.cost_usd is not None or not (usage.input_tokens or usage.output_tokens):
        return None
    found = rates_for(models, provider, at, facts)
    return Price(cost_of(usage, found[0]), found[1]) if found else None


def priced(usage: Usage | None, price: Price | None) -> Usage | None:
    return replace(usage, cost_usd=price.cost_usd) if usage and price else usage


class Spent(NamedTuple):
    """Usage in whole numbers, so that a call can be taken out of a sum and leave no rounding behind."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    cost_units: int = 0
    unpriced_calls: int = 0

    def plus(self, other: "Spent", sign: int = 1) -> "Spent":
        return Spent(*(mine + sign * theirs for mine, theirs in zip(self, other, strict=True)))

    def totals(self) -> UsageTotals:
        return UsageTotals(*self[:4], to_dollars(self.cost_units), self.unpriced_calls)


def spent_on(usage: Usage | None, is_call: bool) -> Spent:
    """What one step or span adds, given its `priced` usage. Tokens with no cost make an unpriced call too."""
    if usage is None:
        return Spent(unpriced_calls=int(is_call))
    read, wrote = usage.input_tokens or 0, usage.output_tokens or 0
    cost, cached, reasoned = usage.cost_usd, usage.cached_tokens or 0, usage.reasoning_tokens or 0
    if cost is None:
        return Spent(read, wrote, cached, reasoned, 0, int(is_call or read + wrote > 0))
    return Spent(read, wrote, cached, reasoned, to_cost_units(cost), 0)


def spent_in(totals: UsageTotals) -> Spent:
    tokens = totals.input_tokens, totals.output_tokens, totals.cached_tokens, totals.reasoning_tokens
    return Spent(*tokens, to_cost_units(totals.cost_usd), totals.unpriced_calls)


def spent_below(runs: Iterable[str], children: Mapping[str, Sequence[tuple[str, Spent]]]) -> dict[str, Spent]:
    """For those of these runs that have children, the sum over all below, however deep."""
    below: dict[str, Spent] = {}
    entered: set[str] = set()
    waiting = [(run, False) for run in runs]
    while waiting:
        run, is_ready = waiting.pop()
        if is_ready:
            parts = [own for _, own in children[run]]
            parts += (below[child] for child, _ in children[run] if child in below)
            below[run] = Spent(*map(sum, zip(*parts, strict=True)))
        elif run in children and run not in entered:
            entered.add(run)
            waiting += [(run, True), *((child, False) for child, _ in children[run])]
    return below


def cost_in_words(usage: UsageTotals) -> str | None:
    """In dollars. None if there was no call."""
    decimals = 4 if usage.cost_usd >= 0.001 else 6 if usage.cost_usd >= 0.00001 else 10
    known, unpriced = f"{usage.cost_usd:,.{decimals}f}", count(usage.unpriced_calls, "unpriced call")
    if usage.unpriced_calls:
        return f"{known} + {unpriced}" if usage.cost_usd else f"unknown: {unpriced}"
    return known if usage.cost_usd else "0" if usage.input_tokens or usage.output_tokens else None


def known_cost(usage: UsageTotals) -> float | None:
    """None where no call has a price, for a table in which 0 would read as free."""
    return None if usage.unpriced_calls and not usage.cost_usd else usage.cost_usd
