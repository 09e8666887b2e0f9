"""Pages follow the ledger, and act on it."""

import subprocess
import sys
import time

from playwright.sync_api import expect

from tests.support.browser import Gateway
from tests.support.history import cancel_requested, event, spawned_by, started, step, stopped
from tests.support.proposals import proposed

AGENT = """
import asyncio
from attestream import AsyncLedger, RunCancelled

async def main():
    try:
        async with AsyncLedger().run("Wait for ever", id="r"):
            await asyncio.Event().wait()
    except RunCancelled:
        print("cancelled")

asyncio.run(main())
"""


def test_a_new_step_appears_within_a_second_without_a_reload(tab, api):
    api.record(started("r"))
    api.read("/runs/r")
    tab.open("runs/r")
    expect(tab.main).to_contain_text("No steps yet")
    tab.page.evaluate("window.neverReloaded = true")

    # A busy machine may hold any one step up. A page that polled would not be quick three times running.
    delays = []
    while len(delays) < 3 or max(delays[-3:]) >= 1:
        assert len(delays) < 40, f"steps took {delays} s to appear"
        name, sent = f"step {len(delays)}", time.monotonic()
        api.record(step("r", name))
        tab.page.get_by_role("list", name="Steps").get_by_text(name, exact=True).wait_for()
        delays.append(time.monotonic() - sent)
    assert tab.page.evaluate("window.neverReloaded")


def test_the_cancel_button_stops_a_process_of_the_sdk(tab, api, stack):
    env = stack.env | {"ATTESTREAM_NAMESPACE": api.namespace}
    with subprocess.Popen([sys.executable, "-c", AGENT], env=env, stdout=subprocess.PIPE, text=True) as agent:
        try:
            tab.open("runs")
            tab.link("Wait for ever").click()
            tab.button("Cancel").click()
            tab.button("Request cancellation").click()
            expect(tab.page.locator("dialog input:invalid")).to_have_attribute("name", "reason")
            tab.page.get_by_label("Reason").fill("It has waited enough.")
            tab.page.get_by_label("Your name").fill("night shift")
            tab.button("Request cancellation").click()
            assert agent.communicate(timeout=60)[0] == "cancelled\n"
        finally:
            agent.kill()
    expect(tab.outcome).to_have_text("Cancelled")
    expect(tab.card("The ledger’s verdict")).to_contain_text("It has waited enough.")
    cancel = api.read("/runs/r")["cancel"]
    assert (cancel["by"], cancel["via"]) == ("night shift", "dashboard")


def test_the_page_says_that_the_gateway_is_away_and_catches_up(tab, api, stack):
    api.record(started("r"), step("r", "before"))
    api.read("/runs/r")
    tab.expect_errors("net::ERR_")
    with Gateway(stack) as gateway:
        tab.url = gateway.url
        tab.open("runs/r")
        expect(tab.connection).to_have_text("Live")
        expect(tab.main).to_contain_text("before")

        gateway.kill()
        expect(tab.page.locator(".outage")).to_contain_text("The ledger cannot be reached")
        expect(tab.connection).to_have_text("Offline")
        api.record(step("r", "meanwhile"), stopped("r", "error"))
        expect(tab.outcome).to_have_text("Running")

        gateway.start()
        expect(tab.outcome).to_have_text("Failed")
        expect(tab.main).to_contain_text("meanwhile")
        expect(tab.page.locator(".outage")).to_have_count(0)
        api.record(step("r", "afterwards"))
        expect(tab.main).to_contain_text("afterwards")


def test_the_command_on_an_empty_ledger_starts_a_run_that_the_overview_shows(tab):
    tab.open()
    command = tab.card("Send a first event").locator("pre").first.inner_text()
    subprocess.run(["sh", "-c", f"{command} --noproxy 127.0.0.1"], check=True, capture_output=True)
    expect(tab.card("Not finished")).to_contain_text("Say hello")
    expect(tab.link("Running 1")).to_be_visible()
    expect(tab.card("Services").get_by_role("listitem").filter(has_text="lineage")).to_contain_text("no lag")
    expect(tab.card("Newest checkpoint")).to_contain_text("Entries signed1")


