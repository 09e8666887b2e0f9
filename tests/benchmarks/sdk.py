"""What a step costs the process that records it. Both SDKs deliver to the same stack."""

import gc
import time
from contextlib import contextmanager
from typing import NamedTuple

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from attestream import Ledger
from tests.benchmarks import require
from tests.benchmarks.figures import Figure, Target, by_turns, column
from tests.benchmarks.spans import AGENT, new_provider, span_attributes
from tests.benchmarks.systems import NAMESPACE, PATIENCE_S
from tests.benchmarks.workload import RUN_EVENTS, RUN_STEPS, step_fields

RUNS = 200


class Cost(NamedTuple):
    """Microseconds for each step."""

    caller: float
    clock: float
    whole: float


class Meter:
    """The process's CPU from now on, and the caller's time inside `steps`."""

    def __init__(self):
        gc.collect()
        self._caller = self._clock = 0
        self._began = time.process_time()

    @contextmanager
    def steps(self):
        clock, caller = time.perf_counter(), time.thread_time()
        yield
        self._caller += time.thread_time() - caller
        self._clock += time.perf_counter() - clock

    def cost(self, steps):
        whole = time.process_time() - self._began
        return Cost(*(seconds / steps * 1e6 for seconds in (self._caller, self._clock, whole)))


def _record_steps(ledger, runs):
    steps = list(map(step_fields, range(RUN_STEPS)))
    meter = Meter()
    for _ in range(runs):
        with ledger.run("Summarise the incident", role="analyst") as run, meter.steps():
            for step in steps:
                run.step(**step)
    require(ledger.flush(PATIENCE_S), f"the SDK did not deliver everything: {ledger.stats}")
    return meter.cost(runs * RUN_STEPS)


def _record_spans(provider, runs):
    steps = [(step["name"], span_attributes(step)) for step in map(step_fields, range(RUN_STEPS))]
    tracer, meter = provider.get_tracer("bench"), Meter()
    for _ in range(runs):
        with tracer.start_as_current_span("invoke_agent analyst", attributes=AGENT), meter.steps():
            for name, attributes in steps:
                tracer.start_span(name, attributes=attributes).end()
    require(provider.force_flush(PATIENCE_S * 1000), "OpenTelemetry did not deliver everything")
    return meter.cost(runs * RUN_STEPS)


async def step(lab):
    stack, system = await lab.whole_stack()

    def side(record, recorder, entries_of_run):
        async def take(share):
            runs = lab.size(RUNS, share)
            cost = record(recorder, runs)
            await system.settle()
            await system.new_lines(runs * entries_of_run)
            return cost

        return take

    exporter = OTLPSpanExporter(f"{stack.http_url}/v1/traces", timeout=PATIENCE_S)
    # By default its queue holds 2,048 spans, and it drops the rest.
    provider = new_provider(
        BatchSpanProcessor(exporter, max_queue_size=max(2048, lab.size(RUNS) * RUN_EVENTS))
    )
    try:
        with Ledger(home=stack.home, namespace=NAMESPACE, handle_sigterm=False) as ledger:
            sides = side(_record_steps, ledger, RUN_EVENTS), side(_record_spans, provider, RUN_STEPS + 1)
            ours, theirs = await by_turns(lab.rounds, *sides)
    finally:
        provider.shutdown()

    def figure(name, field, what, beside, target=None):
        return Figure(name, what, "µs", column(ours, field), beside, column(theirs, field), target)

    beside = "an OpenTelemetry SDK span with a batch processor"
    return [
        figure(
            "step", "caller", "the caller's CPU time for one `run.step`", beside, Target(0.2, at_most=True)
        ),
        figure("step-clock", "clock", "the same by the clock, in a loop that never waits", "the same"),
        figure(
            "step-whole",
            "whole",
            "the SDK's whole CPU for each step, sender included",
            "the same, exporter included",
        ),
    ]
