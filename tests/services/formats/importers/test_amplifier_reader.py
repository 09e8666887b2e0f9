import json
from pathlib import PurePath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attestream_contracts.jsontext import encode
from attestream_services.formats.importers import files
from attestream_services.formats.importers.reading import Options
from tests.support.amplifier import TURN, capture, lines, marker

SESSION = lines("s", "session:start", *TURN, "session:end", "session:resume", *TURN)
METADATA = {"format": "context-intelligence", "version": "1.0.0", "status": "completed"}


def read(content, path=None, metadata=None):
    content = content.encode() if isinstance(content, str) else content
    name, reading = files.read(PurePath("/", path or marker("s")), content, Options(), lambda _: metadata)
    assert name == "amplifier"
    return reading


def events(content, **options):
    return json.loads(encode(read(content, **options).events))


def steps(*happened):
    merged = {}
    for event in events(capture("s", *happened)):
        if event["type"] == "run.step":
            merged.setdefault(event["data"]["step_id"], {}).update(event["data"])
    return list(merged.values())


def outcomes(*happened):
    return [(step["name"], step["status"]) for step in steps(*happened)]


def test_a_turn_becomes_iterations_a_model_call_and_a_tool_call():
    first, model, tool, second = steps(*TURN)
    assert (first["kind"], first["status"], first["input"]) == ("note", "completed", "Résume the log")
    assert model["usage"] == {
        "input_tokens": 132,
        "cached_tokens": 30,
        "cache_write_tokens": 100,
        "output_tokens": 5,
        "cost_usd": 0.25,
    }
    assert (tool["name"], tool["input"], tool["output"]["output"]) == ("read", {"path": "log"}, "text")
    assert (second["name"], second["status"], second["output"]) == ("iteration 2", "completed", "Two errors.")
    assert b'"cost_usd":0.250}' in encode(read(capture("s", *TURN)).events)


@pytest.mark.parametrize(
    ("reported", "status"), [("cancelled", "attempted"), ("error", "failed"), (None, "attempted")]
)
def test_a_turn_that_did_not_succeed_is_not_completed_by_what_follows(reported, status):
    ending = (("orchestrator:complete", {"status": reported}), "prompt:complete")
    assert outcomes("provider:request", *ending, "provider:request")[0] == ("iteration", status)


def test_tool_calls_are_paired_and_a_failure_stays_one():
    def call(event, name=None, call_id=None, **data):
        return f"tool:{event}", {"tool_name": name, "tool_call_id": call_id, **data}

    assert outcomes(
        *(call("pre", "raises", "1"), call("pre", "refuses", "2"), call("pre", "hangs", "3")),
        *(
            call("error", None, "1"),
            call("post", None, "1"),
            call("post", None, "2", result={"success": False}),
        ),
        *(call("pre", "same id", "1"), call("post", None, "1")),
        *(
            call("pre", "no id"),
            call("pre", "nor this"),
            call("post", "nor this"),
            call("post", "no pre", "9"),
        ),
    ) == [
        *(("raises", "failed"), ("refuses", "failed"), ("hangs", "attempted"), ("same id", "completed")),
        *(("no id", "attempted"), ("nor this", "completed"), ("no pre", "completed")),
    ]


def test_a_model_call_that_failed_or_has_odd_usage_is_kept_as_it_was():
    (step,) = steps(
        ("llm:response", {"status": "error", "usage": {"input_tokens": -1, "output_tokens": "7"}})
    )
    assert (step["status"], step["usage"]) == ("failed", {"output_tokens": 7})
    assert step["imported"]["data"]["usage"]["input_tokens"] == -1


@pytest.mark.parametrize(
    ("ending", "reasons"),
    [
        ("session:cancelled", ["user_cancelled"]),
        (("session:end", {"status": "completed"}), ["completed"]),
        ("session:end", ["unknown"]),
        (("execution:end", {"status": "completed"}), []),
        ("cancel:completed", []),
    ],
)
def test_only_an_ending_stops_a_run_whatever_the_metadata_says(ending, reasons):
    sent = events(capture("s", *TURN, ending), metadata=json.dumps(METADATA).encode())
    assert [event["data"]["reason"] for event in sent if event["type"] == "run.stopped"] == reasons


