"""Whether size costs anything: a ledger beside one a tenth as large, and a long run beside a short one."""

import asyncio
import json
import math
import time
from statistics import median

from attestream.transport.link import SILENCE_S
from tests.benchmarks import require
from tests.benchmarks.appends import PAUSE_S, appending, notices
from tests.benchmarks.figures import Figure, Target, by_turns, column, tell
from tests.benchmarks.machine import cpu_seconds, memory
from tests.benchmarks.report import number
from tests.benchmarks.systems import NAMESPACE, connected
from tests.benchmarks.web import Web
from tests.benchmarks.workload import (
    BATCH_EVENTS,
    RUN_EVENTS,
    RUN_STEPS,
    lanes,
    new_id,
    new_run,
    requests,
    start,
    step,
)

SMALL_EVENTS = 100_000
GROWTH = 10
FILL_EVENTS = 50_000
FILL_AT_ONCE = 4
TREE_RUNS = 20
TALKING_RUNS = 3
RARE_WORD = "marzipan"
READS_A_ROUND = 20

LONG_STEPS = 100_000
SHORT_STEPS = 100
TIMED_STEPS = 50
LEASE_S = 86_400

TWICE = Target(2, at_most=True)

# For each read: its route, and whether its answer is whole.
READS = {
    "runs": ("the first page of runs", "/runs", lambda got: len(got["runs"]) == min(100, got["total"]) > 0),
    "run": ("one run", "/runs/probe", lambda got: got["state"] == "stopped"),
    "tree": (
        f"a tree of {TREE_RUNS} runs",
        "/runs/probe/lineage",
        lambda got: len(got["nodes"]) == TREE_RUNS,
    ),
    "stats": ("`stats`", "/stats", lambda got: got["total"]["runs"] >= TREE_RUNS),
    "tools": ("`stats` by tool", "/stats?by=tool", lambda got: len(got["tallies"]) == 1),
    "search": ("a search", f"/runs?q={RARE_WORD}", lambda got: [it["id"] for it in got["runs"]] == ["probe"]),
    "steps": ("a page of steps", "/runs/probe/steps", lambda got: len(got["steps"]) == RUN_STEPS),
    "conversation": (
        f"a conversation of {TALKING_RUNS} runs",
        "/conversations/talk",
        lambda got: len(got["messages"]) > TALKING_RUNS * RUN_STEPS // 2,
    ),
    "evidence": ("one evidence file", "/runs/probe/evidence", lambda got: len(got["entries"]) == RUN_EVENTS),
}


