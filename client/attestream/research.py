"""The researcher profile and the fan-out. Neither needs a model provider: the callables are yours."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, Unpack

from attestream.arguments import Contract, check_keywords
from attestream.endings import RunCancelled
from attestream.handles import AsyncKnowledge, Knowledge, Task, read_answer, task_data, validate
from attestream.run import Run
from attestream_contracts.capture import text
from attestream_contracts.errors import OUTAGES, Refused, quoted
from attestream_contracts.knowledge.events import Verdict
from attestream_contracts.knowledge.judging import read_terms
from attestream_contracts.knowledge.views import FullProposal

__all__ = ["Task", "Verdict", "fan_out", "fan_out_async", "read_answer", "validate"]


log = logging.getLogger("attestream")

ResultT = TypeVar("ResultT")
Researcher = Callable[[Task], object]
"""Takes the task and gives an answer, or an awaitable of one."""
Researchers = Mapping[str, Researcher] | Iterable[Researcher]


def fan_out(
    knowledge: Knowledge, task: Task | str, researchers: Researchers, /, **contract: Unpack[Contract]
) -> FullProposal | None:
    """Run each researcher as a spawned run under `contract`, and give the best valid proposal, if any.

    Nothing is applied. A researcher that fails or is cancelled only drops out.
    """
    fanning = _FanOut(knowledge, task, researchers, contract)
    try:
        # On a thread of its own, because the caller's may already run a loop, as a notebook's does.
        return _in_thread(lambda: asyncio.run(fanning.decide())).result()
    except BaseException:
        fanning.run._on_cancel()  # after Ctrl-C, no researcher goes on unseen
        raise


async def fan_out_async(
    knowledge: AsyncKnowledge, task: Task | str, researchers: Researchers, /, **contract: Unpack[Contract]
) -> FullProposal | None:
    """`fan_out`, with the async researchers on the caller's loop."""
    return await _FanOut(knowledge, task, researchers, contract).decide()


class _FanOut:
    def __init__(
        self, knowledge: Knowledge | AsyncKnowledge, task: Task | str, given: Researchers, contract: Contract
    ) -> None:
        """Whatever is wrong with the call is raised here, before a researcher has cost anything."""
        check_keywords(contract, Contract)
        if "id" in contract:
            raise TypeError("each researcher's run needs an id of its own; leave id out")
        self._knowledge, self._contract, self._researchers = knowledge, contract, _named(given)
        producer, task = knowledge._producer, task if isinstance(task, Task) else Task(task)
        self._task = replace(task, namespace=task.namespace or producer.namespace)
        read_terms(task_data(self._task), producer.namespace)
        self.run = producer.start(task.question, {"role": "fan-out", "private": contract.get("private")})

    async def decide(self) -> FullProposal | None:
        async with self.run as run:
            branches = (self._branch(name, researcher) for name, researcher in self._researchers)
            outcomes = await asyncio.gather(*branches, return_exceptions=True)
            if run.cancelled:
                raise RunCancelled(run.id)
            for outcome in outcomes:
                if isinstance(outcome, Refused) and outcome.code in OUTAGES:
                    raise outcome  # the best may be among those that have no verdict yet
            valid = [each for each in outcomes if isinstance(each, FullProposal) and each.valid]
            winner = max(valid, key=lambda proposal: proposal.score, default=None)  # a tie goes to the first
            _conclude(run, winner, f"{len(valid)} of {len(outcomes)} researchers made a valid proposal.")
            return winner

    async def _branch(self, name: str, researcher: Researcher) -> FullProposal | BaseException:
        options: dict[str, Any] = {"role": name, "task": task_data(self._task), **self._contract}
        try:
            async with self._knowledge._producer.start(self._task.question, options) as run:
                answer = await _answer(run, partial(researcher, self._task))
                proposal = await asyncio.wrap_future(self._knowledge._propose(answer, self._task, run.id))
                said = f"Score {proposal.score:.2f}." if proposal.valid else f"Invalid: {proposal.notes}."
                # Text around the JSON, or in its place, would be in no other entry.
                _conclude(run, proposal, said, None if isinstance(answer, Mapping) else answer)
                return proposal
        except (Exception, SystemExit) as error:  # a task's SystemExit would end the whole loop
            log.warning("researcher %s dropped out: %s", quoted(name), type(error).__name__)
            return error


def _named(given: Researchers) -> list[tuple[str, Researcher]]:
    if isinstance(given, Mapping):
        named = [(text(name), each) for name, each in given.items()]
    else:
        named = [(getattr(each, "__name__", type(each).__name__), each) for each in given]
    for name, researcher in named:
        if not callable(researcher):
            raise TypeError(f"researcher {name!r} cannot be called; pass functions that take the task")
    return named


def _conclude(run: Run, proposal: FullProposal | None, summary: str, answer: object = None) -> None:
    """Only a valid proposal completes the work."""
    result = {"proposal": proposal.id if proposal else None} | ({} if answer is None else {"answer": answer})
    run.stop("completed", summary, claim="complete" if proposal and proposal.valid else None, result=result)


async def _answer(run: Run, call: "partial[object]") -> object:
    answer = call() if inspect.iscoroutinefunction(call) else await _until_returned(run, call)
    if inspect.isawaitable(answer):
        answer = await answer
    if run.cancelled:
        raise RunCancelled(run.id)
    if answer is None:
        raise ValueError("the researcher gave no answer")
    return answer


async def _until_returned(run: Run, call: Callable[[], object]) -> object:
    """A thread cannot be interrupted. Its run stays open, and cancelled, until the code has noticed."""
    loop, returned = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(returned.set)

    outcome = _in_thread(call)
    outcome.add_done_callback(wake)
    interruption = None
    while not returned.is_set():
        try:
            await returned.wait()
        except asyncio.CancelledError as error:  # it can come twice: for this run, and for the fan-out's
            interruption = error
            run._cancellation.wind_down(error)
    if interruption:
        raise interruption
    return outcome.result()


def _in_thread(call: Callable[[], ResultT]) -> Future[ResultT]:
    """Not an executor's: it would limit how many run at once, and hold up the process's exit."""
    outcome: Future[ResultT] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=(work,), name="attestream-research", daemon=True).start()
    return outcome
