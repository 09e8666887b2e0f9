"""`attestream namespace price`: what a model costs, and the namespace's own prices."""

from math import isfinite
from typing import Annotated

from cyclopts import App, Parameter
from msgspec.structs import asdict

from attestream_contracts.api.queries import GetRates, GetSettings
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.log.data import Rates
from attestream_services.cli.common import DEFAULTS, Common, Reason, UsageError
from attestream_services.cli.printing import Table
from attestream_services.ops.session import Session, configure

price = App(name="price", help="Read a model's price, or set the namespace's own.")
Model = Annotated[str, Parameter(help="The model's name, as calls give it.")]


@price.command
async def show(
    model: Model | None = None, /, *, provider: str | None = None, common: Common = DEFAULTS
) -> None:
    """Print the rates at which a model's calls are priced now, or else all the namespace's own.

    Args:
        provider: Who serves the model, such as openai or groq.
    """
    if model is None:
        own = (await common.read(GetSettings())).prices or {}
        return common.show({"prices": own}, _table(own))
    found = await common.read(GetRates(model=model, provider=provider))
    if found.rates is None:
        raise Refused(
            Code.NOT_FOUND, f"{quoted(model)} has no price; set one with `attestream namespace price set`"
        )
    return common.show(found, _table({model: found.rates}), f"Priced by {found.by}.")


@price.command(name="set")
async def change(
    model: Model,
    /,
    *,
    input: float,
    output: float,
    cached: float | None = None,
    cache_write: float | None = None,
    reason: Reason = None,
    common: Common = DEFAULTS,
) -> None:
    """Give a model the namespace's own price, for the calls that are recorded from now on.

    Args:
        input: Dollars for a million input tokens.
        output: Dollars for a million output tokens.
        cached: For those read from the cache. Default: as --input.
        cache_write: For those written to the cache. Default: as --input.
    """
    if not all(isfinite(rate) and rate >= 0 for rate in (input, output, cached or 0, cache_write or 0)):
        raise UsageError("a price is a number of dollars, from 0 up")
    await common.run(_put, model, Rates(input, output, cached, cache_write), reason)
    await show(common=common)


@price.command
async def remove(model: Model, /, *, reason: Reason = None, common: Common = DEFAULTS) -> None:
    """Take away the namespace's own price of a model."""
    await common.run(_put, model, None, reason)
    await show(common=common)


async def _put(session: Session, model: str, rates: Rates | None, reason: str | None) -> None:
    prices = dict((await session.read(GetSettings())).prices or {})
    if rates:
        prices[model] = rates
    elif prices.pop(model, None) is None:
        raise Refused(Code.NOT_FOUND, f"the namespace has no price of its own for {quoted(model)}")
    await configure(session, {"prices": prices}, (), (), reason)


def _table(prices: dict[str, Rates]) -> Table:
    rows = [(model, _described(rates)) for model, rates in prices.items()]
    for model, rates in prices.items():
        rows += ((f"{model}, above {tier.above:,} input tokens", _described(tier)) for tier in rates.tiers)
    return Table(("MODEL", "USD FOR A MILLION TOKENS"), rows, "The namespace has no prices of its own.")


def _described(rates: Rates) -> str:
    by_token = {name: rate for name, rate in asdict(rates).items() if name not in ("call", "tiers", "above")}
    parts = [f"{name} {rate:g}" for name, rate in by_token.items() if rate is not None]
    return ", ".join(parts) + (f"; and {rates.call:g} for each call" if rates.call else "")
