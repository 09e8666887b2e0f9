"""The events of an agent that answers with the help of two tools."""

import json

from tests.support.history import started, step, stopped

QUESTION, ANSWER = "What is the weather in Oslo?", "It is sleeting in Oslo at 12:00."
USAGE = {"input_tokens": 100, "output_tokens": 10, "cost_usd": 0.25}


def replied(run, reply, sent=(), **data):
    return step(run, "chat", kind="model", model="m", input=list(sent), output=reply, usage=USAGE, **data)


def asks_for(*tools):
    calls = [
        {
            "id": name,
            "type": "function",
            "function": {"name": name, "arguments": json.dumps({"city": "Oslo"})},
        }
        for name in tools
    ]
    return {"role": "assistant", "tool_calls": calls}


def used(run, tool, **data):
    return step(run, tool, kind="tool", input={"city": "Oslo"}, **data)


def chat(run="r", question=QUESTION, answer=ANSWER, weather="sleet", **contract):
    sent = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    return [
        started(run, input={"messages": sent}, **contract),
        replied(run, asks_for("get_weather", "get_time"), sent),
        used(run, "get_time", output="12:00"),
        used(run, "get_weather", output=weather),
        replied(run, {"role": "assistant", "content": answer}),
        stopped(run, claim="complete", result=answer),
    ]
