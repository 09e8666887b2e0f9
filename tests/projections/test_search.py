"""What a search finds, and what its index keeps."""

import json
import random
import unicodedata
from contextlib import closing

import pytest

from attestream_contracts.api.queries import ListRuns
from attestream_projections.runs.lineage import LineageProjection
from attestream_projections.search import index, openings
from tests.projections.folding import OfflineStore, folded
from tests.support.erasure import content_erased, digests_in, erased, files_holding
from tests.support.history import History, started, step, stopped
from tests.support.spans import ERROR, TRACE, agent, chat, events, pairs, run_id, span

FILLER = "and so on " * 300
"""What follows it is beyond the text that is scanned, so only the index can find it."""


def found(store, query):
    return sorted(run.id for run in store.answer("default", ListRuns(q=query)).runs)


def said(role, text):
    return {"role": role, "content": text}


@pytest.fixture(scope="module")
def store():
    call = {"id": "c", "function": {"name": "book", "arguments": json.dumps({"ferry": "Ærøskøbing"})}}
    history = History(
        started("a", input=[said("user", f"{FILLER}When is the last ferry?")]),
        step(
            "a",
            kind="model",
            input=[said("system", "Speak like a harbourmaster")],
            output={"role": "assistant", "tool_calls": [call]},
        ),
        step("a", kind="tool", input={"seats": 4217}, output=json.dumps({"pier": {"name": "Østkaj"}})),
        step("a", kind="tool", status="failed", error={"type": "GaleError", "message": "force nine"}),
        step("a", kind="tool", output="hush") | {"private": ["output"]},
        stopped("a", result={"advice": "Stay ashore"}, summary=f"{FILLER}cancelled sailings"),
        started("b", input={"messages": [said("user", "ferry last")], "locale": f"{FILLER}frisian"}),
        step("b", output='{"cut": "short\\nat \\u9000\\u6b3e'),
    )
    with folded(LineageProjection, history.commits) as store:
        yield store


@pytest.mark.parametrize(
    "query",
    ["WHEN", "harbourmaster", "ærøskøbing", "4217", "østkaj", "GaleError nine", "ashore sailings", "harbour"],
)
def test_any_word_of_a_prompt_an_answer_a_tool_or_an_error_is_found(store, query):
    assert found(store, query) == ["a"]


@pytest.mark.parametrize(
    ("query", "runs"),
    [
        ("last ferry", ["a", "b"]),
        ('"last ferry"', ["a"]),
        ("“FERRY   last”", ["b"]),
        ('"last ferry" frisian', []),
        ('"harbour"', []),
        ('"nine stay"', []),
        ('"last ferry', ["a", "b"]),
        ("frisian 退款", ["b"]),
        *(
            (word, [])
            for word in ("hush", "content", "assistant", "u9000", "ferry OR x", "NEAR(a)", "text:*")
        ),
    ],
)
def test_phrases_keep_their_order_and_nothing_else_is_syntax(store, query, runs):
    assert found(store, query) == runs


@pytest.mark.parametrize(
    ("text", "present", "absent"),
    [
        ("请查询退款进度，谢谢", ["退款", "退", "查询退款进度", '"退款进度"'], ["款退"]),
        ("荷物はiPhoneのｶﾀｶﾅで届きます", ["荷物", "iphone", "カタカナ", "届き"], ["物荷"]),
        ("ฉันต้องการคืนเงินวันนี้", ["คืนเงิน", "ต้องการ"], ["เงินคืน"]),
        ("환불을 요청합니다", ["환불", "요청"], ["불환"]),
        ("मुझे किताब चाहिए।", ["किताब", "चाहिए"], ["कुतुब"]),
        ("أُرِيدُ استرداد، ВОЗВРАТ", ["أريد", "استرداد", "возврат"], ["врат"]),
        (unicodedata.normalize("NFD", "İzmir’s Straße—café 🎉"), ["izmir", "strasse", "café", "🎉"], ["🎈"]),
        ("x a.b@example.org " + "long" * 900, ["x", "a.b@example.org", "long" * 50], ["a.c@example.org"]),
    ],
)
def test_words_are_found_in_any_script(text, present, absent):
    with folded(LineageProjection, History(started("r"), step("r", output=text)).commits) as store:
        assert [query for query in present + absent if found(store, query)] == present


