"""A run reads as what was said in it, and never as more than that."""

import json
import re

from playwright.sync_api import expect

from tests.support.chats import ANSWER, QUESTION, asks_for, chat, replied, used
from tests.support.erasure import content_erased
from tests.support.history import spawned_by, started, step, stopped


def test_a_run_opens_as_its_question_its_tool_calls_and_its_answer(tab, api):
    api.record(*chat(), *chat("expert", "Is it cold?", "Yes.", parent=spawned_by("r")))
    api.read("/runs/r")
    tab.open("runs/r")
    expect(tab.page.get_by_role("heading", level=1)).to_have_text(QUESTION)
    expect(tab.page.locator(".turn .prose")).to_have_text([QUESTION, ANSWER])
    expect(tab.page.locator(".turn strong")).to_have_text(["User", "Answer"])
    calls = tab.page.locator(".tool-call")
    expect(calls).to_have_text(
        [re.compile(r"get_weather\s*city: Oslo\s*sleet"), re.compile("get_time.*12:00")]
    )
    expect(tab.main).to_contain_text("Tokens200 in, 20 outCost$0.50With runs below440 tokens, $1.00")
    expect(tab.card("Runs below")).to_contain_text(re.compile(r"Is it cold\?.*220 tokens, \$0.50"))

    calls.first.locator("summary").click()
    expect(calls.first.locator("pre")).to_have_text(['{ "city": "Oslo" }', "sleet"])
    calls.first.get_by_role("link", name="Step 3").click()
    expect(tab.card("get_weather")).to_contain_text("sleet")


def test_what_went_wrong_shows_as_it_happens_and_is_never_called_an_answer(tab, api):
    api.record(started("r", input=QUESTION), replied("r", asks_for("get_weather", "get_time")))
    api.read("/runs/r")
    tab.open("runs/r")
    results = tab.page.locator(".returned")
    expect(results).to_have_text(["No result yet"] * 2)
    cut = {"choices": [{"message": {"role": "assistant", "content": "It is"}, "finish_reason": "length"}]}
    api.record(used("r", "get_weather", status="failed", error="No such city"), replied("r", cut))
    api.record(stopped("r", "error", summary="The reply broke off."))
    expect(results).to_have_text(["FailedNo such city", "No result was recorded"])
    expect(tab.page.locator(".ending")).to_have_text("FailedThe reply broke off.")
    expect(tab.page.locator(".turn").last).to_contain_text(
        re.compile("^Assistant.*Cut off at the token limit")
    )

    api.record(content_erased("run/r"))
    expect(tab.card("Conversation")).to_contain_text("Its content was erased")
    expect(tab.main).not_to_contain_text(re.compile("Oslo|No such city"))


def test_a_conversation_joins_its_runs(tab, api):
    labels = {"conversation": "sess/42"}
    api.record(*chat("first", labels=labels))
    api.record(started("second", input="And in Bergen?", labels=labels), stopped("second", "timed_out"))
    api.read("/runs/second")
    tab.open("runs/second")
    tab.link("All runs of this conversation").click()
    expect(tab.page.locator(".turn .prose")).to_have_text([QUESTION, ANSWER, "And in Bergen?"])
    expect(tab.page.locator(".ending")).to_have_text(["Completedfirst", "Timed outsecond"])
    expect(tab.main).to_contain_text("Runs2Tokens200 in, 20 outCost$0.50")


def test_a_long_conversation_says_that_there_is_more(tab, api):
    replies = (step("r", "chat", kind="model", output=f"Reply {n}") for n in range(250))
    api.record(started("r", input="Go on"), *replies, stopped("r", claim="complete"))
    api.read("/runs/r")
    tab.open("runs/r")
    expect(tab.main).to_contain_text("These are the first 200 messages.")
    expect(tab.page.locator(".answer")).to_have_count(0)
    tab.button("Show more").click()
    expect(tab.page.locator(".answer .prose")).to_have_text("Reply 249")


def test_a_note_and_a_score_are_added_and_change_no_outcome(tab, api):
    api.record(started("r", input=QUESTION), stopped("r", "error"))
    api.read("/runs/r")
    tab.open("runs/r")
    tab.button("Add").click()
    tab.button("Add it").click()
    expect(tab.page.locator("dialog").get_by_role("alert")).to_contain_text("a note, a score or a label")
    given = {
        "Note": "Wrong city.",
        "Score": "0",
        "What it rates": "accuracy",
        "Label to find it by": "review=a=b",
    }
    for label, text in given.items():
        tab.page.get_by_label(label, exact=True).fill(text)
    tab.button("Add it").click()
    expect(tab.card("Notes and scores")).to_contain_text("accuracy0review=a=bWrong city.")
    expect(tab.outcome).to_have_text("Failed")
    tab.link("review=a=b").click()
    expect(tab.page.locator(".row-link")).to_have_text([QUESTION])


def test_a_rerun_is_not_taken_for_real_work(tab, api):
    replayed = step("again", "send_mail", kind="tool", replayed=True)
    api.record(*chat(), started("again", input=QUESTION, rerun_of="r"), replayed)
    api.read("/runs/again")
    tab.open("runs/again/timeline?step=1")
    expect(tab.main.locator(".callout")).to_contain_text("A rerun that has made no real call")
    expect(tab.card("send_mail").locator(".badge")).to_have_text("Replayed")
    api.record(step("again", "send_mail", kind="tool"))
    expect(tab.main.locator(".callout")).to_contain_text("A rerun that went live")
    tab.open("runs")
    expect(tab.page.locator("tbody tr").first).to_contain_text("rerun, went live")


def test_no_title_is_json_or_a_random_id(tab, api):
    inputs = [
        {"question": "Why?"},
        {"messages": [["user", "Why?"]]},
        json.dumps({"messages": [{"type": "human", "content": "Why?"}]}),
        {"order": 7, "why": "late"},
        None,
    ]
    for number, each in enumerate(inputs):
        api.record(started(f"{number:032x}", input=each, role="support"))
    api.read("/runs")
    tab.open("runs")
    expect(tab.page.locator(".row-link")).to_have_text(["support", "order: 7, why: late", *["Why?"] * 3])


def test_what_each_framework_exports_reads_at_a_glance(tab, stack, samples):
    folder, prefix = samples / "frameworks", tab.namespace
    truths = json.loads((folder / "truth.json").read_text())
    for file in sorted(folder.glob("*-success.pb")):
        tab.namespace, truth = f"{prefix}-{file.stem}", truths[file.name]["truth"]
        headers = {"Content-Type": "application/x-protobuf", "Attestream-Namespace": tab.namespace}
        for route, body in {"traces": file, "logs": file.with_suffix(".logs.pb")}.items():
            if body.exists():
                stack.http.post(f"/v1/{route}", content=body.read_bytes(), headers=headers).raise_for_status()
        runs = stack.http.get(f"/api/v1/{tab.namespace}/runs?after=latest").json()["runs"]
        tab.open(f"runs/{runs[0]['id']}")
        expect(tab.page.get_by_role("heading", level=1)).to_have_text(truth["user_prompts"][0])
        expect(tab.page.locator(".tool-call code")).to_have_text(["get_weather", "get_time"])
        expect(tab.page.locator(".answer .prose")).to_have_text(truth["final_answer"])
        expect(tab.page.locator(".answer")).to_be_in_viewport(ratio=1)
        # Without an enclosing span each call is a run, and the last has only its own tokens.
        tokens = runs[0]["usage"] if len(runs) > 1 else truth
        expect(tab.main).to_contain_text(f"{tokens['input_tokens']} in, {tokens['output_tokens']} out")
