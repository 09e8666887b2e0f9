"""What the runs of a framework's spans say that its program did."""

import json

from attestream_contracts.api.queries import ListRuns, ListSteps
from attestream_contracts.jsontext import encode
from attestream_contracts.log.entry import Commit
from attestream_projections.runs.lineage import LineageProjection
from attestream_services.formats.otlp.logs import log_events
from attestream_services.formats.otlp.protobuf import parse_log_record, parse_span, protobuf_batches
from attestream_services.formats.otlp.spans import span_events
from tests.projections.folding import folded, relinked
from tests.support.history import History


def events_of(protobuf):
    return [json.loads(encode(event)) for event in span_events(protobuf_batches(protobuf), parse_span)]


def log_events_of(protobuf):
    return [
        json.loads(encode(each)) for each in log_events(protobuf_batches(protobuf, "logs"), parse_log_record)
    ]


def runs_of(events, random=None):
    """Oldest first, each with its `steps`. With `random`, the events come in any order and batches."""
    return runs_in(History(*(random.sample(events, len(events)) if random else events)).commits, random)


def runs_in(commits, random=None):
    with folded(LineageProjection, []) as store:
        end = 0
        while end < len(commits):
            end += random.randint(1, 4) if random else len(commits)
            store.fold(commits[:end])

        def ask(query):
            return json.loads(encode(store.answer("default", query)))

        runs = reversed(ask(ListRuns())["runs"])
        return [run | {"steps": ask(ListSteps(run=run["id"]))["steps"]} for run in runs]


def of_the_first_release(events):
    """Commits that hold these spans as it stored them: inline, and with only the fields that it knew."""
    entry = json.loads(History(events[0]).lines[0]) | {"format": 1}
    known = {
        "trace_id",
        "span_id",
        "parent_span_id",
        "name",
        "start_time",
        "end_time",
        "status",
        "error_type",
    }
    known |= {"input", "output", "attributes"}
    entries = [
        entry | {"id": sent["id"], "data": {name: sent["data"][name] for name in known & sent["data"].keys()}}
        for sent in events
    ]
    return [relinked(Commit(1, f"attest.log.default.otel.{events[0]['data']['trace_id']}", b""), *entries)]


def without_seq(runs):
    """All that the order of arrival must not change."""
    return [run | {"steps": [step | {"seq": None} for step in run["steps"]]} for run in runs]


def told(runs):
    invocations = [run for run in runs if run["parent"] is None]
    steps = [step for run in runs for step in run["steps"]]
    tools = [step for step in steps if step["kind"] == "tool" and step["status"] != "attempted"]
    return {
        "ends": [run["stop_reason"] or run["state"] for run in invocations],
        "runs": len(runs),
        "prompts": [run["contract"].get("input") for run in invocations],
        "answer": invocations[-1]["result"],
        "calls": sum(step["kind"] == "model" for step in steps),
        "tools": sorted(step["name"] for step in tools),
        "failed": sorted(step["name"] for step in tools if step["status"] == "failed"),
        **{name: sum(run["usage"][name] for run in runs) for name in runs[0]["usage"]},
    }
