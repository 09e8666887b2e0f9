import csv
import io
import subprocess
import sys
from datetime import datetime
from functools import partial

import genai_prices
import pytest
from genai_prices.data import providers

from attestream_contracts.runs.cost import cost_of
from attestream_contracts.runs.events import Usage
from attestream_contracts.runs.price_table import listed_rates
from attestream_contracts.times import parse_time
from tests.support.history import spawned_by, started, step

NOON = "2026-06-01T12:00:00Z"


def theirs(model, provider, tokens=1000, at=NOON):
    usage = genai_prices.Usage(
        input_tokens=tokens,
        cache_read_tokens=300,
        cache_write_tokens=200,
        cache_write_1h_tokens=50,
        output_tokens=90,
        output_reasoning_tokens=40,
    )
    when = datetime.fromisoformat(at)
    price = genai_prices.calc_price(usage, model, provider_id=provider, genai_request_timestamp=when)
    return pytest.approx(float(price.total_price), abs=1e-12)


def ours(model, provider=None, tokens=1000, at=NOON):
    usage = Usage(tokens, 90, 300, 40, cache_write_tokens=200, cache_write_1h_tokens=50)
    found = listed_rates(NOON, model, provider, parse_time(at))
    return found and cost_of(usage, found[0])


@pytest.mark.parametrize(("tokens", "at"), [(1000, "2025-01-01T20:00:00Z"), (900_000, NOON)])
def test_a_call_costs_what_the_library_says_with_its_tiers_and_dates(tokens, at):
    makers = [each for each in providers if each.id in ("openai", "anthropic", "google", "deepseek", "x-ai")]
    named = [(model.id, maker.id) for maker in makers for model in maker.models if maker.find_model(model.id)]
    priced = {pair: cost for pair in named if (cost := ours(*pair, tokens, at)) is not None}
    assert len(priced) > 0.8 * len(named)
    assert priced == {pair: theirs(*pair, tokens, at) for pair in priced}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (("gpt-4o-mini-2024-07-18", None), ("gpt-4o-mini", "openai")),
        (("GPT-4o", "openai.chat"), ("gpt-4o", "openai")),
        (("openai:gpt-4o", None), ("gpt-4o", "openai")),
        (("gpt-4.1-mini", "gcp.vertex.agent"), ("gpt-4.1-mini", "openai")),
        (("mistral/mistral-small-latest", None), ("mistral-small-latest", "mistral")),
        (("models/gemini-2.5-flash", None), ("gemini-2.5-flash", "google")),
        (("text-embedding-3-small", None), ("text-embedding-3-small", "openai")),
        (("us.amazon.nova-pro-v1:0", None), ("us.amazon.nova-pro-v1:0", "aws")),
        (("openai/gpt-oss-120b", "groq"), ("openai/gpt-oss-120b", "groq")),
    ],
)
def test_a_model_is_found_as_frameworks_name_it(given, meant):
    assert ours(*given) == theirs(*meant)


@pytest.mark.parametrize(
    "given",
    [
        ("small-model", "openai"),
        ("deepseek-r1:8b", "openai"),
        ("gpt-oss:20b", "openai"),
        ("deepseek-chat", "ollama"),
        ("ollama/mistral-small-latest", None),
        ("gemini-2.5-flash-image", None),
        ("whisper-1", None),
        ("gpt-4o" + "o" * 500, None),
    ],
)
def test_no_price_is_guessed(given):
    assert ours(*given) is None


def test_the_table_is_loaded_only_for_a_call_and_opens_no_socket():
    program = """
import sys
import attestream_services.ledger.service
from attestream_contracts.runs.price_table import listed_rates
assert "genai_prices" not in sys.modules
used = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and used.append(event))
assert [bool(listed_rates("2026-06-01", name, None, None)) for name in ("gpt-4o", "new")] == [True, False]
assert not used
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_prices_are_set_and_shown_from_the_command_line(api, cli):
    price = partial(cli, "namespace", "price")

    def call(run, model):
        return step(
            run, kind="model", model=model, usage={"prompt_tokens": 1_000_000, "completion_tokens": 0}
        )

    assert price("show", "tuned").code == price("remove", "tuned").code == 1
    assert price("set", "tuned", "--input", "nan", "--output", 1).code == 2
    for model in ("tuned", "gone"):
        assert price("set", model, "--input", 3, "--output", 9).code == 0
    assert price("remove", "gone", "--json").json() == {"prices": {"tuned": {"input": 3, "output": 9}}}
    assert "input 0.15, output 0.6" in price("show", "gpt-4o-mini").out
    api.record(started("a"), call("a", "gpt-4o-mini"), call("a", "tuned"))
    api.record(started("b", parent=spawned_by("a")), call("b", "gone"))
    [listed, own] = (each["usage"] for each in api.read("/runs/a/steps")["steps"])
    assert (listed["priced_by"], own["priced_by"]) == (
        f"genai-prices {genai_prices.__version__}",
        "namespace",
    )
    assert "3.1500 + 1 unpriced call" in cli("view", "a").out
    assert "unknown: 1 unpriced call" in cli("view", "b").out
    assert "3.1500 + 1 unpriced call" in cli("stats").out
    rows = csv.DictReader(io.StringIO(cli("export", "--format", "csv").out))
    assert {row["id"]: (row["cost_usd"], row["unpriced_calls"]) for row in rows} == {
        "a": ("3.15", "0"),
        "b": ("", "1"),
    }
