"""What the pages show of the demo's past, and how one gets about in them."""

import json
import re
from datetime import UTC, datetime
from uuid import uuid4

import pytest
from playwright.sync_api import expect

from attestream import verify_evidence
from attestream_contracts.log.data import Flag
from attestream_services.ops.demo import TRACE, past_events
from tests.support.api import Api
from tests.support.history import started, step

SPAN_RUN = f"otel-{TRACE}-{1:016x}"


@pytest.fixture(scope="module")
def past(stack):
    api = Api(stack, f"t{uuid4().hex[:12]}")
    api.record(*past_events(datetime.now(UTC)))
    for path in ("/runs", "/profiles"):
        api.read(path)
    return api


@pytest.fixture
def tab(tab, past):
    tab.namespace = past.namespace
    return tab


def test_filters_and_search_are_kept_in_the_address(tab, past):
    tab.open("runs")
    rows = tab.page.locator("tbody tr")
    expect(rows).to_have_count(50)
    newest = rows.first.get_by_role("link").get_attribute("href")
    tab.link("Older").click()
    expect(tab.page.locator(f'a[href="{newest}"]')).to_have_count(0)

    tab.page.get_by_label("Search runs").fill("DISK of")
    expect(tab.main).to_contain_text("1 to 30 of 30 runs")
    tab.page.get_by_label("Stop reason").select_option("timed_out")
    expect(rows).to_contain_text(["host 26", "host 13"])
    assert tab.page.url.endswith("/runs?q=DISK+of&stop_reason=timed_out")
    tab.page.reload()
    expect(rows).to_have_count(2)
    expect(tab.page.get_by_label("Search runs")).to_have_value("DISK of")


def test_four_endings_differ_in_word_icon_and_shape(tab):
    looks = []
    for run, word in {
        "triage-1": "Completed",
        "triage-8": "Failed",
        "triage-24": "Cancelled",
        "migration-4": "Lost",
    }.items():
        tab.open(f"runs/{run}")
        expect(tab.outcome).to_have_text(word)
        shape = "badge => [getComputedStyle(badge).borderStyle, getComputedStyle(badge).borderRadius].join()"
        looks.append((tab.outcome.locator("path").get_attribute("d"), tab.outcome.evaluate(shape)))
    icons, shapes = map(set, zip(*looks, strict=True))
    assert (len(icons), len(shapes)) == (4, 3)  # of the two square ones, Failed is filled


def test_a_run_shows_its_verdict_beside_its_claim_and_all_that_is_kept_of_it(tab, past):
    tab.open("runs/triage-4")
    expect(tab.card("The ledger’s verdict")).to_contain_text(re.compile("tool_blocked.*unresolved"))
    expect(tab.card("What the run reported")).to_contain_text("the tool was blockedClaimcomplete")
    expect(tab.page.get_by_role("list", name="Flags")).to_contain_text("the ledger’s verdict is less")
    tab.page.get_by_role("link", name="Timeline").click()
    tab.page.get_by_role("button", name="search_logs").click()
    expect(tab.card("search_logs")).to_contain_text('"minutes": 60')

    tab.link("Profile").click()
    axes = past.read("/profiles/default", run="triage-4")["axes"]
    expect(tab.page.locator(".long-names dd")).to_have_text([axis["value"] for axis in axes])
    tab.link("Trace file").click()
    assert tab.card("Trace file").locator("pre").text_content() == past.get("/runs/triage-4/trace").text
    tab.link("Entries").click()
    expect(tab.card("Entries").get_by_role("listitem")).to_contain_text(
        ["started", "step", "step", "stopped"]
    )


def test_every_flag_has_plain_words(tab):
    tab.open("runs/sweep")
    words = "async flags => flags.map((await import('./dashboard/js/words.js')).flagMeaning)"
    flags = [flag.value for flag in Flag]
    assert set(tab.page.evaluate(words, flags)).isdisjoint(flags)


def test_a_spawned_run_unfolds_in_the_timeline_and_its_step_can_be_linked_to(tab):
    tab.open("runs/sweep/timeline")
    tab.button("Steps of disk checker").nth(12).click()
    tab.page.get_by_role("button", name="search_logs").click()
    tab.page.reload()
    expect(tab.card("search_logs")).to_contain_text(re.compile("Failed.*sweep-host-13"))
    expect(tab.page.get_by_role("button", name="search_logs")).to_have_attribute("aria-pressed", "true")


def test_a_long_run_is_paged_and_numbers_keep_their_digits(tab, api):
    api.record(started("r"), *(step("r", f"step {n}") for n in range(1, 450)))
    api.post(body=json.dumps(step("r", "last", output="N")).replace('"N"', "[12345678901234567890]"))
    api.read("/runs/r")
    tab.namespace = api.namespace
    tab.open("runs/r?step=450")
    expect(tab.card("last")).to_contain_text("12345678901234567890")
    expect(tab.page.get_by_role("button", pressed=True)).to_be_in_viewport()
    tab.page.get_by_label("Page of steps").select_option("2")
    expect(tab.page.locator("button.timeline-row").first).to_contain_text("step 201")


def test_a_chat_is_named_after_what_the_user_asked_last(tab):
    earlier = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    chats = [
        [*earlier, {"role": "user", "content": "Why?"}],
        {"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Why?"}]}]},
        json.dumps([{"role": "user", "parts": [{"type": "text", "content": "Why?"}]}]),
    ]
    tab.open("runs/sweep")
    titles = """async inputs => {
        const { titleOf } = await import("./dashboard/js/format.js");
        return inputs.map(input => titleOf({ id: "r", contract: { input } }));
    }"""
    assert tab.page.evaluate(titles, chats) == ["Why?"] * 3
    assert tab.page.evaluate(titles, [[None, 1], "[draft]", None]) == ["[null,1]", "[draft]", "r"]


