"""A dialog acts on what it names, once, and only while that makes sense."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.history import event, spawned_by, started, step, stopped
from tests.support.proposals import proposed


@pytest.fixture
def dialog(tab):
    return tab.page.get_by_role("dialog")


def lose_next_answer(tab):
    def deliver_and_drop(route):
        route.fetch()
        route.abort()

    tab.expect_errors("net::ERR_", "409")
    tab.page.route("**/events", deliver_and_drop, times=1)


def miss_all_notices(tab):
    tab.page.route("**/live", lambda route: None)


@pytest.mark.parametrize("is_live", [True, False])
def test_a_cancel_names_its_run_and_is_not_sent_after_its_end(tab, api, dialog, is_live):
    api.record(started("r", input="Count the stock"))
    api.read("/runs")
    if not is_live:
        miss_all_notices(tab)
    tab.open("runs/r")
    tab.button("Cancel").click()
    expect(dialog.locator(".about")).to_have_text("Count the stockr")
    tab.page.get_by_label("Reason").fill("Too slow.")
    api.record(stopped("r", "error"))
    if is_live:
        expect(tab.button("Request cancellation")).to_be_disabled()
    tab.page.keyboard.press("Enter")
    expect(dialog.get_by_role("alert")).to_contain_text(re.compile("has ended.*Failed"))
    assert api.read("/runs/r")["cancel"] is None


def test_an_edited_retry_after_a_lost_answer_says_that_it_is_recorded(tab, api, dialog):
    api.record(started("r"))
    api.read("/runs")
    tab.open("runs/r")
    tab.button("Cancel").click()
    lose_next_answer(tab)
    for reason, told in {"First words": "does not answer", "Other words": "already recorded"}.items():
        tab.page.get_by_label("Reason").fill(reason)
        tab.button("Request cancellation").click()
        expect(dialog.get_by_role("alert")).to_contain_text(told)
    assert api.read("/runs/r")["cancel"]["reason"] == "First words"

    tab.button("Close").click()
    api.record(stopped("r", "cancelled"))
    tab.button("Continue").click()
    lose_next_answer(tab)
    for name, told in {"one": "does not answer", "two": "already recorded"}.items():
        tab.page.get_by_label("Id of the new run").fill(name)
        tab.page.keyboard.press("Enter")
        expect(dialog.get_by_role("alert")).to_contain_text(told)
    assert [run["id"] for run in api.read("/runs", parent="r")["runs"]] == ["one"]


def test_a_dialog_keeps_its_text_and_focus_while_the_list_behind_it_changes(tab, api, dialog):
    api.record(*(proposed(api.namespace, name, f"Question {name}", id=name) for name in "abc"))
    api.read("/knowledge")
    tab.open("knowledge")
    rows = tab.page.locator(".rows > li")
    rows.filter(has_text="Question b").get_by_role("button", name="Reject").click()
    tab.page.get_by_label("Reason").fill("Half a thou")
    api.record(
        *(
            event("knowledge.decided", "knowledge/k", {"proposal_id": it, "decision": "reject"})
            for it in "ac"
        ),
        *(proposed(api.namespace, f"new {n}", id=f"{n}") for n in range(50)),
        proposed(api.namespace, "elsewhere", chain="a-first"),
    )
    expect(tab.main).to_contain_text("51 to decide")
    expect(tab.main.locator("option")).to_have_text(["a-first", "k"])
    tab.page.keyboard.type("ght\n")
    expect(dialog).to_have_count(0)
    assert api.read("/knowledge/k/proposals/b")["reason"] == "Half a thought"


def test_a_continued_run_says_so_and_a_continuation_that_nobody_took_up_is_closed(tab, api, dialog):
    api.record(started("r"), stopped("r", "awaiting_input"), started("next", parent={"run": "r"}))
    api.read("/runs")
    tab.open("runs/r")
    expect(tab.main.locator(".callout")).to_contain_text(re.compile("Continued by next.*Not taken up"))
    tab.button("Continue").click()
    expect(dialog).to_contain_text("Another continuation forks its line")
    tab.page.get_by_label("Id of the new run").fill("fork")
    tab.button("Start another continuation").click()
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("fork")
    expect(tab.main).to_contain_text("No worker has shown a sign of life")
    tab.button("Close").click()
    tab.page.get_by_label("Reason").fill("Started by mistake.")
    tab.button("Close the run").click()
    expect(tab.outcome).to_have_text("Cancelled")

    tab.open("runs/next")
    tab.button("Close").click()
    api.record(step("next"))
    expect(dialog.get_by_role("alert")).to_contain_text("has shown a sign of life")
    expect(tab.outcome).to_have_text("Running")


def test_a_stopped_parent_cancels_the_runs_that_go_on_below_it(tab, api):
    api.record(
        started("r"),
        started("child", parent=spawned_by("r")),
        started("grandchild", parent=spawned_by("child")),
        *(stopped(run, claim="complete") for run in ("child", "r")),
    )
    api.read("/runs")
    tab.open("runs/r")
    tab.button("Cancel 1 run below").click()
    tab.page.get_by_label("Reason").fill("Nobody needs it now.")
    tab.button("Request cancellation").click()
    expect(tab.page.get_by_role("dialog")).to_have_count(0)
    expect(tab.outcome).to_have_text("Completed")
    tab.open("runs/grandchild")
    expect(tab.outcome).to_have_text("Cancelling")
