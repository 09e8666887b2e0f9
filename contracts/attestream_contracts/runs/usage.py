"""The usage of a model call, read from any provider's object or from a span's attributes.

Providers disagree on whether the input includes cached tokens, and the output reasoning. In `Usage` they do.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from attestream_contracts.log.data import Amount, Count
from attestream_contracts.runs.events import Usage

_MAX_FIGURE = 2**53
_MAX_NAME_CHARS = 80
_COST_DECIMALS = 12
_TICKS_PER_USD = 10**10

# Each figure's names, the most trusted first. Case, dots and underscores do not matter.
# A figure `_beside` is one that its provider leaves out of the input or the output.
_NAMES = {
    "input": """input_tokens prompt_tokens prompt_token_count request_tokens total_input_tokens
        input_token_count prompt_eval_count tokens.input_tokens billed_units.input_tokens prompt""",
    "output": """output_tokens completion_tokens candidates_token_count response_token_count response_tokens
        total_output_tokens output_token_count generated_token_count eval_count tokens.output_tokens
        billed_units.output_tokens completion""",
    "total": "total_tokens total_token_count total",
    "cached": """cached_tokens cache_read_tokens input_tokens_details.cached_tokens
        prompt_tokens_details.cached_tokens input_token_details.cached_tokens input_token_details.cache_read
        input_token_details.cache_read_tokens input_token_details.priority_cache_read
        input_token_details.flex_cache_read input_tokens_details.cache_read_input_tokens
        cached_input_tokens cached_content_token_count total_cached_tokens prompt_cache_hit_tokens
        cached_prompt_text_tokens num_cached_tokens prompt_details.cache_read details.cache_read_tokens
        details.cached_tokens details.cache_read_input_tokens details.cached_content_tokens""",
    "cached_beside": "cache_read_input_tokens cache_read_input_token_count",
    "written": """cache_write_tokens input_tokens_details.cache_write_tokens
        prompt_tokens_details.cache_write_tokens prompt_tokens_details.cache_creation_tokens
        input_token_details.cache_creation input_token_details.cache_write_tokens prompt_details.cache_write
        details.cache_write_tokens details.cache_creation_input_tokens""",
    "written_beside": """cache_creation_input_tokens cache_write_input_tokens cache_write_input_token_count
        cache_creation_tokens""",
    "written_5m": "cache_creation.ephemeral_5m_input_tokens input_token_details.ephemeral_5m_input_tokens",
    "written_1h": """cache_write_1h_tokens cache_creation.ephemeral_1h_input_tokens
        input_token_details.ephemeral_1h_input_tokens""",
    "tool_prompt_beside": "tool_use_prompt_token_count total_tool_use_tokens",
    "reasoning": """reasoning_tokens reasoning.output_tokens output_reasoning_tokens
        output_tokens_details.reasoning_tokens completion_tokens_details.reasoning_tokens
        output_tokens_details.thinking_tokens output_token_details.reasoning
        output_token_details.reasoning_tokens output_token_details.priority_reasoning
        output_token_details.flex_reasoning completion_details.reasoning details.reasoning_tokens
        details.thoughts_tokens details.thinking_tokens""",
    "reasoning_beside": "thoughts_token_count total_thought_tokens",
    "input_audio": """input_audio_tokens prompt_tokens_details.audio_tokens input_token_details.audio_tokens
        input_token_details.audio prompt_details.audio""",
    "output_audio": """output_audio_tokens completion_tokens_details.audio_tokens
        output_token_details.audio_tokens output_token_details.audio completion_details.audio""",
    "cost": "cost_usd cost total_cost total_cost_usd cost.total_cost cost.total",
    "cost_ticks": "cost_in_usd_ticks",
    "cost_of_input": "input_cost cost.input_cost cost.prompt",
    "cost_of_output": "output_cost cost.output_cost cost.completion",
}
_HOLDERS = ("usage", "usage_metadata", "token_usage", "response_metadata", "llm_output", "meta")
"""Where a whole response keeps its usage."""
_MAX_HOLDERS = 2

# The start of an attribute's name, and what stands for it in `_NAMES`.
_PREFIXES = {
    "gen_ai.usage.": "",
    "llm.usage.": "",
    "llm.token_count.": "",
    "ai.usage.": "",
    "llm.cost.": "cost.",
}
_ATTRIBUTES = {"operation.cost": "cost", "ai.usage.tokens": "input_tokens"}
_JSON_ATTRIBUTES = ("mlflow.chat.tokenUsage", "mlflow.llm.cost")
_BARE_ATTRIBUTES = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_creation_tokens", "cost_usd")
"""Claude Code's, which count as Anthropic's API does."""


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace(".", "")


_FIGURES = {
    _plain(name): (figure, rank)
    for figure, names in _NAMES.items()
    for rank, name in enumerate(names.split())
}
_GROUPS = {
    _plain(name.partition(".")[0]) for names in _NAMES.values() for name in names.split() if "." in name
}
_PLAIN_HOLDERS = tuple(map(_plain, _HOLDERS))


def read_usage(given: object) -> Usage | None:
    """From a usage object or mapping of any provider or framework, or from a response that holds one."""
    named = _named_figures(given, _MAX_HOLDERS)
    # Beside OpenAI's `prompt_tokens`, as proxies send them, Anthropic's names are parts of the input.
    return _usage(named, cache_as_named="prompttokens" not in named)


class _OwnShape(Usage, frozen=True, forbid_unknown_fields=True):
    pass


_OWN_SHAPE = msgspec.json.Decoder(_OwnShape)


def recounted(usage: Usage, text: msgspec.Raw) -> Usage | None:
    """How a step's usage counts, given its JSON. None where it counts as it is, which is quick to tell."""
    cache = (usage.cached_tokens or 0) + (usage.cache_write_tokens or 0)
    if cache <= (usage.input_tokens or 0) and (usage.reasoning_tokens or 0) <= (usage.output_tokens or 0):
        with suppress(msgspec.ValidationError):
            _OWN_SHAPE.decode(text)
            return None
    counted = read_usage(_from_json(bytes(text)))
    return None if counted == usage else counted