def test_a_run_made_of_spans_shows_like_any_other_and_takes_no_actions(tab):
    tab.open(f"runs/{SPAN_RUN}/timeline")
    expect(tab.outcome).to_have_text("Completed")
    expect(tab.page.locator("button.timeline-row")).to_contain_text(["chat", "find_order", "chat"])
    expect(tab.button("Continue")).to_have_count(0)
    tab.link("Verify").click()
    expect(tab.main.get_by_role("status")).to_contain_text(
        re.compile("asserted by the operator alone.*spans of its trace")
    )


def test_axes_are_drawn_by_their_kind_with_the_runs_under_each_value(tab, past):
    tab.open("axes")
    expect(tab.page.locator(".lane-name")).to_have_text(["strict", "light", "moderate"])
    tab.page.get_by_role("link", name="risk_tolerance").click()
    expect(tab.page.locator(".steps .dot")).to_have_count(4)
    newest = tab.card("Changes, newest first").get_by_role("listitem").first
    expect(newest).to_contain_text(re.compile("was rolled back.*reviews/7.md"))
    newest.locator("summary").click()
    under = past.read("/profiles/default/axes/risk_tolerance/runs", limit=1)["runs"][0]
    expect(newest.get_by_role("link").first).to_have_text(under["id"])
    tab.page.get_by_role("link", name="workflow_policy").click()
    expect(tab.page.locator(".diff .added")).to_contain_text("one region first")


def test_the_evidence_that_is_downloaded_verifies_offline(tab, past):
    tab.open("runs/triage-8/verify")
    expect(tab.main.get_by_role("status")).to_contain_text("The signed stop says Failed")
    with tab.page.expect_download() as download:
        tab.button("Evidence").click()
    assert download.value.suggested_filename == "triage-8.evidence.json"
    [run] = verify_evidence(download.value.path(), past.get("/keys").text).runs
    assert run.outcome.stop_reason == "error"


def edited(texts, at, old, new):
    assert old in texts[at]
    return [text.replace(old, new) if text is texts[at] else text for text in texts]


def test_verify_names_the_check_that_forged_evidence_fails(tab, past):
    real = past.get("/runs/triage-8/evidence").json()
    entries, proofs = real["entries"], real["proofs"]
    forgeries = [
        ("Signature", {"manifest": real["manifest"].replace('"length":4', '"length":3')}),
        ("Links", {"entries": edited(entries, 2, '"failed"', '"completed"')}),
        ("Links", {"content": {digest: said | {"json": "{}"} for digest, said in real["content"].items()}}),
        ("Inclusion", {"entries": edited(entries, 3, '"error"', '"completed"')}),
        ("Nothing cut off", {"entries": entries[:-1], "proofs": proofs[:-1]}),
        ("Pins", {"pinned": []}),
        ("Signature", past.get("/runs/triage-1/evidence").json()),
    ]
    served = dict(real)
    tab.page.route("**/evidence", lambda route: route.fulfill(json=served))
    tab.open("runs/triage-8/verify")
    expect(tab.page.get_by_role("img", name="Passed")).to_have_count(5)
    for check, forged in forgeries:
        served.update(real | forged)
        tab.button("Verify again").click()
        expect(tab.page.locator(".checks .tone-bad strong")).to_have_text(check)
        expect(tab.main.get_by_role("alert")).to_contain_text("Not proven")


def test_verify_takes_a_key_that_was_kept(tab, past):
    tab.open("runs/triage-1/verify")
    expect(tab.main.get_by_role("status")).to_contain_text("by this server’s own key")
    key = past.get("/keys").text.split()[0]
    for given, says in {key: "by the key that you gave", key[:-4] + "AAAA": "not a verifier key"}.items():
        tab.page.get_by_label("A key that you kept").fill(given)
        tab.button("Verify again").click()
        expect(tab.main).to_contain_text(says)


def test_the_keyboard_alone_finds_a_run_and_opens_and_leaves_a_dialog(tab):
    tab.open("axes")
    keyboard = tab.page.keyboard
    expect(tab.connection).to_have_text("Live")
    keyboard.press("/")
    expect(tab.page.get_by_label("Search runs")).to_be_focused()
    keyboard.type("foreman")
    expect(tab.page.locator("tbody tr")).to_have_count(1)
    keyboard.press("Enter")
    expect(tab.link("Check every host's disk")).to_be_focused()
    keyboard.press("Enter")
    expect(tab.page.locator(".turn .prose").first).to_have_text("Check every host's disk")
    for key in ("Tab", "Tab", "Tab", "Enter"):
        keyboard.press(key)
    expect(tab.page.get_by_role("textbox", name="Input")).to_be_focused()
    keyboard.press("Escape")
    expect(tab.button("Continue")).to_be_focused()
    keyboard.press("j")
    expect(tab.card("Runs below").get_by_role("listitem").first.get_by_role("link")).to_be_focused()
    keyboard.type("go")
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("Overview")


def test_the_theme_is_remembered_and_the_namespace_switches(tab, api):
    api.record(started("elsewhere"))
    api.read("/runs")
    tab.open("runs")
    body = tab.page.locator("body")
    light = body.evaluate("body => getComputedStyle(body).backgroundColor")
    tab.button("Switch theme").click()
    tab.page.reload()
    expect(tab.connection).to_have_text("Live")
    expect(body).not_to_have_css("background-color", light)
    tab.page.get_by_label("Namespace").select_option(api.namespace)
    expect(tab.page.locator("tbody tr")).to_contain_text(["elsewhere"])
