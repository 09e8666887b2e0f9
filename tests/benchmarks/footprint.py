"""The rows about starting, and about memory at rest. Each launch is on an empty folder."""

import asyncio
import time
from typing import NamedTuple

from tests.benchmarks.figures import Figure, Target, by_turns, column, obstacles
from tests.benchmarks.machine import family, memory
from tests.benchmarks.peers.phoenix import phoenix, require_phoenix

MAX_LAUNCHES = 3
REST_S = 3


class Launch(NamedTuple):
    seconds: float
    pss: float
    rss: float


async def start(lab):
    await lab.stop_shared()  # they would share pages with the stack, and so lower its PSS
    notes = obstacles(lambda: require_phoenix(lab.peers))
    rest_s = REST_S * min(1, lab.options.scale)

    async def launch_ours(_):
        stack = lab.new_stack()
        began = time.perf_counter()
        with stack:
            seconds = time.perf_counter() - began
            await asyncio.sleep(rest_s)
            return Launch(seconds, *memory(family(stack.process.pid)))

    async def launch_phoenix(_):
        with phoenix(lab.peers, lab.new_folder()) as order:
            seconds = order("launch")
            await asyncio.sleep(rest_s)
            return Launch(seconds, *order("memory"))

    rounds = min(lab.rounds, MAX_LAUNCHES)
    ours, theirs = await by_turns(rounds, launch_ours, None if notes else launch_phoenix, warm_up=False)

    def figure(name, field, what, unit, beside, bound):
        return Figure(
            name,
            what,
            unit,
            column(ours, field),
            beside,
            column(theirs, field),
            Target(bound, at_most=True),
            notes,
        )

    idle = "idle memory, all processes together"
    return [
        figure(
            "start",
            "seconds",
            "from `up` to ready, once installed",
            "s",
            "Phoenix, from launch to healthy",
            0.1,
        ),
        figure("memory-pss", "pss", f"{idle}, PSS", "MiB", "Phoenix", 1),
        figure("memory-rss", "rss", f"{idle}, RSS", "MiB", "Phoenix", 0.7),
    ]
