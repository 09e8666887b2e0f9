"""The rows about agents that, as real ones do, send their whole history again in each call."""

import json
import random
import re
from collections import Counter
from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics

from attestream.transport.home import Home
from tests.benchmarks.figures import Figure, Target, by_turns, column, obstacles
from tests.benchmarks.machine import bytes_under
from tests.benchmarks.peers.phoenix import phoenix, require_phoenix
from tests.benchmarks.report import number
from tests.benchmarks.spans import export_to_us, exports_of
from tests.benchmarks.systems import Burst
from tests.benchmarks.workload import event, new_id, requests

RUNS = 60
TRACES = 9
EXPORT_SPANS = 20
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


def _openinference(step):
    """A step as the instrumentation of LangChain tells it: each message twice, as JSON and flattened."""
    if step["kind"] == "tool":
        given = {"tool.name": step["name"], "input.value": json.dumps(step["input"])}
        return {"openinference.span.kind": "TOOL", **given, "output.value": step["output"]}
    sides = {"input": step["input"], "output": [{"role": "assistant", "content": step["output"]}]}
    attributes = {"openinference.span.kind": "LLM", "llm.model_name": step["model"]}
    for (side, messages), tokens in zip(sides.items(), ("prompt", "completion"), strict=True):
        attributes[f"llm.token_count.{tokens}"] = step["usage"][f"{side}_tokens"]
        attributes[f"{side}.value"] = json.dumps({"messages": messages})
        attributes[f"{side}.mime_type"] = "application/json"
        for place, message in enumerate(messages):
            attributes |= {f"llm.{side}_messages.{place}.message.{key}": it for key, it in message.items()}
    return attributes


def _trace_all(runs, tracer):
    for start, *steps, stop in runs:
        ends = {"input.value": start["input"], "output.value": stop["summary"]}
        with tracer.start_as_current_span(
            "engineer", attributes={"openinference.span.kind": "AGENT", **ends}
        ):
            for step in steps:
                tracer.start_span(step["name"], attributes=_openinference(step)).end()


def agent_exports(rng, traces):
    """Request bodies, and how many spans they hold."""
    runs = [[each["data"] for each in agent_run(rng, CALLS[at % len(CALLS)])] for at in range(traces)]
    return exports_of(partial(_trace_all, runs), EXPORT_SPANS), sum(len(run) - 1 for run in runs)


async def agents(lab):
    """Both sides get as many spans of the same sizes, and are measured once they have stopped."""
    rng, notes, folder = random.Random(0), obstacles(lambda: require_phoenix(lab.peers)), lab.new_folder()
    sent = Counter()

    def turn(side, share):
        bodies, spans = agent_exports(rng, traces := lab.size(TRACES, share))
        sent.update({side: sum(map(len, bodies)), f"{side} spans": spans})
        return bodies, traces, spans

    async def export_to_phoenix(share):
        bodies, _, spans = turn("theirs", share)
        return Burst(spans, order("export", bodies, spans)[1])

    async with lab.own_stack() as (stack, system):
        with ExitStack() as running:
            if not notes:
                order = running.enter_context(phoenix(lab.peers, folder))
                order("launch")
            ours, theirs = await by_turns(
                lab.rounds,
                lambda share: export_to_us(stack, system, *turn("ours", share)),
                None if notes else export_to_phoenix,
            )
    rates, beside = (column(ours, "settled_rate"), column(theirs, "rate")), "Arize Phoenix on SQLite"
    disk = [bytes_under(stack.home) / sent["ours"]], [bytes_under(folder) / sent["theirs"]] if theirs else []
    what = f"spans with growing histories, of {number(sent['ours'] / sent['ours spans'])} bytes on average"
    return [
        Figure("agents", what, "/s", rates[0], beside, rates[1], notes=notes),
        Figure("agents-disk", "bytes on disk for each byte sent", "B", disk[0], "the same", disk[1]),
    ]
