"""The disk that agents take when they send their whole history again in each call."""

import random
import re
from collections import Counter
from pydoc_data.topics import topics

from attestream.transport.home import Home
from tests.benchmarks.figures import Figure, Target
from tests.benchmarks.machine import bytes_under
from tests.benchmarks.report import number
from tests.benchmarks.workload import event, new_id, requests

RUNS = 60
CALLS = (10, 20, 40)
"""Of a run, by turns. The longest histories pass the size from which a field is an attachment."""

_WORDS = Counter(re.findall(r"\S+", " ".join(topics.values())))
"""English with code in it, at its natural frequencies. Drawn at random, it compresses less than real text."""


def _text(rng, words):
    return " ".join(rng.choices(list(_WORDS), list(_WORDS.values()), k=words))


def agent_run(rng, calls):
    run, task = new_id(), _text(rng, 120)
    history = [{"role": "system", "content": _text(rng, 700)}, {"role": "user", "content": task}]
    yield event("run.started", run, {"input": task, "role": "engineer", "model": "small"})
    for call in range(calls):
        said, found, arguments = _text(rng, 50), _text(rng, 220), {"command": _text(rng, 6)}
        usage = {"input_tokens": 900 + 400 * call, "output_tokens": 70}
        model = {"name": "think", "kind": "model", "model": "small", "usage": usage}
        yield event("run.step", run, model | {"input": list(history), "output": said})
        yield event("run.step", run, {"name": "shell", "kind": "tool", "input": arguments, "output": found})
        history += [{"role": "assistant", "content": said}, {"role": "tool", "content": found}]
    yield event("run.stopped", run, {"reason": "completed", "claim": "complete", "summary": _text(rng, 40)})


async def history(lab):
    """Each event is sent alone, as an agent's are, and four agents run at once."""
    rng = random.Random(0)
    runs = [requests(list(agent_run(rng, CALLS[each % len(CALLS)])), 1) for each in range(lab.size(RUNS))]
    lanes = [[request for run in runs[lane::4] for request in run] for lane in range(4)]
    async with lab.own_stack() as (stack, system):
        await system.append(lanes)
    home, sent = Home(stack.home), sum(len(request.body) for lane in lanes for request in lane)
    parts = {"the broker": home.broker, "projections": home.projections}
    each = ", ".join(f"{name} {number(bytes_under(path) / sent)}" for name, path in parts.items())
    note = f"Of {system.entries:,} events with {number(sent / system.entries)} bytes each: {each}."
    what, target = "bytes in the home for each byte sent, with growing histories", Target(0.2, True, False)
    return [Figure("history", what, "B", [bytes_under(home.root) / sent], target=target, notes=[note])]
