"""The main paths, in a second engine."""

from tests.support.approvals import guarded, requested
from tests.support.chats import ANSWER, QUESTION, chat
from tests.support.firefox import started_firefox


def test_an_operator_finds_reads_verifies_erases_approves_and_cancels(firefox, tmp_path, stack, api):
    with started_firefox(firefox, tmp_path) as tab:
        tab.send("Navigate", url=f"{stack.http_url}/#/{api.namespace}/runs")
        tab.expect(".connection", "Live")
        api.record(*chat())
        api.record(guarded("w", input="A refund"), requested("w", input={"sum": 12345678901234567890}))
        tab.expect(".row-link", "A refund", QUESTION)
        tab.type("Search runs", "weather")
        tab.expect(".row-link", QUESTION)
        tab.click(QUESTION)
        tab.expect(".tool-call code", "get_weather", "get_time")
        tab.expect(".answer .prose", ANSWER)
        tab.click("Step 4")
        tab.expect(".step-detail", ANSWER)
        tab.click("Verify")
        tab.expect("main [role=status]", "The signed stop says Completed")

        tab.click("Hold or erase")
        tab.click("Erase…")
        tab.type("reason", "Request 114")
        tab.click("Erase for good")
        tab.expect("main [role=status]", "Erased the content of 6 entries on 1 chain.")
        tab.click("Insights")
        tab.expect(".ranking [data-row][href*='tool=']", "get_time", "get_weather")

        tab.click("Approvals")
        tab.expect(".request pre", '"sum": 12345678901234567890')
        tab.click("Approve")
        tab.click("Approve the call")
        tab.expect("main", "No call waits for approval")
        tab.expect("dialog")
        tab.click("Overview")
        tab.expect(".chart", "Completed", "Input", "Mean")
        tab.click("A refund")
        tab.click("Cancel")
        tab.type("reason", "No longer needed.")
        tab.click("Request cancellation")
        tab.expect(".run-heading .badge", "Cancelling")
