"""Failures and costs lead to their runs, and two runs are set side by side."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.chats import chat, replied, used
from tests.support.history import started, stopped


@pytest.fixture
def day(api):
    api.record(*chat("good", "Sunny?", labels={"customer": "acme"}))
    api.record(started("failed", input="Rainy?", labels={"customer": "bolt"}), replied("failed", "Hm."))
    api.record(used("failed", "get_weather", status="failed"), used("failed", "get_map", status="failed"))
    api.record(stopped("failed", "error", error_type="RateLimitError"))
    api.record(started("boastful", input="Windy?", tools={"block": ["rm"]}), used("boastful", "rm"))
    api.record(used("boastful", "ls", status="failed"), stopped("boastful", claim="complete"))
    api.read("/runs")


def cells(tab, card, name):
    return tab.card(card).get_by_role("row").filter(has_text=name).get_by_role("cell")


def test_each_cause_tool_and_label_leads_to_its_runs(tab, day):
    tab.open("insights")
    tab.page.get_by_label("Group by a label").fill("customer")
    tab.page.keyboard.press("Enter")
    for card, figures, runs in [
        ("Failures by cause", ["RateLimitError", "1", "$0.25"], ["Rainy?"]),
        ("Failures by tool", ["get_weather", "2", "1 (50%)", "–", "–", "–"], ["Rainy?"]),
        ("Cost", ["acme", "1", "220", "$0.50"], ["Sunny?"]),
    ]:
        expect(cells(tab, card, figures[0])).to_have_text(figures)
        tab.link(figures[0]).click()
        expect(tab.page.locator(".row-link")).to_have_text(runs)
        tab.page.go_back()
    expect(tab.card("Cost").locator("td:first-child")).to_have_text(["acme", "bolt", "No customer"])
    cells(tab, "Failures by tool", "get_weather").get_by_role("link", name="2", exact=True).click()
    expect(tab.page.locator(".row-link")).to_have_text(["Rainy?", "Sunny?"])


def test_runs_are_filtered_by_flag_claim_record_and_label(tab, day):
    tab.open("runs")
    tab.button("More filters").click()
    titles = tab.page.locator(".row-link")
    for name, value, runs in [
        ("Flag", "tool_blocked", ["Windy?"]),
        ("Claim", "unresolved", ["Rainy?"]),
        ("Record", "trace-supported", ["Sunny?"]),
    ]:
        tab.page.get_by_role("combobox", name=name, exact=True).select_option(value)
        expect(titles).to_have_text(runs)
        tab.link("Clear").click()
        expect(titles).to_have_count(3)
    tab.page.get_by_label("Label", exact=True).fill("customer=bolt")
    expect(titles).to_have_text(["Rainy?"])


def test_two_runs_stand_side_by_side_from_where_they_part(tab, api):
    api.record(*chat("first"), *chat("same"))
    api.record(*chat("other", answer="It is sunny.", weather="sun"))
    api.read("/runs")
    tab.open("runs/first")
    tab.link("Compare").click()
    tab.page.locator("[data-row]").first.click()
    verdict = tab.main.get_by_role("status")
    expect(verdict).to_have_text(re.compile("They differ.*3 · get_weather"))
    expect(tab.card("Steps")).to_contain_text("2 same, 2 changed")
    expect(tab.card("Steps").locator(".differs").first.locator("code")).to_have_text(['"sleet"', '"sun"'])
    tab.link("Only changes").click()
    expect(tab.card("Steps").get_by_role("listitem")).to_have_count(2)

    tab.link("Choose another run").click()
    tab.page.get_by_label("Id of the other run").fill("same")
    tab.button("Compare").click()
    expect(verdict).to_have_text("They did the same, and ended the same way.")

    api.record(*chat("again", rerun_of="other"))
    api.read("/runs/again")
    tab.open("runs/again")
    tab.link("other").click()
    expect(tab.page.locator(".answer .prose")).to_have_text("It is sunny.")
    tab.page.go_back()
    tab.link("Compare it with the original").click()
    expect(verdict).to_contain_text("They differ.")


def test_the_figures_of_a_tool_stand_apart_on_a_phone(tab, day):
    tab.page.set_viewport_size({"width": 360, "height": 900})
    tab.open("insights")
    figures = cells(tab, "Failures by tool", "get_weather")
    expect(figures).to_have_count(6)
    calls, failed = (figures.nth(at).bounding_box() for at in (1, 2))
    assert failed["y"] == calls["y"]
    assert failed["x"] - calls["x"] - calls["width"] >= 6
