"""No page makes a run, a change or a proposal look better than its record."""

import re
from itertools import product
from typing import get_args

from playwright.sync_api import expect

from attestream_contracts.log.data import Flag
from attestream_contracts.runs.outcome import CLAIMS, STOP_REASONS, TraceStatus
from attestream_contracts.runs.standing import standing_of
from attestream_contracts.runs.views import RunView
from tests.support.history import axis_changed, event, policy_changed, spawned_by, started, step, stopped
from tests.support.proposals import proposed
from tests.support.waiting import wait_until

BADGES = {
    "conflicted": "Completed · conflicted",
    "blocked": "Completed · out of bounds",
    "partial": "Completed · partial",
    "silent": "Completed · unresolved",
    "gaps": "Completed · with gaps",
    "retried": "Completed · a step failed",
    "failed": "Failed",
}


def test_no_run_that_failed_or_is_qualified_is_green_on_any_page(tab, api):
    below = {"profile": "default", "parent": spawned_by("root"), "tools": {"block": ["rm"]}}
    api.record(
        axis_changed(),
        started("root"),
        *(started(run, **below) for run in BADGES),
        step("conflicted", kind="tool", status="failed"),
        step("blocked", "rm", kind="tool"),
        step("gaps"),
        step("gaps", kind="tool", status="attempted"),
        step("retried", "ask", kind="model", status="failed"),
        step("retried", "ask", kind="model"),
        *(stopped(run, claim="complete") for run in ("conflicted", "blocked", "gaps", "retried")),
        stopped("partial", claim="partial"),
        stopped("silent"),
        stopped("failed", "error", claim="complete"),
        started("next", parent={"run": "conflicted"}),
    )
    api.read("/runs"), api.read("/profiles")
    green, badges = tab.main.locator(".tone-good"), tab.main.locator(".badge")
    for path in ("runs", "runs/root/lineage", "axes"):
        tab.open(path)
        if path == "axes":
            summary = tab.main.locator("summary")
            for label in BADGES.values():
                expect(summary).to_contain_text(f"1 {label.lower()}")
            summary.click()
        for label in BADGES.values():
            expect(badges.get_by_text(label, exact=True)).to_have_count(1)
        expect(green).to_have_count(0)
    for path, awaited in {
        "runs/root/timeline": tab.page.get_by_role("img", name=BADGES["conflicted"]),
        "runs/blocked/timeline": tab.link("Step 1, rm"),
        "runs/retried/conversation": tab.link("Step 1, ask"),
        "runs/next/contract": badges.get_by_text(BADGES["conflicted"]),
    }.items():
        tab.open(path)
        expect(awaited).to_be_visible()
        expect(tab.page.locator(".loading")).to_have_count(0)
        expect(green).to_have_count(0)
    tab.open()
    expect(tab.card("Outcomes")).to_contain_text(re.compile("Fell short 6.*Failed 1"))
    expect(tab.card("Outcomes").locator(".tone-good")).to_have_count(0)

    api.record(stopped("root", claim="complete"))
    expect(tab.card("Outcomes")).to_contain_text("Completed 1")


def test_a_run_that_overspends_with_its_children_is_green_on_no_page(tab, api):
    contract = {"profile": "default", "budget": {"max_tokens": 15}}
    api.record(axis_changed(), started("alone", **contract), step("alone", usage={"input_tokens": 20}))
    api.record(stopped("alone", claim="complete"), started("lead", **contract))
    api.record(*(started(child, parent=spawned_by("lead")) for child in "ab"))
    api.record(stopped("lead", claim="complete"))
    api.read("/runs"), api.read("/profiles")
    tab.open("axes")
    counts = tab.main.locator("summary .badge")
    expect(counts).to_have_count(2)
    api.record(*(step(child, usage={"input_tokens": 10}) for child in "ab"))
    expect(counts).to_have_text(["2 completed · out of bounds"])
    counts.click()
    expect(tab.main.locator(".nested .badge")).to_have_text([BADGES["blocked"]] * 2)
    tab.open()
    expect(tab.card("Outcomes")).to_contain_text("Fell short 2")
    expect(tab.card("Outcomes").locator(".tone-good")).to_have_count(0)


def test_an_open_page_turns_when_a_child_overspends_after_the_stop(tab, api):
    api.record(started("lead", budget={"max_tokens": 15}), step("lead", usage={"input_tokens": 10}))
    api.record(started("a", parent=spawned_by("lead")), stopped("lead", claim="complete"))
    api.read("/runs")
    tab.open("runs/lead")
    expect(tab.connection).to_have_text("Live")
    expect(tab.outcome).to_have_text("Completed")
    expect(tab.card("Runs below")).to_be_visible()
    tab.page.wait_for_timeout(600)  # until the read that follows a connection is over
    api.record(step("a", usage={"input_tokens": 10}))
    expect(tab.outcome).to_have_text(BADGES["blocked"])


