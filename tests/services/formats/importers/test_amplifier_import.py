import json
from collections import Counter

from attestream_contracts.api.queries import ReadLines
from attestream_contracts.jsontext import encode, text_of
from attestream_services.formats.importers.importer import Follower
from attestream_services.formats.importers.reading import Options
from tests.support.amplifier import TURN, capture, lines, marker
from tests.support.history import started

ENDED = ("session:end", {"status": "completed"})


async def entries(ledger, run):
    pages = ledger.client.pages(ledger.name, ReadLines(subject=f"run/{run}", content=True))
    return [json.loads(line) async for page, _ in pages for line in page.splitlines()]


async def test_the_samples_give_their_expected_counts(ledger, samples):
    expected = json.loads((samples / "amplifier/expected.json").read_text())["captures"]
    await ledger.take(samples / "amplifier/projects")
    runs = {run.id: run for run in await ledger.runs()}
    assert runs.keys() == expected.keys()
    for run_id, counts in expected.items():
        run, stored, steps = runs[run_id], await entries(ledger, run_id), await ledger.steps(run_id)
        kinds = Counter(text_of(step["kind"]) for step in steps)
        assert kinds == Counter(note=counts["steps"], tool=counts["tool_calls"], model=counts["model_calls"])
        assert Counter(entry["data"]["imported"]["event"] for entry in stored) == counts["by_event"]
        assert (run.started_at, stored[-1]["time"]) == (counts["first_timestamp"], counts["last_timestamp"])
        assert [text_of(step["child"]) for step in steps if "child" in step] == counts["children_named"]
        ending = ("stopped", "user_cancelled") if counts["cancelled"] else ("open", None)
        assert (run.state, run.stop_reason, run.parent) == (*ending, counts["parent"])
    (usage,) = (run.usage for run in runs.values() if run.usage.input_tokens)
    assert (usage.input_tokens, usage.output_tokens, usage.cost_usd) == (105_607, 5, 0.66016625)


async def test_a_growing_capture_adds_only_its_new_lines_and_ends_like_the_whole(ledger, other_ledger, save):
    whole = capture("s", "session:start", *TURN, "user:interrupt", "session:cancelled", *TURN, ENDED)
    added = 0
    for size in (*range(250, len(whole), 700), len(whole), len(whole)):
        (report,) = await ledger.take(save(marker("s"), whole[:size]))
        added += report.added
        assert report.problems == []
    (at_once,) = await other_ledger.take(save(marker("s"), whole))
    assert (report.status, added) == ("unchanged", at_once.added)
    for namespace in (ledger, other_ledger):
        first, second = await namespace.runs()
        assert (first.id, first.stop_reason, first.cancel.via) == ("s", "user_cancelled", "amplifier")
        assert (second.id, second.parent, second.relation) == ("s.2", "s", "continues")
        assert (second.stop_reason, second.completion_claim) == ("completed", "unresolved")
        assert [(run.step_count, run.usage.input_tokens) for run in (first, second)] == [(4, 132)] * 2


async def test_a_parent_is_stored_before_a_child_that_sorts_first(ledger, save, tmp_path):
    child = "0000-1_foundation:explorer"
    save(marker(child), capture(child, "session:fork", "session:start", parent_id="root"))
    save(marker("root"), capture("root", "session:start"))
    save("-w/sessions/root/events.jsonl", "the core's own log")
    save("-w/sessions/root/context-intelligence/metadata.json", "{")
    reports = await ledger.take(tmp_path)
    assert [(each.subject, len(each.notes)) for each in reports] == [(f"run/{child}", 0), ("run/root", 1)]
    (run,) = (run for run in await ledger.runs() if run.id == child)
    assert (run.parent, run.relation, run.flags) == ("root", "spawned", ())


async def test_a_line_of_megabytes_is_stored_once(ledger, save):
    result = {"output": "0123456789" * 300_000}
    written = lines("s", "session:start", *[("tool:post", {"result": result})] * 2)
    reports = [await ledger.take(save(marker("s"), "".join(written[:count]))) for count in (2, 3, 3)]
    assert [report.added for (report,) in reports] == [2, 1, 0]
    digest = (await entries(ledger, "s"))[1]["data"]["$ledger"]["attachments"]["output"]["digest"]
    assert (await ledger.client.attachment(ledger.name, digest))[1] == encode(result)


async def test_a_line_that_was_edited_since_its_import_is_refused(ledger, save):
    await ledger.take(save(marker("s"), capture("s", *TURN)))
    (report,) = await ledger.take(save(marker("s"), capture("s", *TURN).replace('"log"', '"other"')))
    assert [(problem.line, problem.check) for problem in report.problems] == [(5, "id_conflict")]


async def test_a_line_that_the_ledger_cannot_take_leaves_a_gap_before_the_stop(ledger, save):
    deep = ("tool:post", {"result": json.loads("[" * 200 + "]" * 200)})
    (report,) = await ledger.take(save(marker("s"), capture("s", "session:start", deep, ENDED)))
    assert [(problem.line, problem.check) for problem in report.problems] == [(2, "too_deep")]
    (run,) = await ledger.runs()
    assert (run.stop_reason, run.trace_status, run.events_dropped) == ("completed", "trace-incomplete", 1)


async def test_nothing_is_added_to_another_run_with_the_same_id(ledger, save):
    await ledger.emit(started("live"))
    await ledger.take(save(marker("s"), capture("s", "session:start")))
    headless = "".join(lines("s", "session:start", *TURN)[3:])
    reports = await ledger.take(save(marker("live"), capture("live", *TURN)), save("tail.jsonl", headless))
    assert [(report.status, report.added) for report in reports] == [("failed", 0)] * 2
    assert [run.step_count for run in await ledger.runs()] == [0, 0]


async def test_following_sends_each_line_once_and_tells_each_problem_once(
    ledger, save, tmp_path, monkeypatch
):
    sent, append = [], ledger.client.append

    async def counted(namespace, body, caller):
        sent.extend(json.loads(body))
        return await append(namespace, body, caller)

    async def news(content):
        save(marker("s"), content)
        return [(report.added, len(report.problems)) for report in await follower.import_changes()]

    monkeypatch.setattr(ledger.client, "append", counted)
    follower = Follower(ledger.client, ledger.name, [tmp_path], Options())
    one, two, three = lines("s", "session:start", "tool:pre", "tool:post")
    assert await news(one + two[:40]) == [(1, 0)]
    assert await follower.import_changes() == []
    assert await news(f"{one}{two}{{torn\n") == [(2, 1)]
    assert await news(f"{one}{two}{{torn\n{three}") == [(1, 0)]
    assert len(sent) == 4