def usage_of_span(attributes: Mapping[str, object]) -> Usage | None:
    named: dict[str, object] = {}
    for key, value in attributes.items():
        if len(key) <= _MAX_NAME_CHARS and (name := _name_of_attribute(key)):
            named.setdefault(name, value)
    for key in _JSON_ATTRIBUTES:
        if key in attributes:
            named = _named_figures(_from_json(attributes[key]), 0) | named
    if not named and "input_tokens" in attributes and attributes.keys() & {"model", "gen_ai.request.model"}:
        return read_usage({key: attributes[key] for key in _BARE_ATTRIBUTES if key in attributes})
    # The conventions count the cache in the input, whatever its name. Only the figures can show otherwise.
    return _usage(named, cache_as_named=False)


@lru_cache(maxsize=1024)
def _name_of_attribute(key: str) -> str | None:
    if key in _ATTRIBUTES:
        return _plain(_ATTRIBUTES[key])
    known = (_plain(new + key.removeprefix(old)) for old, new in _PREFIXES.items() if key.startswith(old))
    return next((name for name in known if name in _FIGURES), None)


def _from_json(value: object) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str | bytes) else value
    return None


def _named_figures(given: object, holders_left: int) -> dict[str, object]:
    members = _members(given)
    named = {name: value for name, value in members.items() if name in _FIGURES}
    for group in _GROUPS.intersection(members):
        inner = _members(members[group]).items()
        named |= {group + name: value for name, value in inner if group + name in _FIGURES}
    for holder in _PLAIN_HOLDERS if holders_left else ():
        if holder in members and (held := _named_figures(members[holder], holders_left - 1)):
            return named | held
    return named


