"""Holds, and erasure with its preview."""

import re

from playwright.sync_api import expect

from tests.support.chats import chat
from tests.support.history import spawned_by, started


def unconfirmed(route):
    route.fulfill(json=route.fetch().json() | {"removed": False})


def test_a_hold_keeps_a_customers_runs_until_it_is_released_and_then_they_are_erased(tab, api):
    api.record(*chat("a", labels={"customer": "c-1"}))
    api.record(*chat("below", parent=spawned_by("a")), *chat("other"))
    api.read("/runs")
    tab.expect_errors("409")
    tab.open("privacy")
    erasure, field = tab.card("Erase content"), tab.page.get_by_label
    field("What to erase").fill("customer=c-1")
    tab.button("Preview").click()
    expect(erasure.get_by_role("status")).to_contain_text("would erase the content of 12 entries on 2 chains")
    expect(erasure.get_by_role("link")).to_have_text(["a", "below"])

    tab.button("Place a hold").click()
    field("Name of the hold").fill("case-114")
    field("Reason").fill("Litigation")
    tab.button("Place the hold").click()
    expect(tab.card("Holds")).to_contain_text(re.compile("case-114In force.*customer=c-1.*Litigation"))
    expect(erasure.get_by_role("alert")).to_contain_text("under the hold 'case-114'")
    expect(tab.button("Erase…")).to_have_count(0)

    tab.button("Release").click()
    field("Reason").fill("Settled")
    tab.button("Release the hold").click()
    expect(tab.card("Holds")).to_contain_text(re.compile("Released.*Settled"))
    tab.button("Erase…").click()
    field("Reason").fill("Request 114")
    tab.page.route("**/erasures", unconfirmed, times=1)
    tab.button("Erase for good").click()
    expect(erasure.get_by_role("status")).to_contain_text("is recorded, but its removal is not confirmed")
    tab.button("Check again").click()
    expect(erasure.get_by_role("status")).to_have_text("Erased the content of 12 entries on 2 chains.")
    expect(erasure).to_contain_text("Events that still wait in a producer’s spool are stored")
    assert {run["id"] for run in api.read("/runs")["runs"] if "erased" in run} == {"a", "below"}


def test_no_more_is_erased_than_the_preview_showed_and_what_stays_is_said(tab, api):
    api.record(started("r", input="A question"))
    api.read("/runs")
    tab.expect_errors("409")
    tab.open("runs/r")
    tab.link("Hold or erase").click()
    tab.button("Erase…").click()
    api.record(started("late", input="Another", parent=spawned_by("r")))
    tab.page.get_by_label("Reason").fill("Request 115")
    tab.button("Erase for good").click()
    expect(tab.page.locator("dialog")).to_contain_text("nothing was erased")
    assert not any("erased" in run for run in api.read("/runs")["runs"])

    tab.button("Back").click()
    tab.button("Preview").click()
    expect(tab.card("Erase content")).to_contain_text("on 2 chains")
    tab.button("Erase…").click()
    tab.page.get_by_label("Reason").fill("Request 115")
    tab.button("Erase for good").click()
    expect(tab.card("Erase content")).to_contain_text(re.compile("but some stays.*still going.*r, late"))


def test_a_hold_on_a_mistyped_run_is_not_placed(tab, api):
    api.record(started("r"))
    tab.expect_errors("404")
    tab.open("privacy?run=rr")
    tab.button("Place a hold").click()
    tab.page.get_by_label("Name of the hold").fill("case-115")
    tab.page.get_by_label("Reason").fill("Review")
    tab.button("Place the hold").click()
    expect(tab.page.locator("dialog").get_by_role("alert")).to_contain_text("'rr'")
    assert api.read("/holds")["holds"] == []
