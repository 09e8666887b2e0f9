from playwright.sync_api import expect

from tests.support.approvals import guarded, requested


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
