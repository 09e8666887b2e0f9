"""The researcher profile, and the fan-out on a real ledger."""

import asyncio
import json
import threading
from datetime import UTC, datetime

import pytest

from attestream import AsyncLedger, Ledger, Refused, RunCancelled, Unreachable, current_run
from attestream.research import Task, fan_out, fan_out_async, read_answer, validate
from attestream.testing import RecordingLedger
from tests.support.claims import examples, insert, output
from tests.support.waiting import async_wait_until, wait_until

FOUND, OLDER = output(insert("a", claim="Fence it with ```json {}``` always.")), output(insert("old"))
FENCED = f"Here it is:\n```python\nx = 1\n```\n```json\n{json.dumps(FOUND)}\n```\nAnything else?"
NOTHING = {"items": [], "citations": [], "proposedWrites": []}
TASK = Task("Why?", since=datetime.fromtimestamp(1, UTC), until="1970-01-01T00:00:02Z")


def said(type, **data):
    return {"type": type, "data": data}


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (FOUND, FOUND),
        (FENCED, FOUND),
        (json.dumps(FOUND), FOUND),
        ([said("result", result=OLDER), said("final", output=FOUND), said("result"), 5], FOUND),
        ([said("research.result", **FOUND), said("text", text=json.dumps(OLDER))], FOUND),
        ([said("result", result=NOTHING, finalText=FENCED)], FOUND),
        ([said("text", text=json.dumps(OLDER)), said("text", text=FENCED), said("text", text="Bye")], FOUND),
        ("```json\n{broken\n```", NOTHING),
        ([said("log", result=FOUND)], NOTHING),
    ],
)
def test_the_adapter_finds_the_output(answer, expected):
    assert read_answer(answer) == expected


def test_a_stream_is_not_taken_for_an_empty_answer():
    with pytest.raises(TypeError, match="collect its events"):
        read_answer(iter([said("result", result=FOUND)]))


def test_the_prompt_states_the_task_and_the_validator_needs_no_ledger():
    prompt = Task("Why {so}?", namespace="acme", sources="web", max_items=3, citation_density_min=0.9).prompt
    for part in (
        "Question: Why {so}?",
        "source: web\n",
        "Most items: 3",
        '"namespace": "acme"',
        "than 0.9 cit",
    ):
        assert part in prompt
    assert validate(examples()["A"], TASK).score == pytest.approx(0.67)
    assert not validate(examples()["A"], Task("Why?", namespace="acme")).valid


@pytest.fixture
def ledger(stack, namespace):
    with Ledger(home=stack.home, namespace=namespace, handle_sigterm=False) as opened:
        yield opened


def answering(namespace, names):
    return {name: lambda _, name=name: examples(namespace)[name] for name in names}


def endings(runs):
    return {run.role: (run.stop_reason, run.completion_claim) for run in runs}


@pytest.mark.parametrize(("names", "winner"), [("EDCBA", "A"), ("BCE", None), ("", None)])
def test_the_best_valid_proposal_wins_though_invalid_ones_score_higher(ledger, namespace, names, winner):
    knowledge = ledger.knowledge("kb")
    best = fan_out(knowledge, TASK, answering(namespace, names))
    assert (best and ledger.get_run(best.run).role) == winner
    assert len(knowledge.proposals()) == len(names)
    assert {run.role for run in ledger.runs() if run.completion_claim == "complete"} == (
        {"A", "D", "fan-out"} if winner else set()
    )