def _members(given: Any) -> dict[str, object]:
    """Only what an object stores: no property of it runs."""
    items: Iterable[tuple[object, object]]
    if given is None or isinstance(given, str | bytes | int | float | list):
        return {}
    if isinstance(given, Mapping):
        items = given.items()
    elif hasattr(type(given), "ListFields"):  # protobuf
        items = ((field.name, value) for field, value in given.ListFields())
    elif stored := getattr(given, "__dict__", None):
        if hasattr(type(stored.get("_pb")), "ListFields"):  # Google's wrapper of protobuf
            return _members(stored["_pb"])
        items = (stored | (getattr(given, "__pydantic_extra__", None) or {})).items()
    else:
        names = getattr(given, "_fields", None) or getattr(given, "__slots__", ())
        items = ((name, getattr(given, name, None)) for name in names)
    return {
        _plain(name): value
        for name, value in items
        if value is not None and isinstance(name, str) and len(name) <= _MAX_NAME_CHARS
    }


def _figures(named: Mapping[str, object]) -> dict[str, Any]:
    """The most trusted value of each figure. What is no figure, such as -1 for unknown, is passed over."""
    figures: dict[str, Any] = {}
    for name in sorted(named, key=_FIGURES.__getitem__):
        figure, value = _FIGURES[name][0], named[name]
        if not figures.get(figure) and (number := _number(value, figure.startswith("cost"))) is not None:
            figures[figure] = number
    return figures


def _number(value: Any, is_money: bool) -> float | None:
    if type(value) is int and not is_money:
        return value if 0 <= value <= _MAX_FIGURE else None
    if isinstance(value, bool):
        return None
    with suppress(TypeError, ValueError, OverflowError, msgspec.ValidationError):
        number: float = msgspec.convert(float(value), Amount if is_money else Count, strict=False)
        return number
    return None


def _usage(named: Mapping[str, object], cache_as_named: bool) -> Usage | None:
    if not (figures := _figures(named)):
        return None
    get = figures.get
    cached, written = get("cached") or get("cached_beside", get("cached")), _written(figures)
    reasoning = get("reasoning") or get("reasoning_beside", get("reasoning"))
    cache_is_beside = cache_as_named and ("cached_beside" in figures or "written_beside" in figures)
    input_tokens, output_tokens = _sides(
        figures, (cached or 0) + (written or 0), reasoning or 0, cache_is_beside
    )
    return Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cached_tokens=cached,
        reasoning_tokens=reasoning,
        cost_usd=_cost(figures),
        cache_write_tokens=written or None,
        cache_write_1h_tokens=get("written_1h") or None,
        input_audio_tokens=get("input_audio") or None,
        output_audio_tokens=get("output_audio") or None,
    )


def _written(figures: Mapping[str, int]) -> int:
    by_lifetime = figures.get("written_5m", 0) + figures.get("written_1h", 0)
    return min(max(figures.get("written") or figures.get("written_beside", 0), by_lifetime), _MAX_FIGURE)


def _sides(
    figures: Mapping[str, int], cache: int, reasoning: int, cache_is_beside: bool
) -> tuple[int | None, int | None]:
    """The whole input and output. A part lies beside its side if its name, its size or the total says so."""
    read, wrote = figures.get("input", 0), figures.get("output", 0)
    read += figures.get("tool_prompt_beside", 0)
    total = figures.get("total", 0)
    if "input" not in figures and total:  # as for embeddings
        read = max(total - wrote, 0)
    unexplained = total - read - wrote
    if cache > read or unexplained in (cache, cache + reasoning) or (cache_is_beside and not total):
        read += cache
    if reasoning > wrote or ("reasoning_beside" in figures and not total):
        wrote += reasoning
    wrote = max(wrote, total - read)  # some providers bill their thinking, and report it only in the total
    return (
        min(read, _MAX_FIGURE) if read or "input" in figures else None,
        min(wrote, _MAX_FIGURE) if wrote or "output" in figures else None,
    )


def _cost(figures: Mapping[str, float]) -> float | None:
    if "cost" in figures:
        return figures["cost"]
    if "cost_ticks" in figures:
        return figures["cost_ticks"] / _TICKS_PER_USD
    parts = figures.get("cost_of_input", 0) + figures.get("cost_of_output", 0)
    return min(round(parts, _COST_DECIMALS), _MAX_FIGURE) or None
