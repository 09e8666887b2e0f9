"""What a search finds, and what its index keeps."""

import json
import random
import unicodedata

import pytest

from attestream_contracts.api.queries import ListRuns
from attestream_projections.runs.lineage import LineageProjection
from attestream_projections.search import index
from tests.projections.folding import folded
from tests.support.history import History, started, step, stopped
from tests.support.spans import ERROR, agent, chat, events, pairs, run_id, span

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
