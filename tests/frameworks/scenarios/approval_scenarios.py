import json
from concurrent.futures import ThreadPoolExecutor

import pydantic_ai
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from attestream import ApprovalPending
from tests.frameworks.model import say, use
from tests.frameworks.scenarios.drivers import (
    EACH_FRAMEWORK,
    EVERY_WAY,
    LangGraph,
    PydanticAI,
    ending,
    forbidden,
    refund,
    steps,
)
from tests.support import wait_until

REFUND = use("refund", order="A1")
each_framework = pytest.mark.parametrize("driver", EACH_FRAMEWORK, ids=str)


def decided_meanwhile(ledger, decide, work):
    def operator():
        wait_until(ledger.approvals)
        [asked] = ledger.approvals()
        decide(asked.run, asked.approval_id, by="ada", reason="It was delivered.")

    with ThreadPoolExecutor() as pool, ledger.run(approve_tools=["refund"], approval_wait_s=60) as run:
        deciding = pool.submit(operator)
        work()
    deciding.result()
    return run


def record(ledger):
    found = ledger.approvals(decided=True)
    return [
        (each.tool, each.input, each.state, each.decision and each.decision.by, each.step) for each in found
    ]


@each_framework
def test_a_tool_of_the_contract_waits_once_although_it_is_decorated_too(ledger, model, driver):
    model.script(REFUND, say("Refunded."))
    agent = driver.agent(ledger.tool(refund))
    run = decided_meanwhile(ledger, ledger.approve, lambda: driver.ask(agent))
    assert (record(ledger), ending(ledger, run)) == (
        [("refund", {"order": "A1"}, "approved", "ada", 2)],
        ("completed",),
    )


@pytest.mark.parametrize("driver", [*EACH_FRAMEWORK, *EVERY_WAY[::3]], ids=str)
def test_the_model_is_told_why_a_call_was_rejected(ledger, model, driver):
    model.script(REFUND, say("Sorry."))
    run = decided_meanwhile(ledger, ledger.reject, lambda: driver.ask(driver.agent(forbidden)))
    assert "rejected by ada: It was delivered." in json.dumps(model.requests[-1])
    assert steps(ledger, run) == ["gpt-4o completed", "refund skipped", "gpt-4o completed"]


@pytest.mark.parametrize("driver", EVERY_WAY, ids=str)
def test_a_frameworks_own_approval_is_a_request_and_a_decision(ledger, model, driver):
    model.script(REFUND, say("Refunded."))
    agent = driver.agent(refund, approve=True)
    driver.ask(agent)
    assert record(ledger) == [("refund", {"order": "A1"}, "pending", None, None)]
    assert driver.approve(agent) == "Refunded."
    assert record(ledger) == [("refund", {"order": "A1"}, "approved", "the application", None)]


@each_framework
@pytest.mark.parametrize("gated", [[], ["refund"]])
def test_a_frameworks_own_rejection_is_recorded_with_its_reason(ledger, model, driver, gated):
    model.script(REFUND, say("Sorry."))
    agent = driver.agent(forbidden, approve=True)
    with ledger.run(approve_tools=gated, approval_wait_s=0) as run:
        driver.ask(agent)
        assert driver.reject(agent, "It was delivered.") == "Sorry."
    assert record(ledger) == [("refund", {"order": "A1"}, "rejected", "the application", None)]
    assert ledger.approvals(decided=True)[0].decision.reason == "It was delivered."
    assert ending(ledger, run) == ("completed",)


@pytest.mark.parametrize("driver", [LangGraph("async"), PydanticAI("async")], ids=str)
def test_arguments_that_were_edited_after_an_approval_are_asked_for_again(ledger, model, driver):
    model.script(REFUND)
    agent, edited = driver.agent(forbidden, approve=True), {"order": "B2"}
    with pytest.raises(ApprovalPending), ledger.run(approve_tools=["refund"], approval_wait_s=0) as run:  # noqa: PT012
        driver.ask(agent)
        ledger.approve(run.id, ledger.approvals()[0].approval_id, by="ada")
        if isinstance(driver, LangGraph):
            edit = {"type": "edit", "edited_action": {"name": "refund", "args": edited}}
            driver.run(agent, Command(resume={"decisions": [edit]}))
        else:
            driver.run(agent, driver.approval(pydantic_ai.ToolApproved(override_args=edited)))
    assert record(ledger) == [
        ("refund", {"order": "A1"}, "approved", "ada", None),
        ("refund", edited, "pending", None, None),
    ]


@each_framework
def test_a_pause_for_a_tool_of_the_contract_leaves_the_run_waiting(ledger, model, driver):
    model.script(REFUND, say("Refunded."))
    agent = driver.agent(refund, approve=True)
    with ledger.run(approve_tools=["refund"]) as run:
        driver.ask(agent)
    assert ledger.get_run(run.id).state == "waiting"
    ledger.approve(run.id, ledger.approvals()[0].approval_id, by="ada")
    with ledger.resume(run.id, approval_wait_s=0):
        assert driver.approve(agent) == "Refunded."
    assert (record(ledger), ending(ledger, run)) == (
        [("refund", {"order": "A1"}, "approved", "ada", 2)],
        ("completed",),
    )


@each_framework
def test_an_operators_rejection_stands_whatever_the_framework_is_told(ledger, model, driver):
    model.script(REFUND, say("Sorry."))
    agent = driver.agent(forbidden, approve=True)
    driver.ask(agent)
    [asked] = ledger.approvals()
    ledger.reject(asked.run, asked.approval_id)
    assert driver.approve(agent) == "Sorry."


@each_framework
def test_a_worker_can_leave_an_agent_that_waits(ledger, model, driver):
    model.script(REFUND)
    with pytest.raises(ApprovalPending), ledger.run(approve_tools=["refund"], approval_wait_s=0) as run:
        driver.ask(driver.agent(forbidden))
    assert ledger.get_run(run.id).state == "waiting"


def test_a_plain_interrupt_is_a_request_about_its_node(ledger, model):
    graph = StateGraph(MessagesState).add_node("ship", lambda _: interrupt("Ship it?") and {})
    graph, driver = graph.add_edge(START, "ship").compile(InMemorySaver()), LangGraph("sync")
    driver.ask(graph)
    driver.run(graph, Command(resume="no"))
    assert record(ledger) == [("ship", "Ship it?", "rejected", "the application", None)]
