import json

import pytest

from tests.support.history import configured
from tests.support.spans import TRACE, agent, chat, log_record, logs_request, request, run_id


@pytest.fixture
def export(stack, namespace):
    def post(signal, body):
        kind = "application/x-protobuf" if isinstance(body, bytes) else "application/json"
        headers = {"Content-Type": kind, "Attestream-Namespace": namespace}
        content = body if isinstance(body, bytes) else json.dumps(body)
        return stack.http.post(f"/v1/{signal}", content=content, headers=headers)

    return post


def turns(*texts, at=1):
    roles = ["user", "assistant"] * len(texts)
    asked = [
        log_record(2, f"gen_ai.{role}.message", {"content": text}, at)
        for role, text in zip(roles, texts[:-1], strict=False)
    ]
    return [
        *asked,
        log_record(2, "gen_ai.choice", {"finish_reason": "stop", "message": {"content": texts[-1]}}, at),
    ]


def said(api):
    return [message["text"] for message in api.read(f"/runs/{run_id(1)}/messages")["messages"]]


@pytest.mark.parametrize("private", [[], ["input", "output"]])
def test_records_of_one_instant_sent_one_by_one_and_twice_read_as_one_conversation(api, export, private):
    api.record(configured(private_fields=private))
    texts = ["Where is my parcel?", "Which one? " * 10_000, "The blue one.", "It comes on Monday."]
    for record in turns(*texts) * 2:
        assert export("logs", logs_request(record)).json() == {}
    export("traces", request(agent(1), chat(2, 1)))
    assert api.get(f"/chains/otel/{TRACE}").text.count('"otel.log"') == 4
    assert said(api) == texts
    assert api.read(f"/runs/{run_id(1)}")["stop_reason"] == "completed"
    assert api.read("/runs", q="blue which")["total"] == (0 if private else 1)


def test_the_answer_says_what_was_not_kept(export):
    ordinary = log_record(2, "", "disk is full")
    answer = export("logs", logs_request(ordinary))
    assert (answer.status_code, answer.json()["partialSuccess"]["rejectedLogRecords"]) == (200, "1")
    assert export("logs", logs_request(turns("Hi")[0] | {"spanId": ""})).status_code == 400
    assert "/v1/logs" in export("traces", logs_request(ordinary)).json()["message"]


def test_a_collectors_file_of_both_signals_is_imported_once(api, cli, tmp_path):
    lines = [*map(logs_request, turns("Hello?", "Hi.")), request(agent(1), chat(2, 1))]
    (tmp_path / "otel.json").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    for _ in range(2):
        assert cli("import", tmp_path / "otel.json").code == 0
    assert (said(api), api.get("/log").text.count("\n")) == (["Hello?", "Hi."], 4)


def test_the_recordings_of_openais_instrumentation(api, export, samples):
    folder = samples / "frameworks"
    truth = json.loads((folder / "truth.json").read_text())["openai-tool_error.pb"]["truth"]
    assert export("traces", (folder / "openai-tool_error.pb").read_bytes()).status_code == 200
    assert export("logs", (folder / "openai-tool_error.logs.pb").read_bytes()).content == b""
    [run] = api.read("/runs")["runs"]
    assert ([run["contract"]["input"]], run["result"]) == (truth["user_prompts"], truth["final_answer"])
    assert (run["usage"]["cost_usd"] > 0, run["usage"]["unpriced_calls"]) == (True, 0)