async def _fill(system, events):
    """What is read lies in the middle of the log."""
    children = (new_run(parent={"run": "probe", "relation": "spawned"}) for _ in range(TREE_RUNS - 1))
    await _fill_to(system, events // 2)
    talks = (new_run(labels={"conversation": "talk"}) for _ in range(TALKING_RUNS))
    probe = new_run("probe")
    probe[RUN_STEPS]["data"]["output"] += f" {RARE_WORD}"
    await system.append(
        [requests([each for run in (probe, *children, *talks) for each in run], BATCH_EVENTS)]
    )
    await _fill_to(system, events)


async def _fill_to(system, events):
    while (left := events - system.entries) > 0:
        await system.append(lanes(min(left, FILL_EVENTS), size=BATCH_EVENTS, at_once=FILL_AT_ONCE))
        tell(f"  {system.entries:,} events stored")


def _reading(reads, stack, route, is_whole):
    web = Web(stack.http_url)

    async def median_ms(share):
        times = []
        for _ in range(math.ceil(reads * share)):
            began = time.perf_counter()
            body = web.get(f"/api/v1/{NAMESPACE}{route}")
            times.append((time.perf_counter() - began) * 1000)
            require(is_whole(json.loads(body)), f"GET {route} gave {body[:300]}")
        return median(times)

    return median_ms


def _worst(name, what, unit, ours, beside, theirs, target):
    """The service with the highest ratio. `ours` and `theirs` have a dict by service for each round."""

    def of(service):
        samples = [each[service] for each in ours], [each[service] for each in theirs]
        return Figure(name, f"{what} ({service})", unit, samples[0], beside, samples[1], target)

    figures = {service: of(service) for service in ours[0]}
    worst = max(figures.values(), key=lambda figure: median(figure.ratios))
    each = (
        f"{service} {number(median(it.ours))} against {number(median(it.theirs))}"
        for service, it in figures.items()
    )
    worst.notes.append(f"In {unit}: {', '.join(each)}.")
    return worst


def _memory_by_service(stack, field):
    return [{name: getattr(memory([pid]), field) for name, pid in stack.pids().items()}]


async def size(lab):
    await lab.stop_shared()
    events, reads = lab.size(SMALL_EVENTS), lab.count(READS_A_ROUND)
    async with lab.own_stack() as (small, small_system), lab.own_stack() as (large, large_system):
        await _fill(small_system, events)
        await _fill(large_system, events * GROWTH)
        at, beside = f"at {large_system.entries:,} events", f"at {small_system.entries:,}"
        figures = []
        for name, (what, *read) in READS.items():
            ours, theirs = await by_turns(
                lab.rounds, *(_reading(reads, stack, *read) for stack in (large, small))
            )
            figures.append(Figure(f"size-{name}", f"{what} {at}", "ms", ours, beside, theirs, TWICE))
        for field in ("pss", "rss"):
            ours, theirs = _memory_by_service(large, field), _memory_by_service(small, field)
            what = f"{field.upper()} of the process that grew most, {at}"
            figures.append(
                _worst(f"size-{field}", what, "MiB", ours, beside, theirs, Target(1.5, at_most=True))
            )
        # Last, because they add to both logs.
        for name, what, load in (
            ("single", "one at a time", (500, 1)),
            ("batch", "100 a request", (4000, BATCH_EVENTS)),
        ):
            sides = (appending(lab, system, *load) for system in (large_system, small_system))
            ours, theirs = (column(bursts, "rate") for bursts in await by_turns(lab.rounds, *sides))
            figures.append(
                Figure(f"size-{name}", f"appends, {what}, {at}", "/s", ours, beside, theirs, Target(0.8))
            )
    return figures


async def _exported_run(system, steps):
    run = new_id()
    events = [
        start(run, export={"folder": "long"}, lease_s=LEASE_S),
        *(step(run, each) for each in range(steps)),
    ]
    await system.append([requests(events, BATCH_EVENTS)])
    return run


async def _cpu_of_steps(stack, system, run, steps):
    """Microseconds for each step, by service. The steps come singly, so that each rewrites the trace file."""
    pids = {name: stack.pids()[name] for name in ("ledger", "projectors", "notary")}
    waiting, answers = requests([step(run, each) for each in range(steps)], 1), []
    async with notices(system, "traces") as noticed:
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        for request in waiting:
            answers.append(await system.send(request))
            await noticed(answers[-1])
            await asyncio.sleep(PAUSE_S)
        await system.settle()
        used = {name: (cpu_seconds(pid) - before[name]) / steps * 1e6 for name, pid in pids.items()}
    await system.confirm(answers, steps)
    return used


async def _first_append_s(stack, run):
    async with connected(stack.home, stack.nats_url, ()) as system:
        await system.skip_to_end()
        return (await system.append([requests([step(run, 0)], 1)])).seconds


async def long_run(lab):
    await lab.stop_shared()
    steps, timed = lab.size(LONG_STEPS), lab.count(TIMED_STEPS)
    with lab.new_stack() as stack:
        async with lab.connected_to(stack) as system:
            run = await _exported_run(system, steps)

            async def short(_):
                return await _cpu_of_steps(
                    stack, system, await _exported_run(system, SHORT_STEPS - timed // 2), timed
                )

            ours, theirs = await by_turns(
                lab.rounds, lambda _: _cpu_of_steps(stack, system, run, timed), short
            )
        stack.stop()
        stack.start()
        restarted_s = await _first_append_s(stack, run)
    what = f"CPU for step {steps:,} of an exported run, in the service where it grew most"
    patience = Target(SILENCE_S, at_most=True, of_ratio=False)
    return [
        _worst("long-step", what, "µs", ours, f"step {SHORT_STEPS}", theirs, TWICE),
        Figure(
            "long-restart",
            "the first append to that run after a restart",
            "s",
            [restarted_s],
            target=patience,
        ),
    ]
