import json
import random
import re
from base64 import urlsafe_b64encode

import pytest

from attestream_contracts.api.queries import GetRun, ListRuns, ListSteps
from attestream_contracts.jsontext import encode
from attestream_contracts.messages.reading import messages_in
from attestream_contracts.spans.views import recorded_run
from attestream_projections.runs.lineage import LineageProjection
from attestream_services.formats.otlp.logs import OrdinaryLog, log_events
from attestream_services.formats.otlp.wire import json_batches
from tests.projections.folding import folded
from tests.support.erasure import content_erased
from tests.support.history import History
from tests.support.spans import TRACE, agent, chat, events, log_record, logs_request, run_id

DETAILS = "gen_ai.client.inference.operation.details"


def converted(*records):
    return list(log_events(json_batches(json.dumps(logs_request(*records)).encode(), "logs")))


def logged(*records):
    return [json.loads(encode(event)) for event in converted(*records)]


def choice(span, reason, text="Sunny.", at=9):
    body = {"finish_reason": reason, "message": {"role": "assistant", "content": text}}
    return log_record(span, "gen_ai.choice", body, at)


def said(span, role, text, at):
    return log_record(span, f"gen_ai.{role}.message", {"content": text}, at)


def details(span, reason):
    asked = [{"role": "user", "parts": [{"type": "text", "content": "Weather?"}]}]
    answer = [
        {"role": "assistant", "parts": [{"type": "text", "content": "Sunny."}], "finish_reason": reason}
    ]
    return log_record(
        span, DETAILS, attributes={"gen_ai.input.messages": asked, "gen_ai.output.messages": answer}
    )


@pytest.mark.parametrize("form", ["messages", "details"])
@pytest.mark.parametrize(
    ("reason", "outcome"), [("stop", "completed"), ("length", "budget_exhausted"), ("tool_calls", "unknown")]
)
def test_records_give_a_run_its_prompt_answer_and_outcome_in_any_order(form, reason, outcome):
    history = [said(3, "user", "Hello", 1), said(3, "assistant", "Hi", 2)] if form == "messages" else []
    records = (
        [*history, said(3, "user", "Weather?", 3), choice(3, reason)] if history else [details(3, reason)]
    )
    sent, chance = (
        [*events(agent(1), chat(2, 1), chat(3, 2, used=5)), *logged(*records)],
        random.Random(reason),
    )
    for _ in range(6):
        ledger = History(*chance.sample(sent, len(sent)))
        with folded(LineageProjection, []) as store:
            for commit in ledger.commits:
                store.fold([commit])
            run = store.answer("default", GetRun(run=run_id(1)))
            steps = store.answer("default", ListSteps(run=run_id(1))).steps
        assert (run.stop_reason, bytes(run.contract["input"])) == (outcome, b'"Weather?"')
        assert bytes(run.result) == (b"null" if outcome == "unknown" else b'"Sunny."')
        texts = [message.text for message in messages_in(steps[-1]["input"], "user")]
        assert texts == [*(["Hello", "Hi"] if history else []), "Weather?"]
        offline = recorded_run(ledger.records[f"otel/{TRACE}"], run_id(1))
        assert (offline.view.stop_reason, offline.view.result) == (outcome, run.result)
        assert list(offline.steps()) == steps


def test_a_record_lowers_its_spans_ending_and_never_raises_it():
    def outcome(of_span, of_record):
        call = chat(2, 1, attributes={"gen_ai.response.finish_reasons": [of_span]})
        ledger = History(*events(agent(1), call), *logged(choice(2, of_record)))
        return recorded_run(ledger.records[f"otel/{TRACE}"], run_id(1)).view.stop_reason

    assert outcome("stop", "content_filter") == outcome("content_filter", "stop") == "policy_stop"


def test_records_alone_make_no_run():
    with folded(LineageProjection, History(*logged(choice(2, "stop"))).commits) as store:
        assert store.answer("default", ListRuns()).total == 0


def test_what_is_said_is_masked_content_and_no_part_of_an_id():
    [one], [other] = logged(said(2, "user", "password=hunter22", 1)), logged(said(2, "user", "Hello", 1))
    assert (one["id"], "hunter22" in json.dumps(one)) == (other["id"], False)
    [both] = logged(details(2, "length"))
    assert ["Weather" in json.dumps(both["data"][field]) for field in ("input", "attributes")] == [
        True,
        False,
    ]
    assert both["data"]["ending"] == "budget_exhausted"


def test_a_record_that_cannot_be_kept_costs_only_itself():
    ordinary, unplaced = log_record(2, "", "disk is full"), choice(2, "stop") | {"traceId": ""}
    first, second, kept = converted(ordinary, unplaced, choice(2, "stop"))
    assert (type(first), "traceId" in second.message, kept.type) == (OrdinaryLog, True, "otel.log")


def test_ids_and_bytes_may_be_unpadded_url_safe_base64():
    def written(value):
        return urlsafe_b64encode(value).decode().rstrip("=")

    ids = {"traceId": written(b"\xfb\xff" * 8), "spanId": written(b"\xff" * 8)}
    blob = {"key": "blob", "value": {"bytesValue": written(b"\xfb\xff")}}
    [span], [record] = events(agent(1) | ids | {"attributes": [blob]}), logged(choice(1, "stop") | ids)
    for data in (span["data"], record["data"]):
        assert (data["trace_id"], data["span_id"]) == ("fbff" * 8, "ff" * 8)
    assert span["data"]["attributes"]["blob"] == {"base64": "+/8="}


def test_an_erasure_takes_what_records_said_and_leaves_the_outcome_and_the_cost():
    asked = log_record(
        2, "gen_ai.user.message", {"content": {"role": "user", "parts": [{"text": "Weather?"}]}}
    )
    call = chat(2, 1, 10**6, {"gen_ai.request.model": "gpt-4o-mini"})
    ledger = History(*logged(asked, choice(2, "length")), *events(agent(1), call))
    with folded(LineageProjection, ledger.commits) as store:
        before = store.answer("default", GetRun(run=run_id(1)))
        ledger.add(content_erased(f"otel/{TRACE}"))
        store.fold(ledger.commits[-1:])
        after = [store.answer("default", query(run=run_id(1))) for query in (GetRun, ListSteps)]
        assert store.answer("default", ListRuns(q="weather")).total == 0
    assert (bytes(before.contract["input"]), before.usage.cost_usd) == (b'"Weather?"', 0.15)
    assert (after[0].stop_reason, after[0].usage) == ("budget_exhausted", before.usage)
    assert not re.search(b"Weather|Sunny", encode(after))