def test_a_history_that_is_sent_again_is_not_indexed_again():
    turns = [said(("user", "assistant")[n % 2], f"turn{n} {FILLER[:250]}") for n in range(20)]
    calls = [step("r", kind="model", input=turns[:n], output=turns[n]) for n in range(1, 20, 2)]
    commits = History(started("r"), *calls).commits
    with folded(LineageProjection, commits[:5]) as store:
        store.fold(commits)
        (chars,) = store.db.execute("SELECT sum(chars) FROM shards").fetchone()
        assert chars == sum(len(turn["content"]) for turn in turns)
        assert found(store, "turn0 turn19") == ["r"]


def test_each_run_of_a_trace_is_found_by_its_own_words_in_any_order_of_spans():
    def asked(*texts):
        return {"gen_ai.input.messages": json.dumps([said("user", text) for text in texts])}

    raised = [{"name": "exception", "attributes": pairs({"exception.message": "kelp in the screw"})}]
    spans = [
        *(agent(1), chat(2, 1, attributes=asked("tides", "outer"))),
        *(
            agent(3, 1),
            chat(4, 3, attributes=asked("inner", "tides")),
            span(5, 3, status=ERROR, events=raised),
        ),
    ]
    for seed in range(5):
        random.Random(seed).shuffle(spans)
        with folded(LineageProjection, []) as store:
            for commit in History(*events(*spans)).commits:
                store.fold([commit])
            assert found(store, "tides") == [run_id(1), run_id(3)]
            assert (found(store, "outer"), found(store, "inner kelp")) == ([run_id(1)], [run_id(3)])


def test_a_search_reads_every_shard_and_only_its_own_namespace(monkeypatch):
    monkeypatch.setattr(index, "MAX_SHARD_CHARS", 20)
    history = History(*(sent for n in "abc" for sent in (started(n), step(n, output=f"shared own{n}"))))
    with folded(LineageProjection, []) as store:
        for commit in history.commits:
            store.fold([commit])
        assert store.db.execute("SELECT count(*) FROM shards").fetchone() == (3,)
        assert (found(store, "shared"), found(store, "ownb shared")) == (["a", "b", "c"], ["b"])
        assert store.answer("other", ListRuns(q="shared")).total == 0


@pytest.mark.parametrize("waiting", [0, 7, 1000])
def test_any_part_of_an_opening_is_found_however_many_wait_outside_the_index(monkeypatch, waiting):
    monkeypatch.setattr(openings, "MAX_WAITING_TEXTS", waiting)
    rng = random.Random(waiting)
    said = {str(n): ["".join(rng.choices("xyzж退", k=9)) for _ in range(2)] for n in range(40)}
    starts = [started(run, input=texts[0]) for run, texts in said.items()]
    stops = [stopped(run, summary=texts[1]) for run, texts in said.items()]
    with folded(LineageProjection, []) as store:
        for commit in History(*starts, *stops).commits:
            store.fold([commit])
        for _ in range(200):
            part = rng.choice(rng.choice(list(said.values())))[rng.randrange(4) :][: rng.randint(1, 6)]
            assert found(store, part) == sorted(run for run, texts in said.items() if part in " ".join(texts))


@pytest.mark.parametrize("query", [ListRuns(q="uokk"), ListRuns(label=("animal=quokka",))])
def test_finding_one_run_takes_no_more_work_among_many(monkeypatch, query):
    monkeypatch.setattr(openings, "MAX_WAITING_TEXTS", 0)

    def work(others):
        probe, done = started("probe", input="quokka", labels={"animal": "quokka"}), []
        with folded(
            LineageProjection, History(probe, *(started(f"r{n}") for n in range(others))).commits
        ) as store:
            store.db.set_progress_handler(lambda: done.append(1), 1)
            assert store.answer("default", query).total == 1
        return len(done)

    assert work(500) < 1.5 * work(5)


