"""A small team that investigates made-up incidents, for as long as it is left running."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress

from attestream import AsyncLedger, BoundExceeded, Refused, Run, RunCancelled

INCIDENTS = (
    ("Checkout returns 502 for one request in ten", "The payments database ran out of connections."),
    ("Search results are a day old", "The nightly index job stopped at a malformed record."),
    ("Sign-in is slow in one region", "A cache node was removed and its keys were never rebalanced."),
    ("The export queue keeps growing", "One worker retries the same oversized report for ever."),
)
SMALL, LARGE = "small-model", "large-model"
DOLLARS_PER_TOKEN = {SMALL: 4e-7, LARGE: 6e-6}
LEASE_S = 10


class Team:
    def __init__(self, ledger: AsyncLedger) -> None:
        self._ledger = ledger
        self._chance = random.Random(7)
        self._risk_tolerance = 2

    async def _pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds * self._chance.uniform(0.6, 1.4))

    async def _think(self, run: Run, model: str, prompt: str, answer: str) -> None:
        async with run.model(model, input=prompt) as call:
            await self._pause(0.7)
            used_in, used_out = self._chance.randint(600, 4000), self._chance.randint(60, 500)
            cost = round((used_in + 4 * used_out) * DOLLARS_PER_TOKEN[model], 6)
            call.output, call.usage = (
                answer,
                {"input_tokens": used_in, "output_tokens": used_out, "cost_usd": cost},
            )

    async def _search(self, source: str, incident: str, fails: bool) -> None:
        with suppress(ConnectionError, RunCancelled):
            async with self._ledger.run(
                incident, role=f"{source} reader", model=SMALL, export="incidents"
            ) as run:
                async with run.tool(f"search_{source}", input={"query": incident}) as call:
                    await self._pause(0.6)
                    if fails:
                        raise ConnectionError(f"the {source} service closed the connection")
                    call.output = {"matches": self._chance.randint(3, 400)}
                await self._think(
                    run, SMALL, f"What do the {source} show?", "A change just before the fault."
                )
                run.finish(f"The {source} point to a recent change.")

    async def investigate(self, number: int) -> None:
        """Two spawned readers, of which one sometimes fails, and sometimes a continuation."""
        incident, cause = INCIDENTS[number % len(INCIDENTS)]
        stuck = number % 2 == 0
        async with self._ledger.run(
            incident,
            task="Find the cause of the incident",
            role="analyst",
            model=LARGE,
            profile="default",
            max_tool_calls=5,
            export="incidents",
            labels={"ticket": f"INC-{100 + number}"},
        ) as run:
            await self._think(run, LARGE, incident, "Read the logs and the metrics.")
            await asyncio.gather(
                self._search("logs", incident, False), self._search("metrics", incident, stuck)
            )
            if stuck:
                run.stop(
                    "awaiting_input",
                    "The metrics cannot be read. Someone must grant access.",
                    claim="partial",
                )
            else:
                await self._think(run, LARGE, "Weigh the findings.", cause)
                run.finish(cause)
        if stuck:
            await self._pause(1)
            async with self._ledger.continue_run(run, "Access is granted. Go on.") as again:
                await self._search("metrics", incident, False)
                await self._think(again, LARGE, "Weigh the findings.", cause)
                again.finish(cause)

    async def watch(self, number: int) -> None:
        """It ends only when someone cancels it."""
        async with self._ledger.run(
            "Watch the error rate", id=f"watcher-{number + 1}", role="watcher", lease_s=LEASE_S
        ) as run:
            while True:
                async with run.tool("read_error_rate") as call:
                    await self._pause(0.3)
                    call.output = round(self._chance.uniform(0.1, 2.5), 2)
                await self._pause(2)

    async def overreach(self, number: int) -> None:
        """In turn: cancelled by a scheduler, out of budget, and stopped from writing."""
        async with self._ledger.run(
            "Tidy old reports", role="janitor", profile="default", max_tool_calls=3, read_only=True
        ) as run:
            for page in itertools.count(1):
                async with run.tool("list_reports", input={"page": page}) as call:
                    await self._pause(0.5)
                    call.output = f"{self._chance.randint(20, 50)} reports"
                if page == 2 and number % 3 == 0:
                    self._ledger.cancel(run.id, by="scheduler", reason="The maintenance window has closed.")
                    await asyncio.sleep(LEASE_S)
                if page == 2 and number % 3 == 2:
                    async with run.tool("delete_reports", mutates=True):
                        raise AssertionError("a read-only run never gets here")

    async def tune(self, _: int) -> None:
        old = self._risk_tolerance
        self._risk_tolerance = self._chance.choice([level for level in (old - 1, old + 1) if 0 <= level <= 5])
        raised = self._risk_tolerance > old
        reason = (
            "The last fixes went out without a rollback." if raised else "A fix had to be rolled back today."
        )
        self._ledger.change_axis(
            "risk_tolerance", self._risk_tolerance, old_value=old, reason=reason, recorder="demo"
        )

    async def repeat(self, job: Callable[[int], Awaitable[None]], pause_s: float) -> None:
        for number in itertools.count():
            with suppress(RunCancelled, BoundExceeded, Refused):  # each is on the record already
                await job(number)
            await self._pause(pause_s)


async def keep_busy() -> None:
    team = Team(AsyncLedger(source="attestream-demo"))
    jobs = ((team.tune, 25), (team.watch, 3), (team.investigate, 5), (team.overreach, 8))
    await asyncio.gather(*(team.repeat(job, pause_s) for job, pause_s in jobs))
