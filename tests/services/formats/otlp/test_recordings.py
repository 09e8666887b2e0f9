"""What real frameworks exported, against what their programs did."""

import json
from random import Random

from attestream_contracts.jsontext import encode
from tests.support.recordings import events_of, log_events_of, runs_of, told
from tests.support.spans import converted


def test_each_recording_tells_the_truth_in_any_order_and_none_is_rounded_up(samples):
    folder, random = samples / "frameworks", Random(1)
    for name, case in json.loads((folder / "truth.json").read_text()).items():
        sent, truth = events_of((folder / name).read_bytes()), case["truth"]
        sent += log_events_of((folder / case["logs"]).read_bytes()) if case["logs"] else []
        runs = runs_of(sent, random)
        said = told(runs)
        assert said == told(runs_of(sent)), name
        if name.startswith("openaibare"):  # each call is a trace of its own, and only the last one answers
            assert said["ends"] == ["unknown", "unknown", "completed"]
        elif case["outcome_derivable"] == "heuristic":
            for end, true_end in zip(said["ends"], truth["outcomes"], strict=True):
                assert end in (true_end, "unknown", "open"), name
        elif case["outcome_derivable"] != "no":
            found = [said[key] for key in ("ends", "calls", "input_tokens", "output_tokens")]
            assert found == [
                truth[key] for key in ("outcomes", "model_calls", "input_tokens", "output_tokens")
            ], name
            assert list(dict.fromkeys(said["prompts"])) == truth["user_prompts"], name
            assert said["answer"] == truth["final_answer"], name
            if not name.startswith("openai"):  # a client of a model has no spans of tools
                assert (said["tools"], len(said["failed"])) == (
                    sorted(truth["tools"]),
                    truth["tool_calls_failed"],
                ), name


def test_each_reported_fault_is_mended(samples):
    folder = samples / "reports"
    expected = json.loads((folder / "expected.json").read_text())
    for file in folder.glob("*.otlp.json"):
        runs = runs_of([json.loads(encode(event)) for event in converted(json.loads(file.read_text()))])
        said, steps = told(runs), [step for run in runs for step in run["steps"]]
        found = (
            said
            | runs[0]
            | {
                "agent_runs": len(runs),
                "model_calls": said["calls"],
                "tool_calls": len(said["tools"]),
                "failed_tool_calls": len(said["failed"]),
                "failed_steps": sum(step["status"] == "failed" for step in steps),
                "run_has_input": said["prompts"][0] is not None,
                "run_has_result": said["answer"] is not None,
            }
        )
        right = {
            key: value for key, value in expected[file.name]["right"].items() if not key.startswith("q=")
        }
        assert {key: found[key] for key in right} == right, file.name
