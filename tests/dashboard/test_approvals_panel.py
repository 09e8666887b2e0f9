from playwright.sync_api import expect

from tests.support.approvals import decided, guarded, requested


def test_a_call_is_approved_on_its_runs_page(tab, api):
    api.record(guarded(), requested(input={"to": "<b>Åse\u202e", "sum": 12345678901234567890}))
    api.read("/runs/r")
    tab.open("runs/r")
    expect(tab.outcome).to_have_text("Waiting")
    tab.button("Approve").click()
    expect(tab.page.locator("dialog pre")).to_have_text(
        '{ "to": "<b>Åse\\u202e", "sum": 12345678901234567890 }'
    )
    tab.page.get_by_label("Your name").fill("ada")
    tab.button("Approve the call").click()
    expect(tab.card("Approvals")).to_contain_text("approved by ada, authid anonymous")
    expect(tab.outcome).to_have_text("Running")


def test_the_inbox_has_every_waiting_call_and_decides_the_one_that_was_chosen(tab, api):
    tab.open("approvals")
    expect(tab.main).to_contain_text("No call waits for approval")
    for run, amount in {"first": 40, "second": 4000}.items():
        asked = requested(run, input={"amount": amount}) | {"private": ["input"]}
        api.record(guarded(run, input=f"The {run} parcel"), asked)
    rows = tab.page.locator(".request")
    expect(rows.get_by_role("link")).to_have_text(["The first parcel", "The second parcel"])
    expect(rows.locator("pre")).to_have_text(['{ "amount": 40 }', '{ "amount": 4000 }'])

    rows.last.get_by_role("button", name="Reject").click()
    tab.page.get_by_label("Reason").fill("Too much.")
    api.record(decided("first"))
    expect(rows).to_have_count(1)
    tab.button("Reject the call").click()
    expect(tab.main).to_contain_text("No call waits for approval")
    [second] = api.read("/approvals", run="second", decided=True)["approvals"]
    assert (second["state"], second["decision"]["reason"]) == ("rejected", "Too much.")