def test_the_python_on_an_empty_ledger_reaches_this_gateway_from_anywhere(tab, tmp_path):
    tab.open()
    program = tab.card("Send a first event").locator("pre").last.inner_text()
    elsewhere = {"ATTESTREAM_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=elsewhere, check=True)
    expect(tab.link("All runs 1")).to_be_visible()


def test_a_tree_grows_folds_and_tells_continuations_from_spawned_runs(tab, api):
    api.record(started("root"), started("wide", parent=spawned_by("root")), stopped("root"))
    api.read("/runs")
    tab.open("runs/root/lineage")
    nodes, tree = tab.page.locator("a.node"), tab.page.locator(".tree")
    expect(nodes).to_contain_text(["root", "Spawned run: wide"])

    api.record(
        started("next", parent={"run": "root"}),
        *(started(f"leaf-{n}", parent=spawned_by("wide")) for n in range(30)),
    )
    unfold = tab.button("Unfold 30 runs below wide")
    expect(unfold).to_be_visible()
    expect(nodes).to_contain_text(["root", "Continuation: next", "Spawned run: wide"])
    expect(tree.locator(".edge.continues")).to_have_count(1)
    expect(tree.locator(".edge:not(.continues)")).to_have_count(1)
    unfold.click()
    tab.page.get_by_role("button", name="21 more runs").click()
    expect(nodes).to_have_count(33)


def test_a_lost_run_is_closed_and_then_continued(tab, api):
    api.record(started("a/b", role="analyst", lease_s=0.1), cancel_requested("a/b"))
    api.read("/runs")
    tab.open("runs/a~2Fb")
    tab.button("Close as lost").click()
    tab.page.get_by_label("Reason").fill("Its machine is gone.")
    tab.page.keyboard.press("Enter")
    expect(tab.outcome).to_have_text("Closed as lost")
    expect(tab.card("The ledger’s verdict")).to_contain_text("Its machine is gone.")

    tab.button("Continue").click()
    tab.page.get_by_role("textbox", name="Input").fill("Try again")
    tab.button("Start the continuation").click()
    expect(tab.page.get_by_role("heading", level=1)).to_have_text("Try again")
    tab.link("Contract").click()
    expect(tab.page.get_by_role("row", name="role")).to_contain_text("analystinherited")


def test_content_that_is_erased_leaves_an_open_page(tab, api):
    api.record(
        started("r", input="a private question") | {"private": ["input"]},
        step("r", output="a private answer") | {"private": ["output"]},
    )
    attached = api.read("/runs/r")["attachments"] | api.read("/runs/r/steps")["steps"][0]["attachments"]
    tab.open("runs/r/timeline")
    expect(tab.main).to_contain_text("a private question")
    expect(tab.main).to_contain_text("a private answer")

    erasure = {
        "digests": [each["digest"] for each in attached.values()],
        "reason": "Request 114",
        "by": "desk",
    }
    api.record(event("attachment.erased", "erasure/e", erasure, time="2026-05-22T12:00:00Z"))
    expect(tab.page.locator(".erased")).to_contain_text(["by desk: Request 114"] * 2)
    expect(tab.page.locator(".erased time").first).to_have_attribute(
        "datetime", api.read("/runs/r")["attachments"]["input"]["erased"]["at"]
    )
    expect(tab.main).not_to_contain_text("a private")


def test_proposals_are_applied_and_rejected_and_a_refusal_is_shown(tab, api):
    api.record(*(proposed(api.namespace, name, question=f"Question {name}") for name in "ab"))
    api.read("/knowledge")
    tab.open("knowledge")
    first, second = (tab.main.get_by_role("listitem").filter(has_text=f"Question {name}") for name in "ab")
    first.get_by_role("button", name="Apply").click()
    held = []  # so that the page is behind, and does not know that the second can no longer be applied
    tab.page.route("**/knowledge/k?*", lambda route: held.append(route))
    tab.button("Apply the proposal").click()

    tab.expect_errors("409")
    second.get_by_role("button", name="Apply").click()  # which writes the same item
    tab.button("Apply the proposal").click()
    expect(tab.page.get_by_role("dialog").get_by_role("alert")).to_contain_text("max-payload")
    tab.button("Back").click()
    tab.page.unroute_all()
    expect(tab.card("Items")).to_contain_text("A message holds 1 MiB.")
    second.get_by_role("button", name="Reject").click()
    tab.button("Reject the proposal").click()
    expect(second).to_contain_text("Rejected")
    assert [each["decision"] for each in api.read("/knowledge/k")["proposals"]] == ["apply", "reject"]
