from collections import namedtuple
from dataclasses import dataclass
from decimal import Decimal
from types import SimpleNamespace

import msgspec
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from attestream_contracts.runs.events import Usage
from attestream_contracts.runs.usage import read_usage, usage_of_span

CALL = Usage(1000, 300, 600, 200)
CACHING = Usage(1000, 300, 200, cache_write_tokens=100)

OBJECTS = {
    "OpenAI chat": (
        '{"prompt_tokens":1000,"completion_tokens":300,"total_tokens":1300,"prompt_tokens_details":'
        '{"cached_tokens":600,"audio_tokens":0},"completion_tokens_details":{"reasoning_tokens":200}}',
        CALL,
    ),
    "OpenAI responses": (
        '{"input_tokens":1000,"output_tokens":300,"total_tokens":1300,'
        '"input_tokens_details":{"cached_tokens":600},"output_tokens_details":{"reasoning_tokens":200}}',
        CALL,
    ),
    "xAI, whose output leaves out reasoning": (
        '{"prompt_tokens":1000,"completion_tokens":100,"total_tokens":1300,'
        '"prompt_tokens_details":{"cached_tokens":600},"completion_tokens_details":{"reasoning_tokens":200}}',
        CALL,
    ),
    "Gemini": (
        '{"promptTokenCount":950,"toolUsePromptTokenCount":50,"candidatesTokenCount":100,'
        '"thoughtsTokenCount":200,"cachedContentTokenCount":600,"totalTokenCount":1300}',
        CALL,
    ),
    "Gemini without a total": (
        '{"prompt_token_count":10,"candidates_token_count":100,"thoughts_token_count":20}',
        Usage(10, 120, reasoning_tokens=20),
    ),
    "LangChain": (
        '{"input_tokens":1000,"output_tokens":300,"total_tokens":1300,'
        '"input_token_details":{"cache_read":600},"output_token_details":{"reasoning":200}}',
        CALL,
    ),
    "Anthropic, with a cache smaller than the rest": (
        '{"input_tokens":700,"output_tokens":300,"cache_read_input_tokens":200,'
        '"cache_creation_input_tokens":100,"service_tier":"standard"}',
        CACHING,
    ),
    "Anthropic, caching for an hour": (
        '{"input_tokens":5,"output_tokens":1,"cache_creation_input_tokens":30,'
        '"cache_creation":{"ephemeral_5m_input_tokens":10,"ephemeral_1h_input_tokens":20}}',
        Usage(35, 1, cache_write_tokens=30, cache_write_1h_tokens=20),
    ),
    "Bedrock": (
        '{"inputTokens":700,"outputTokens":300,"totalTokens":1300,"cacheReadInputTokens":200,'
        '"cacheWriteInputTokens":100}',
        CACHING,
    ),
    "LiteLLM": (
        '{"prompt_tokens":1000,"completion_tokens":300,"prompt_tokens_details":{"cached_tokens":200},'
        '"cache_read_input_tokens":200,"cache_creation_input_tokens":100}',
        CACHING,
    ),
    "Pydantic AI": (
        '{"input_tokens":1000,"output_tokens":300,"cache_read_tokens":200,"cache_write_tokens":100,'
        '"details":{"input_tokens":700,"cache_read_input_tokens":200,"cache_creation_input_tokens":100}}',
        CACHING,
    ),
    "DeepSeek": ('{"prompt_tokens":9,"completion_tokens":2,"prompt_cache_hit_tokens":4}', Usage(9, 2, 4)),
    "OpenRouter": ('{"prompt_tokens":9,"completion_tokens":2,"cost":0.5}', Usage(9, 2, cost_usd=0.5)),
    "Perplexity": ('{"prompt_tokens":9,"cost":{"total_cost":0.5}}', Usage(9, cost_usd=0.5)),
    "Cohere": ('{"tokens":{"input_tokens":9.0,"output_tokens":2.0}}', Usage(9, 2)),
    "Ollama": ('{"model":"m","prompt_eval_count":9,"eval_count":2,"total_duration":77}', Usage(9, 2)),
    "embeddings": ('{"total_tokens":9}', Usage(9)),
    "a whole response": ('{"id":"r","usage":{"input_tokens":9,"output_tokens":2}}', Usage(9, 2)),
    "a free call": ('{"cost_usd":0}', Usage(cost_usd=0)),
    "no figures": ('{"input_tokens":-1,"output_tokens":true,"cost":"nan","total_tokens":1.5}', None),
}


