"""What the three examples share: a mock model, so that they need no key, and their output."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from attestream import BoundExceeded, Ledger, Run, RunCancelled, current_run

sys.path.append(str(Path(__file__).resolve().parents[2]))
from tests.frameworks.model import MockModel, Reply, say, use

_CANCEL = "import attestream, sys; attestream.Ledger(strict=True).cancel(sys.argv[1], by='on-call')"

_model = MockModel().__enter__()
os.environ |= {"OPENAI_BASE_URL": _model.url, "OPENAI_API_KEY": "mock"}


@contextmanager
def scene(title: str, ledger: Ledger, tool: str = "get_weather", **arguments: str) -> Iterator[None]:
    """The model calls one tool and then answers. Afterwards, print how the newest run ended."""
    replies: list[Reply] = [use(tool, **arguments), say("Done.")]
    _model.script(*(reply.but(input_tokens=20_000, output_tokens=100) for reply in replies))
    earlier = {run.id for run in ledger.runs()}
    with suppress(BoundExceeded, RunCancelled):
        yield
    for run in reversed([run for run in ledger.runs() if run.id not in earlier]):
        tokens = run.usage.input_tokens + run.usage.output_tokens
        ran = [step["name"] for step in ledger.steps(run.id) if step["status"] == "completed"]
        print(f"{title}: {run.stop_reason}, {tokens} tokens, ${run.usage.cost_usd}, ran {ran}")


def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"sunny in {city}"


def refund(order: str) -> str:
    """Refund an order."""
    return f"refunded {order}"


def reindex() -> str:
    """Rebuild the index, which takes so long that someone cancels the run from another process."""
    run = current_run()
    assert isinstance(run, Run)
    subprocess.run([sys.executable, "-c", _CANCEL, run.id], check=True)
    while not run.cancelled:
        time.sleep(0.01)
    return "stopped half way"
