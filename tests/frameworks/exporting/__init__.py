"""Agents of the real frameworks that know nothing of attestream, and export their spans over OTLP."""

from uuid import uuid4

from opentelemetry import propagate, trace
from pydantic import BaseModel

SCENARIOS = {}
PROMPT, ANSWER = "Weather in Oslo?", "Sleet."


class Forecast(BaseModel):
    sky: str


def scenario(*replies, ends="completed", **truth):
    """The model's script, and what the runs must say: `ends` has an outcome for each invocation.

    It is `unknown` where the spans of two different endings are alike. The rest is the number of `runs`, the
    `tools` that ran, the `failed` ones, the `prompt` and the `answer`, and what the program `raises`.
    """

    def register(program):
        name = f"{program.__module__.rpartition('.')[2]}.{program.__name__}"
        SCENARIOS[name] = program, replies, {"ends": ends.split(), **truth}
        return program

    return register


def request_from_another_service():
    """The span of a web request whose caller exports elsewhere."""
    caller = propagate.extract({"traceparent": f"00-{uuid4().hex}-{'ab' * 8}-01"})
    return trace.get_tracer("web").start_as_current_span(
        "POST /chat", caller, trace.SpanKind.SERVER, {"user.id": "ann"}
    )