@pytest.mark.parametrize("seed", range(3))
def test_an_erasure_leaves_no_three_letters_of_an_opening(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(openings, "MAX_WAITING_TEXTS", 0)
    rng, history, kept, gone = random.Random(seed), History(), {}, []
    with closing(OfflineStore(LineageProjection, tmp_path / "store")) as store:
        for number in range(40):
            kept[str(number)] = word = "".join(map(chr, rng.sample(range(0x4E00, 0x9F00), 3)))
            history.add(started(str(number), input=f"x {word}"))
            store.fold(history.commits)
            if rng.random() < 0.4:
                history.add(content_erased(f"run/{(run := rng.choice(list(kept)))}"))
                store.fold(history.commits)
                gone.append(kept.pop(run))
            if store.cursor.unpurged and rng.random() < 0.4:
                store.purge()
                assert [word for word in gone if files_holding(tmp_path, word[1:])] == []
        assert all(found(store, word) == [run] for run, word in kept.items())


LARGE = "and so on " * 7000


def left_of(store, folder, *words):
    """Those that the files hold after a purge. FTS5 stores the start of a word with its neighbour."""
    assert store.cursor.unpurged
    store.purge()
    return [word for word in words if files_holding(folder, word[2:])]


@pytest.mark.parametrize("shard_chars", [30, 10**6])
def test_an_erasure_leaves_no_word_in_the_file_and_takes_no_other_runs(tmp_path, monkeypatch, shard_chars):
    monkeypatch.setattr(index, "MAX_SHARD_CHARS", shard_chars)
    words = ["aardvark", "bandicoot", "capybara", "dormouse", "echidna"]
    history = History(
        *(started("kept"), step("kept", output="shared quokka")),
        started("gone", input="aardvark shared"),
        step("gone", kind="model", input=[said("user", "bandicoot")], output=f"{LARGE}capybara"),
        step("gone", status="failed", error="dormouse"),
        *events(agent(1), chat(2, 1, attributes={"input.value": "echidna"})),
    )
    with closing(OfflineStore(LineageProjection, tmp_path / "store")) as store:
        for commit in history.commits:
            store.fold([commit])
        assert all(found(store, word) and files_holding(tmp_path, word[2:]) for word in words)
        history.add(content_erased("run/gone"), content_erased(f"otel/{TRACE}"), step("gone", output="late"))
        store.fold(history.commits)
        assert [word for word in words if found(store, word)] == []
        assert left_of(store, tmp_path, *words, "quokka") == ["quokka"]
        history.add(step("kept", output="wombat"))
        store.fold(history.commits)
        assert (found(store, '"shared quokka" wombat'), found(store, "late")) == (["kept"], ["gone"])
        assert found(store, "shared") == ["kept"]


def test_erasure_by_age_keeps_the_history_that_a_later_call_repeats():
    first, second = said("user", "aardvark"), said("user", "bandicoot")
    calls = (step("r", kind="model", input=sent) for sent in ([first, second], [second]))
    with folded(
        LineageProjection, History(started("r"), *calls, content_erased("run/r", through=2)).commits
    ) as store:
        assert (found(store, "aardvark"), found(store, "bandicoot")) == ([], ["r"])


def test_a_large_field_that_is_erased_by_its_digest_leaves_the_index(tmp_path):
    history = History(started("r"), *(step("r", error=LARGE + word) for word in ("aardvark", "bandicoot")))
    history.add(erased(digests_in(history.lines)[0]))
    with closing(OfflineStore(LineageProjection, tmp_path / "store")) as store:
        store.fold(history.commits)
        assert (found(store, "aardvark"), found(store, "bandicoot")) == ([], ["r"])
        assert left_of(store, tmp_path, "aardvark", "bandicoot") == ["bandicoot"]


def test_a_field_too_large_for_its_commit_is_searched_unless_it_is_private(api):
    text = "and so on " * 450_000
    api.record(started("r"), step("r", output=f"{text}aardvark"))
    api.record(step("r", output=f"{text}bandicoot") | {"private": ["output"]})
    api.record(step("r", output=f"{LARGE}capybara") | {"private": ["output"]})
    assert [api.read("/runs", q=word)["total"] for word in ("aardvark", "bandicoot", "capybara")] == [1, 0, 0]