@given(st.integers(1, len("".join(SESSION))))
def test_a_capture_cut_anywhere_gives_the_first_events_of_the_whole(size):
    def settled(content):
        return [each | {"data": None} if each["type"] == "run.started" else each for each in events(content)]

    part = "".join(SESSION)[:size]
    assert settled(part) == settled("".join(SESSION))[: len(settled(part))]
    assert read(part).left_out == []
    assert len(events(part)) >= part.count("\n")


def test_a_line_glued_to_a_fragment_is_saved_and_the_fragment_is_a_gap():
    start, prompt, request = SESSION[:3]
    reading = read(start + prompt[:30] + request)
    assert [event.type for event in reading.events] == ["run.started", "run.gap", "run.step"]
    assert [problem.line for problem in reading.left_out] == [2]
    assert reading.events[2].id == read(start + request).events[1].id


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"{}\n", "not an object"),
        (b"\0\0\0\n", "not one whole"),
        (b'{"event":"a:b","data":{"text":"\xe9"}}\n', "not UTF-8"),
        (b'{"event":"a:b","data":{},"timestamp":"01/02/2026"}\n', "'01/02/2026' is not a time"),
        (b'{"a":' * 100_000 + b"\n", "nests too deeply"),
    ],
    ids=lambda value: str(value[:12]),
)
def test_a_bad_line_is_named_with_its_cause_and_costs_only_itself(bad, cause):
    reading = read(SESSION[0].encode() + b"\n" + bad + SESSION[2].encode())
    ((line, message),) = ((problem.line, problem.message) for problem in reading.left_out)
    assert (line, cause in message, len(reading.events)) == (3, True, 3)


def test_text_around_a_capture_is_reported_and_is_no_lost_event():
    clean = capture("s", "session:start", "session:end")
    fenced = read(f"```json\n{clean}```\n")
    assert (fenced.events, [problem.line for problem in fenced.left_out]) == (read(clean).events, [1, 4])


def test_what_python_writes_and_json_lacks_is_mended():
    (step,) = steps(("tool:post", {"result": {"cut": "a\ud83d", "whole": "😀", "n": float("nan")}}))
    assert step["output"] == {"cut": "a\ufffd", "whole": "😀", "n": "NaN"}


def test_equal_lines_without_a_time_are_separate_events_at_the_time_before_them():
    sent = events(capture("s", "session:start", *[("session:resume", {"timestamp": ""})] * 2))
    assert (len({event["id"] for event in sent}), len({event["time"] for event in sent})) == (3, 1)


@pytest.mark.parametrize(
    ("opening", "in_metadata", "parent"),
    [
        (("session:start", {"parent_id": "a"}), "c", "a"),
        (("session:fork", {"parent_id": "", "parent": "b"}), "c", "b"),
        (("session:start", {"parent_id": None}), "c", "c"),
        (("session:start", {"parent_id": "s"}), "", None),
    ],
)
def test_the_parent_is_the_first_that_is_named(opening, in_metadata, parent):
    metadata = json.dumps(METADATA | {"parent_id": in_metadata, "agent_name": "explorer"}).encode()
    (start,) = events(capture("s", opening), metadata=metadata)
    assert start["data"].get("parent") == (parent and {"run": parent, "relation": "spawned"})
    assert start["data"]["role"] == "explorer"


def test_damaged_metadata_is_passed_over_and_another_version_is_refused():
    damaged = read(SESSION[0], metadata=b"")
    assert (len(damaged.events), "damaged" in damaged.notes[0]) == (1, True)
    newer = read(SESSION[0], metadata=json.dumps(METADATA | {"version": "2.0.0"}).encode())
    assert (newer.events, "2.0.0" in newer.problem.message) == ([], True)


def test_the_session_is_named_by_its_folder_else_by_its_lines():
    assert events(SESSION[0], path=marker("folder"))[0]["subject"] == "run/folder"
    assert events(SESSION[0], path="copy.txt")[0]["subject"] == "run/s"
    joined = read(SESSION[0] + capture("t", "session:start"), path="both.jsonl")
    assert "line 2 is of the session 't'" in joined.problem.message


def test_the_log_of_amplifiers_core_is_not_imported_as_well():
    line = {"ts": "", "schema": {"name": "amplifier.log"}, "event": "tool:pre", "session_id": "s", "data": {}}
    reading = read(json.dumps(line), path="-w/sessions/s/events.jsonl")
    assert (reading.events, "no capture" in reading.notes[0]) == ([], True)