def test_the_page_and_the_statistics_agree_on_every_standing(tab):
    names = ("stop_reason", "completion_claim", "trace_status", "flags", "has_failed_step")
    flags = [(), *((flag.value,) for flag in Flag)]
    verdicts = product(STOP_REASONS, CLAIMS, get_args(TraceStatus), flags, (False, True))
    runs = [dict(zip(names, verdict, strict=True), state="stopped") for verdict in verdicts]
    runs = [run for run in runs if run["stop_reason"] == "completed" or not run["flags"]]
    tab.open("runs")
    shown = "async runs => runs.map((await import('./dashboard/js/words.js')).standingOf)"
    views = (RunView(id="r", chain="run/r", started_at="", updated_at="", **run) for run in runs)
    assert tab.page.evaluate(shown, runs) == list(map(standing_of, views))


def test_failed_steps_of_a_long_run_are_named_and_lead_to_their_pages(tab, api):
    failed = dict.fromkeys(range(3, 9), "note") | {317: "tool"}
    fates = {n: {"kind": kind, "status": "failed"} for n, kind in failed.items()}
    steps = (step("r", f"work {n}", **fates.get(n, {})) for n in range(1, 451))
    api.record(started("r"), *steps, stopped("r", claim="complete"))
    api.read("/runs/r")
    tab.open("runs/r")
    expect(tab.main.locator(".callout")).to_contain_text(re.compile("record contradicts.*5 of 7"))
    tab.button("Show more steps").click()
    tab.link("Step 317, work 317").click()
    expect(tab.card("work 317")).to_contain_text("Failed")
    expect(tab.page.get_by_role("button", pressed=True)).to_be_in_viewport()
    tab.link("Step 3, work 3").click()
    expect(tab.card("work 3")).to_contain_text("Failed")

    for absent in ("999", "x"):
        tab.open(f"runs/r?step={absent}")
        expect(tab.main).to_contain_text(f"This run has no step {absent}. It has 450 steps.")
        expect(tab.page.locator("button.timeline-row").first).to_be_visible()
        expect(tab.page.locator(".step-detail")).to_have_count(0)


def test_lost_means_silent_and_not_yet_closed_on_tile_chart_and_menus(tab, api):
    api.record(started("gone", lease_s=0.1), started("closed"), stopped("closed", "lost"))
    wait_until(lambda: api.read("/runs/gone")["state"] == "lost")
    tab.open()
    expect(tab.link("Lost 1")).to_be_visible()
    expect(tab.card("Outcomes")).to_contain_text(re.compile("Lost 1.*closed 1"))
    tab.link("Lost 1").click()
    expect(tab.page.locator("tbody a")).to_have_text(["gone"])
    expect(tab.page.get_by_role("option", name="Lost", exact=True)).to_have_count(1)
    tab.link("Clear").click()
    tab.page.get_by_label("Stop reason").select_option(label="Closed as lost")
    expect(tab.page.locator("tbody a")).to_have_text(["closed"])


def test_a_diff_marks_its_gaps_and_versions_are_not_drawn_as_decimals(tab, api):
    lines = ["May:", "- read", *(f"- tool {n}" for n in range(10)), "Never:", *(f"- {n}" for n in range(10))]
    edited = [lines[0], "- write", *lines[1:], "- delete"]
    api.record(
        *(policy_changed(new_content="\n".join(content)) for content in (lines, edited)),
        *(axis_changed(new_value=value) for value in ("1.9", "1.10", "1.11")),
        *(axis_changed("decimals", new_value=value) for value in ("0.5", "0.25", "0.75")),
    )
    api.read("/profiles")
    tab.open("axes/default")
    expect(tab.page.locator(".lane-name")).to_have_text(["1.9", "1.10", "1.11"])
    tab.page.get_by_role("link", name="workflow_policy").click()
    expect(tab.page.locator(".diff").first).to_contain_text(
        re.compile("tool 1⋯ 16 unchanged lines not shown - 7.*delete")
    )
    tab.open("axes/decimals")
    expect(tab.page.locator(".steps .dot")).to_have_count(3)


def test_a_proposal_says_how_much_it_writes_and_that_its_target_has_changed(tab, api):
    empty = proposed(api.namespace, "empty", "Nothing?")
    empty["data"]["output"]["proposedWrites"] = []
    api.record(empty, *(proposed(api.namespace, name, f"Question {name}") for name in "ab"))
    api.read("/knowledge")
    tab.open("knowledge")
    rows, dialog = tab.card("Proposals").get_by_role("listitem"), tab.page.get_by_role("dialog")
    expect(rows.filter(has_text="Nothing?")).to_contain_text("0 writes, so no item changes")
    rows.filter(has_text="Question b").get_by_role("button", name="Apply").click()
    expect(dialog).to_contain_text(re.compile("Question b.*It makes 1 write"))

    api.record(event("knowledge.decided", "knowledge/k", {"proposal_id": "a", "decision": "apply"}))
    expect(dialog.get_by_role("alert")).to_contain_text("item 'max-payload' was changed by 'a'")
    expect(tab.button("Apply the proposal")).to_be_disabled()
    tab.button("Close").click()
    expect(rows.filter(has_text="Question b")).to_contain_text("can no longer be applied")
    expect(rows.filter(has_text="Question b").get_by_role("button")).to_have_text(["Reject"])
