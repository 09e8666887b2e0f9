"""Captures as Amplifier writes them, from its documented rules. It shares no code with the product."""

import json


def lines(session, *events, **common):
    """Each event is a name, or a name and its data. They lie one second apart."""
    written = []
    for second, event in enumerate(events):
        name, data = (event, {}) if isinstance(event, str) else event
        time = f"2026-05-01T12:{second // 60:02}:{second % 60:02}.123456789+00:00"
        data = {"session_id": session, "timestamp": time, **common, **data}
        line = {"data": data, "event": name, "timestamp": data["timestamp"], "workspace": "-w"}
        written.append(json.dumps(line, sort_keys=True, separators=(",", ":")) + "\n")
    return written


def capture(session, *events, **common):
    return "".join(lines(session, *events, **common))


def marker(session, project="-w"):
    return f"{project}/sessions/{session}/context-intelligence/events.jsonl"


USAGE = {"input_tokens": 2, "cache_write_tokens": 100, "cache_read_tokens": 30, "output_tokens": 5}
TURN = (
    ("prompt:submit", {"prompt": "Résume the log"}),
    ("provider:request", {"iteration": 1}),
    ("llm:response", {"model": "m", "status": "ok", "usage": USAGE | {"cost_usd": "0.250"}}),
    ("content_block:end", {"usage": USAGE}),
    ("tool:pre", {"tool_name": "read", "tool_call_id": "a", "tool_input": {"path": "log"}}),
    ("tool:post", {"tool_call_id": "a", "result": {"success": True, "output": "text"}}),
    ("provider:request", {"iteration": 2}),
    ("orchestrator:complete", {"status": "success"}),
    ("prompt:complete", {"response": "Two errors."}),
)
