"""List prices, from the table inside the `genai-prices` package. Nothing is ever fetched."""

from collections.abc import Iterator
from datetime import datetime
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from attestream_contracts.log.data import Rates, Tier
from attestream_contracts.times import Time

if TYPE_CHECKING:  # the package takes 24 MB, so it is loaded for the first call that needs a price
    from genai_prices.types import ModelInfo, Provider

MAX_CACHED_MODELS = 1024
_MAX_NAME_CHARS = 200
_CALLS_PER_RATE = 1000
_KEYS = {
    "input": "input_mtok",
    "output": "output_mtok",
    "cached": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "input_audio": "input_audio_mtok",
    "reasoning": "output_reasoning_mtok",
    "output_audio": "output_audio_mtok",
}
_PICTURES = {"output_image_mtok", "output_video_mtok"}
"""A usage does not say how much of its output they are, and they cost many times as much as text."""
_SELF_HOSTED = ("ollama", "vllm", "lmstudio", "lm_studio", "llamacpp", "llama_cpp", "llama.cpp", "local")
_WITHOUT_A_PATTERN = ("openai", "aws")
"""The table does not tell these by a name such as `text-embedding-3-small` or `amazon.nova-pro-v1:0`."""


def listed_rates(now: str, model: str, provider: str | None, at: Time | None) -> tuple[Rates, str] | None:
    """The rates that held at that time, or now, with the table's name."""
    if len(model) + len(provider or "") > _MAX_NAME_CHARS or not (found := _find(model, provider)):
        return None
    listed, by_prices = found
    prices = listed.prices
    if isinstance(prices, list):  # they changed on some day, or change with the hour
        prices = listed.get_prices(datetime.fromisoformat(at.key if at else now))
    return by_prices[id(prices)]


@lru_cache(maxsize=MAX_CACHED_MODELS)
def _find(model: str, provider: str | None) -> "tuple[ModelInfo, dict[int, tuple[Rates, str] | None]] | None":
    """The model, and its rates by the identity of each set of prices that it has had."""
    for seller, name in _candidates(model.lower(), (provider or "").lower()):
        if listed := seller.find_model(name, all_providers=_table()[0]):
            history = (
                [each.prices for each in listed.prices]
                if isinstance(listed.prices, list)
                else [listed.prices]
            )
            rates = {id(prices): _rates(vars(prices), name.endswith(":free")) for prices in history}
            return listed, {key: (each, _table()[1]) if each else None for key, each in rates.items()}
    return None


def _candidates(model: str, provider: str) -> "Iterator[tuple[Provider, str]]":
    """Who may have sold the call: the provider that is named, one before the model's name, or its maker.

    Many producers name only the client library that they used, so a named provider is no more than a guess.
    """
    from genai_prices.data_snapshot import find_provider_by_id

    providers = _table()[0]
    if provider.startswith(_SELF_HOSTED) or model.startswith(_SELF_HOSTED):
        return
    provider = "azure" if provider.startswith(("azure", "az.")) else provider
    model = model.removeprefix("models/")
    guesses = [(provider, model), (provider.partition(".")[0], model)]
    guesses += (model.partition(mark)[::2] for mark in "/:")
    if ":" not in model:  # as in `deepseek-r1:8b`, which runs on its user's machine
        guesses += (
            (each.id, model) for each in providers if each.model_match and each.model_match.is_match(model)
        )
    guesses += ((each, model) for each in _WITHOUT_A_PATTERN)
    for seller, name in guesses:
        if seller and name and (found := find_provider_by_id(providers, seller)):
            yield found, name


@cache
def _table() -> "tuple[list[Provider], str]":
    from genai_prices import __version__, data

    return data.providers, f"genai-prices {__version__}"


def _rates(prices: dict[str, Any], is_free: bool) -> Rates | None:
    """The table gives no price for a model that is free, nor for one whose price it does not know."""
    if prices.get("input_mtok") is None or prices.keys() & _PICTURES:
        return Rates(0, 0) if is_free and not prices else None

    def above(tokens: int) -> dict[str, Any]:
        rates = {
            field: _rate(prices[key], tokens) for field, key in _KEYS.items() if prices.get(key) is not None
        }
        return {
            "output": 0.0,
            "call": _rate(prices.get("requests_kcount") or 0, tokens) / _CALLS_PER_RATE,
        } | rates

    starts = sorted({tier.start for price in prices.values() for tier in getattr(price, "tiers", ())})
    return Rates(**above(-1), tiers=tuple(Tier(**above(start), above=start) for start in starts))


def _rate(price: Any, tokens: int) -> float:
    reached = [tier.price for tier in getattr(price, "tiers", ()) if tier.start <= tokens]
    return float(reached[-1] if reached else getattr(price, "base", price))
