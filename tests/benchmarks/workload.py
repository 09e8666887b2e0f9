"""The runs that every row records: a start, 23 steps and a stop, of about 600 stored bytes each."""

import itertools
import random
from typing import NamedTuple
from uuid import uuid4

from attestream_contracts.jsontext import encode

RUN_EVENTS = 25
RUN_STEPS = RUN_EVENTS - 2
BATCH_EVENTS = 100
EXPORT_EVERY = 10

_WORDS = "the agent read a log of checkout and found that two retries had failed after deploy".split()  # noqa: SIM905
_random = random.Random(0)
_TEXTS = [" ".join(_random.choices(_WORDS, k=40))[:150] for _ in range(997)]
_texts = itertools.cycle(_TEXTS)
_runs = itertools.count(1)


class Request(NamedTuple):
    chain: str
    """The id of its first event's run."""
    body: bytes
    events: int


def event(kind, run, data):
    return {"type": kind, "subject": f"run/{run}", "id": uuid4().hex[:20], "source": "bench", "data": data}


def step_fields(number):
    """What `run.step` takes, and its event holds: calls to a model and to a tool by turns."""
    text = next(_texts)
    if number % 2:
        return {"name": "read_file", "kind": "tool", "input": {"path": f"logs/{number}.txt"}, "output": text}
    usage = {"input_tokens": 900 + number % 100, "output_tokens": 40}
    return {"name": "think", "kind": "model", "model": "small", "usage": usage, "output": text[:110]}


def step(run, number):
    return event("run.step", run, step_fields(number))


def start(run, **fields):
    return event("run.started", run, {"input": next(_texts), "role": "analyst", "model": "small", **fields})


def new_id():
    return uuid4().hex[:16]


def new_run(run=None, steps=RUN_STEPS, **fields):
    run = run or new_id()
    if next(_runs) % EXPORT_EVERY == 0:
        fields["export"] = {"folder": "bench"}
    stop = {"reason": "completed", "claim": "complete", "summary": next(_texts)[:80]}
    return [
        start(run, **fields),
        *(step(run, number) for number in range(steps)),
        event("run.stopped", run, stop),
    ]


def new_events(count):
    """Whole runs, one after another, with about `count` events. The last may be a short one."""
    steps = (min(RUN_STEPS, left - 2) for left in range(count, 0, -RUN_EVENTS))
    return [each for number in steps for each in new_run(steps=number)]


def requests(events, size):
    groups = (events[at : at + size] for at in range(0, len(events), size))
    return [
        Request(group[0]["subject"].removeprefix("run/"), encode(group if size > 1 else group[0]), len(group))
        for group in groups
    ]


def lanes(count, *, size, at_once=1):
    """About `count` events as `at_once` lists of requests. A list's requests go one after another."""
    return [requests(new_events(max(1, count // at_once)), size) for _ in range(at_once)]
