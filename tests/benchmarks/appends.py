"""The rows about appends, and about what follows from them: notices, rebuilds and bytes on disk."""

import asyncio
import time
from contextlib import asynccontextmanager
from statistics import median, quantiles

import msgspec

from attestream.transport.home import Home
from attestream_contracts.api.wire import Notice
from attestream_contracts.log.subjects import view_subject
from tests.benchmarks import require
from tests.benchmarks.figures import Figure, Target, by_turns, column, middle, obstacles
from tests.benchmarks.machine import bytes_under
from tests.benchmarks.report import number
from tests.benchmarks.systems import NAMESPACE, PATIENCE_S
from tests.benchmarks.workload import BATCH_EVENTS, lanes, new_events, requests

BARE = "a bare guarded JetStream publish of the same body"
PAUSE_S = 0.01


def appending(lab, end, events, size, at_once=1):
    """A side for `by_turns`."""
    return lambda share: end.append(lanes(lab.size(events, share), size=size, at_once=at_once))


async def _beside_bare(lab, name, what, target, *load):
    """An append counts once every projector has caught up."""
    ends = (await lab.whole_stack())[1], await lab.bare_stream()
    ours, theirs = await by_turns(lab.rounds, *(appending(lab, end, *load) for end in ends))
    rates, bare_rates = column(ours, "settled_rate"), column(theirs, "rate")
    note = f"Until the last receipt, the rate is {number(middle(ours, 'rate'))}/s."
    return Figure(name, f"{what}, whole stack", "/s", rates, BARE, bare_rates, target, [note])


async def single(lab):
    return [await _beside_bare(lab, "single", "appends over NATS, one at a time", Target(0.45), 1000, 1)]


async def chains(lab):
    return [
        await _beside_bare(lab, "chains", "64 chains at once, 1 event a request", Target(0.8), 6400, 1, 64)
    ]


async def batch(lab):
    what, load, at_once = "100 events a request", (15_000, BATCH_EVENTS), lab.options.in_flight
    return [
        await _beside_bare(lab, "batch", f"{what}, {at_once} in flight", Target(0.15), *load, at_once),
        await _beside_bare(lab, "batch-one", f"{what}, one in flight", None, *load),
    ]


async def ledger(lab):
    events, notes, database = 15_000, obstacles(lab.peers.require), lab.new_folder() / "events.sqlite3"

    async def saving(share):
        return lab.peers.save_events(database, new_events(lab.size(events, share)))

    async with lab.ledger_alone() as system:
        side = appending(lab, system, events, BATCH_EVENTS, lab.options.in_flight)
        ours, theirs = await by_turns(lab.rounds, side, None if notes else saving)
    what = "100 events a request, broker and ledger only"
    beside = "`eventsourcing` on SQLite, `Application.save` of 100"
    return [
        Figure("ledger", what, "/s", column(ours, "rate"), beside, column(theirs, "rate"), Target(1.5), notes)
    ]


@asynccontextmanager
async def notices(system, projection):
    """Gives a function that waits for the notice which covers an answer, and says when that came."""
    arrivals = asyncio.Queue()

    async def arrive(message):
        arrivals.put_nowait((time.perf_counter(), msgspec.json.decode(message.data, type=Notice)))

    async def noticed(answer):
        result = answer.get("results", [answer])[0]
        require("error" not in result, f"the ledger refused an event: {result}")
        async with asyncio.timeout(PATIENCE_S):
            while True:
                moment, notice = await arrivals.get()
                if int(notice.position) >= int(result["position"]):
                    return moment

    subscription = await system.connection.subscribe(view_subject(NAMESPACE, projection), cb=arrive)
    try:
        yield noticed
    finally:
        await subscription.unsubscribe()


async def notice(lab):
    _, system = await lab.whole_stack()

    async def percentiles(share):
        answers, delays_ms = [], []
        async with notices(system, "lineage") as noticed:
            for request in requests(new_events(lab.size(200, share)), 1):
                began = time.perf_counter()
                answers.append(await system.send(request))
                delays_ms.append((await noticed(answers[-1]) - began) * 1000)
                await asyncio.sleep(PAUSE_S)
        await system.settle()
        await system.confirm(answers, len(answers))
        return quantiles(delays_ms, n=100, method="inclusive")

    (rounds,) = await by_turns(lab.rounds, percentiles)
    what = "from sending an append to its change notice"
    return [
        Figure(f"notice-p{rank}", f"{what}, p{rank}", "ms", [cuts[rank - 1] for cuts in rounds])
        for rank in (50, 99)
    ]


async def _rebuild_rate(system, name):
    began = time.perf_counter()
    await system.client.admin(name, "rebuild")
    await system.caught_up(name)
    return system.entries / (time.perf_counter() - began)


async def rebuild(lab):
    """On a stack of its own, since a rebuild reads the whole log."""
    async with lab.own_stack() as (stack, system):
        append = appending(lab, system, 8000, BATCH_EVENTS, lab.options.in_flight)
        await append(0.1)
        bursts, rates = [], {name: [] for name in system.projectors}
        for _ in range(lab.rounds):
            bursts.append(await append(1))
            for name in rates:
                rates[name].append(await _rebuild_rate(system, name))
    ranked = sorted(rates, key=lambda name: median(rates[name]))
    each = ", ".join(f"{name} {number(median(rates[name]))}/s" for name in ranked)
    what = f"rebuilding the slowest projection ({ranked[0]})"
    beside = "our own batched appends, whole stack"
    rebuilt = Figure(
        "rebuild", what, "/s", rates[ranked[0]], beside, column(bursts, "rate"), Target(1), [f"{each}."]
    )
    return [rebuilt, _disk(Home(stack.home), system.entries)]


def _disk(home, entries):
    """Of a stack that has stopped, so that SQLite's write-ahead logs are gone."""
    parts = {"the broker": home.broker, "projections": home.projections, "trace files": home.traces}
    each = ", ".join(f"{name} {number(bytes_under(path) / entries)} B" for name, path in parts.items())
    total = (bytes_under(home.root) - bytes_under(home.logs)) / entries
    target, note = Target(800, at_most=True, of_ratio=False), f"Of {entries:,} events: {each}."
    return Figure("disk", "bytes on disk for each event", "B", [total], target=target, notes=[note])