@pytest.mark.parametrize("shape", OBJECTS)
def test_each_providers_usage_counts_alike_and_reading_it_again_changes_nothing(shape):
    text, right = OBJECTS[shape]
    assert read_usage(msgspec.json.decode(text)) == right
    assert read_usage(msgspec.to_builtins(right)) == read_usage(right) == right


def test_a_usage_object_is_read_as_it_is():
    class Model(pydantic.BaseModel, extra="allow"):
        prompt_tokens: int

    @dataclass(slots=True)
    class Slotted:
        input_tokens: int
        output_tokens: int
        cost: Decimal

    right, row = Usage(9, 2, cost_usd=0.5), namedtuple("Row", "input_tokens output_tokens cost")(9, 2, 0.5)
    model = Model(prompt_tokens=9, completion_tokens=2, cost=0.5)
    for usage in (model, Slotted(9, 2, Decimal("0.5")), row, SimpleNamespace(usage_metadata=model)):
        assert read_usage(usage) == right
    assert [read_usage(other) for other in (None, 7, "usage", [1], object())] == [None] * 5


def prefixed(prefix, **figures):
    return {prefix + name.replace("__", "."): value for name, value in figures.items()}


def gen_ai(input_tokens, output_tokens, **more):
    return prefixed("gen_ai.usage.", input_tokens=input_tokens, output_tokens=output_tokens, **more)


@pytest.mark.parametrize(
    ("attributes", "right"),
    [
        (gen_ai(1000, 300, cache_read__input_tokens=600, reasoning__output_tokens=200), CALL),
        (gen_ai("1000", 300.0, cache_read_tokens=600, details__thoughts_tokens=200), CALL),
        (gen_ai(400, 100, cache_read_input_tokens=600, reasoning_tokens=200), CALL),
        (gen_ai(1000, 300, cache_read_input_tokens=200, cache_creation_input_tokens=100), CACHING),
        (
            gen_ai(700, 300, total_tokens=1300, cache_read_input_tokens=200, cache_write_input_tokens=100),
            CACHING,
        ),
        (gen_ai(1000, 300) | prefixed("ai.usage.", cachedInputTokens=600, reasoningTokens=200), CALL),
        (prefixed("llm.token_count.", prompt=30, completion=100, total=630), Usage(30, 600)),
        (gen_ai(9, 2) | {"operation.cost": 0.5}, Usage(9, 2, cost_usd=0.5)),
        ({"llm.cost.prompt": 0.1, "llm.cost.completion": 0.2}, Usage(cost_usd=0.3)),
        (
            {"mlflow.chat.tokenUsage": '{"input_tokens":9,"output_tokens":2}', "mlflow.llm.cost": "{"},
            Usage(9, 2),
        ),
        (
            prefixed("", model="m", input_tokens=700, output_tokens=300)
            | prefixed("cache_", read_tokens=200, creation_tokens=100),
            CACHING,
        ),
        ({"input_tokens": 9, "gen_ai.aggregated_usage.input_tokens": 9}, None),
    ],
)
def test_each_conventions_attributes_count_alike(attributes, right):
    assert usage_of_span(attributes) == right


NAMES = sorted({name for text, _ in OBJECTS.values() for name in msgspec.json.decode(text)})
FIGURES = st.integers(-1, 40) | st.integers(2**53 - 1, 2**54) | st.floats() | st.text(max_size=2) | st.none()


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.dictionaries(st.sampled_from(NAMES), FIGURES))
def test_whatever_is_read_is_a_valid_usage_whose_parts_fit_their_sides(fields):
    if usage := read_usage(fields):
        assert msgspec.convert(msgspec.to_builtins(usage), Usage) == usage
        assert (usage.cached_tokens or 0) <= (usage.input_tokens or 0)
        assert (usage.reasoning_tokens or 0) <= (usage.output_tokens or 0)