def test_researchers_run_at_once_a_tie_goes_to_the_first_and_failures_drop_out(ledger, namespace):
    knowledge, answer = ledger.knowledge("kb"), output(insert("a", namespace), namespace=namespace)
    together = threading.Barrier(3, timeout=30)

    def slow(_):
        together.wait()
        wait_until(knowledge.proposals)
        return answer

    async def quick(task):
        await asyncio.to_thread(together.wait)
        current_run().step("asked", input=task.prompt)
        return f"```json\n{json.dumps(answer)}\n```"

    def cancelled(_):
        together.wait()
        ledger.cancel(current_run().id)
        wait_until(lambda: current_run().cancelled)
        return answer

    researchers = {"slow": slow, "quick": lambda task: quick(task), "cancelled": cancelled}
    researchers |= {"silent": lambda _: None, "stops": lambda _: next(iter(())), "exits": lambda _: exit(3)}
    with ledger.run(role="outer") as outer:
        best = fan_out(knowledge, "Why?", researchers, max_steps=5)
    assert ledger.get_run(best.run).contract["budget"] == {"max_steps": 5}
    assert ledger.get_run(best.run).role == "slow"
    assert (len(knowledge.proposals()), knowledge.items()) == (2, [])
    (contest,) = ledger.runs(parent=outer.id)
    assert {role: ending[0] for role, ending in endings(ledger.runs(parent=contest.id)).items()} == {
        **dict.fromkeys(("slow", "quick"), "completed"),
        **dict.fromkeys(("silent", "stops", "exits"), "error"),
        "cancelled": "user_cancelled",
    }


async def test_an_async_researcher_that_is_cancelled_drops_out(stack, namespace):
    async with AsyncLedger(home=stack.home, namespace=namespace, handle_sigterm=False) as ledger:

        async def hangs(_):
            ledger.cancel(current_run().id)
            await asyncio.Event().wait()

        async def gives_up(_):
            raise asyncio.CancelledError

        async def answers(task):
            return output(insert("a", task.namespace), namespace=task.namespace)

        knowledge = ledger.knowledge("kb")
        best = await fan_out_async(knowledge, "Why?", [hangs, gives_up, answers])
        await knowledge.apply(best, by="ana")
        with pytest.raises(Refused, match="decision is final"):
            await knowledge.reject(best.id)
        assert [(item.id, item.run, item.applied_by) for item in await knowledge.items()] == [
            ("a", best.run, "ana")
        ]
        assert (await knowledge.proposal(best.id)).decision == "apply"
        assert endings(await ledger.runs())["hangs"] == ("user_cancelled", "unresolved")


@pytest.mark.parametrize("through_ledger", [True, False])
async def test_cancelling_the_fan_out_stops_every_researcher(stack, namespace, through_ledger):
    begun = []

    def works(_):
        begun.append(True)
        wait_until(lambda: current_run().cancelled)
        current_run().step("noticed")

    async def waits(_):
        begun.append(True)
        await asyncio.Event().wait()

    async with AsyncLedger(home=stack.home, namespace=namespace, handle_sigterm=False) as ledger:
        contest = asyncio.create_task(fan_out_async(ledger.knowledge("kb"), "Why?", [works, waits]))
        await async_wait_until(lambda: len(begun) == 2)
        if through_ledger:
            ledger.cancel((await ledger.runs(role="fan-out"))[0].id)
        else:
            contest.cancel()
        with pytest.raises(RunCancelled if through_ledger else asyncio.CancelledError):
            await contest
        runs = await ledger.runs()
        (last_step,) = await ledger.steps(next(run.id for run in runs if run.role == "works"))
    assert [run.stop_reason for run in runs] == ["user_cancelled" if through_ledger else "unknown"] * 3
    assert last_step["flags"] == []  # not late: the run outlasted its thread


def test_a_recording_ledger_fans_out_and_decides_by_the_same_rules():
    knowledge = RecordingLedger().knowledge("kb")
    best = fan_out(knowledge, TASK, answering("default", "BA"))
    knowledge.apply(best)
    assert (best.score, knowledge.proposal(best.id).decision) == (pytest.approx(0.67), "apply")
    with pytest.raises(Refused, match="is invalid"):
        knowledge.apply(knowledge.propose("No idea."))


def test_a_faulty_call_raises_before_anything_runs(ledger):
    with pytest.raises(Refused, match="for namespace 'acme'"):
        fan_out(ledger.knowledge("kb"), Task("Why?", namespace="acme"), [print])
    with pytest.raises(TypeError, match="cannot be called"):
        fan_out(ledger.knowledge("kb"), "Why?", ["claude"])
    assert ledger.runs() == []


def test_an_outage_is_not_taken_for_the_lack_of_a_valid_proposal():
    with Ledger(handle_sigterm=False) as ledger, pytest.raises(Unreachable):
        fan_out(ledger.knowledge("kb"), "Why?", [lambda _: FOUND])
