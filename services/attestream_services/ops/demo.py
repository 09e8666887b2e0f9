"""A made-up team for `attestream up --demo`, which investigates made-up incidents. No model is called.

Its past hour is sent as plain events, so that no page starts empty: the SDK records only the present.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count, cycle
from random import Random
from typing import Any, NamedTuple
from uuid import uuid4

from attestream import ApprovalRejected, AsyncLedger, BoundExceeded, Run, RunCancelled, Usage, research
from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import LATEST, GetRun, GetStats
from attestream_contracts.api.wire import Rejection
from attestream_contracts.errors import Refused
from attestream_contracts.times import format_time


class Incident(NamedTuple):
    symptom: str
    cause: str
    remedy: str


INCIDENTS = (
    Incident(
        "Checkout returns 502 for one request in ten",
        "The payments database ran out of connections.",
        "Raise the payments pool to 200 connections",
    ),
    Incident(
        "Search results are a day old",
        "The nightly index job stopped at a malformed record.",
        "Make the index job skip malformed records",
    ),
    Incident(
        "Sign-in is slow in one region",
        "A cache node was removed and its keys were never rebalanced.",
        "Rebalance the session cache",
    ),
    Incident(
        "The export queue keeps growing",
        "One worker retries the same oversized report for ever.",
        "Limit each export to five attempts",
    ),
)
SOURCE = "attestream-demo"
SMALL, LARGE = "small-model", "large-model"
RISK_TOLERANCE = 2
"""Where the past leaves this axis, and the agents take it up."""

_DOLLARS_PER_TOKEN = {SMALL: 4e-7, LARGE: 6e-6}
LEASE_S = 10
REPLY_S = 6
_ROLLED_BACK = "A fix had to be rolled back today."
PRIVATE_RUN = "refund-7731"
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"

_Event = dict[str, Any]
_Job = Callable[[AsyncLedger, int], Awaitable[None]]
_chance = Random(7)

# Minutes ago, the axis, its new value, and why.
_CHANGES = (
    (58, "risk_tolerance", "1", "The team is new to this system, so every fix is reviewed."),
    (58, "planning_strictness", "strict", "Each investigation begins with a written plan."),
    (44, "risk_tolerance", "2", "Ten fixes in a row went out without a rollback."),
    (37, "planning_strictness", "light", "Plans took longer than the small incidents themselves."),
    (30, "risk_tolerance", "4", "The backlog is long, and the fixes in it are small."),
    (17, "planning_strictness", "moderate", "Two investigations went round in circles."),
    (15, "risk_tolerance", str(RISK_TOLERANCE), "A fix made checkout slower, and was rolled back."),
)
# As reported: the ledger works out the outcome, and lowers the claim of the first.
_BAD_ENDINGS = (
    {"reason": "the tool was blocked", "claim": "complete", "summary": "Restarted the service."},
    {"reason": "error", "summary": "ConnectionError: the logs service closed the connection"},
    {"reason": "budget_exhausted", "claim": "partial", "summary": "Two of five hosts were read."},
    {"reason": "timed_out", "summary": "TimeoutError: no answer in 30 s"},
    {"reason": "awaiting_input", "claim": "partial", "summary": "Someone must approve the restart."},
    {"reason": "user_cancelled", "summary": "The incident was a duplicate."},
    {"reason": "insufficient_grounding", "summary": "The logs of that hour are gone."},
    {"reason": "policy_stop", "summary": "Changes are frozen until Monday."},
    {"reason": "end_turn"},
)


def usage_of(model: str, chance: Random) -> Usage:
    used_in, used_out = chance.randint(600, 4000), chance.randint(60, 500)
    cost = round((used_in + 4 * used_out) * _DOLLARS_PER_TOKEN[model], 6)
    return {"input_tokens": used_in, "output_tokens": used_out, "cost_usd": cost}


class _Past:
    """Events whose times are given in seconds before `now`."""

    def __init__(self, now: datetime) -> None:
        self._now = now
        self._chance = Random(7)

    def _time(self, ago_s: float) -> str:
        return format_time(self._now - timedelta(seconds=ago_s))

    def _event(self, ago_s: float, type: str, subject: str, **data: object) -> _Event:
        return {"type": type, "subject": subject, "time": self._time(ago_s), "data": data}

    def _run(self, ago_s: float, id: str, stop: dict[str, str] | None, **contract: Any) -> Iterator[_Event]:
        subject, model = f"run/{id}", contract.setdefault("model", SMALL)
        yield self._event(ago_s, "run.started", subject, profile="default", **contract)
        fails = stop is not None and stop["reason"] in ("error", "timed_out")
        steps: tuple[dict[str, object], ...] = (
            {"name": model, "kind": "model", "model": model, "usage": usage_of(model, self._chance)}
            | {"input": contract["input"], "output": "Read the logs of the last hour."},
            {"name": "search_logs", "kind": "tool", "input": {"level": "error", "minutes": 60}}
            | ({"status": "failed"} if fails else {"output": {"matches": self._chance.randint(3, 400)}}),
        )
        for step in steps:
            elapsed_ms = self._chance.randint(400, 3000)
            ago_s -= elapsed_ms / 1000
            yield self._event(ago_s, "run.step", subject, elapsed_ms=elapsed_ms, **step)
        if stop:
            yield self._event(ago_s - 0.1, "run.stopped", subject, **stop)

    def profile(self) -> Iterator[_Event]:
        values: dict[str, str] = {}
        for number, (minutes, axis, value, reason) in enumerate(_CHANGES, 1):
            change = {"axis_name": axis, "old_value": values.get(axis), "new_value": value, "reason": reason}
            cited = {"recorder": "demo", "evidence_refs": [f"reviews/{number}.md"]}
            yield self._event(60 * minutes, "profile.axis_changed", "profile/default", **change, **cited)
            values[axis] = value
        gate = {"section": "Rollout", "new_content": "A fix goes to one region first, for ten minutes."}
        why = {"file_name": "workflow_policy", "reason": "One fix took every region down at once."}
        yield self._event(60 * 58, "profile.policy_changed", "profile/default", **gate, **why)

    def routine(self) -> Iterator[_Event]:
        bad_endings = cycle(_BAD_ENDINGS)
        for number in range(1, 121):
            incident = self._chance.choice(INCIDENTS)
            solved = {"reason": "completed", "claim": "complete", "summary": incident.cause}
            yield from self._run(
                self._chance.uniform(20, 3400),
                f"triage-{number}",
                solved if number % 4 else next(bad_endings),
                input=incident.symptom,
                role="triager",
                model=self._chance.choice((SMALL, SMALL, LARGE)),
                labels={"team": self._chance.choice(("payments", "search", "platform"))},
            )

    def sweep(self) -> Iterator[_Event]:
        """A tree that is wide enough to fold."""
        done = {"reason": "completed", "claim": "complete"}
        yield self._event(900, "run.started", "run/sweep", input="Check every host's disk", role="foreman")
        for host in range(1, 31):
            yield from self._run(
                900 - host,
                f"sweep-host-{host}",
                done if host % 13 else _BAD_ENDINGS[3],
                input=f"Check the disk of host {host}",
                role="disk checker",
                parent={"run": "sweep", "relation": "spawned"},
            )
        summary = "Two hosts did not answer."
        yield self._event(860, "run.stopped", "run/sweep", **done | {"claim": "partial"}, summary=summary)

    def oddities(self) -> Iterator[_Event]:
        """A run whose process died, and one whose input is erased later."""
        yield from self._run(300, "migration-4", None, input="Move the orders table", role="mover", lease_s=1)
        refunded = {"reason": "completed", "claim": "complete", "summary": "The order was refunded."}
        start, _, *rest = self._run(600, PRIVATE_RUN, refunded, input="Refund order 7731", role="support")
        start["data"] |= {"task": "Answer a refund request"}
        yield from (start | {"private": ["input"]}, *rest)

    def spans(self) -> Iterator[_Event]:
        """What an OpenTelemetry exporter sent of one agent."""
        asked = {"input": "Where is order 5512?", "output": "It ships tomorrow.", "agent": "order helper"}
        looked_up = {"tool": "find_order", "input": {"order": 5512}, "output": {"ships": "tomorrow"}}
        chat = {"model": SMALL, "usage": usage_of(SMALL, self._chance)}
        parts: tuple[tuple[str, str, float, float, dict[str, Any]], ...] = (
            ("invoke_agent", "agent", 120, 116, asked),
            ("chat", "model", 119.9, 118.6, chat),
            ("execute_tool", "tool", 118.5, 117.8, looked_up),
            ("chat", "model", 117.7, 116.1, chat),
        )
        for number, (name, kind, start, end, fields) in enumerate(parts, 1):
            ids = {"trace_id": TRACE, "span_id": f"{number:016x}"}
            parent = {"parent_span_id": f"{1:016x}"} if number > 1 else {}
            times = {"start_time": self._time(start), "end_time": self._time(end)}
            span = {"name": name, "kind": kind, "status": "ok", "service": "storefront"}
            yield self._event(end, "otel.span", f"otel/{TRACE}", **ids, **parent, **times, **span, **fields)


def past_events(now: datetime) -> list[_Event]:
    """In the order of their times, so that each run pins the profile of its moment."""
    past = _Past(now)
    events = [*past.profile(), *past.routine(), *past.sweep(), *past.oddities(), *past.spans()]
    return sorted(events, key=lambda event: event["time"])


async def record_past(now: datetime) -> None:
    """Does nothing on a ledger that has runs already, as after a restart of the agents."""
    async with Client(Settings(), SOURCE) as client:
        if (await client.ask("default", GetStats(after=LATEST))).total.runs:
            return
        await _append(client, past_events(now))
        run = await client.ask("default", GetRun(run=PRIVATE_RUN, after=LATEST))
        erasure = {"digests": [run.attachments["input"].digest], "by": "privacy desk"}
        erasure |= {"reason": "The customer asked for their data to be deleted."}
        await _append(client, [{"type": "attachment.erased", "subject": "erasure/1", "data": erasure}])


async def _append(client: Client, events: list[_Event]) -> None:
    sourced = (event if event["type"] == "otel.span" else event | {"source": SOURCE} for event in events)
    async for result in client.append_events("default", sourced):
        if isinstance(result, Rejection):
            raise Refused(result.error.code, result.error.message)


async def _pause(seconds: float) -> None:
    await asyncio.sleep(seconds * _chance.uniform(0.6, 1.4))


async def _think(run: Run, model: str, prompt: str, answer: str) -> None:
    async with run.model(model, input=prompt) as call:
        await _pause(0.7)
        call.output, call.usage = answer, usage_of(model, _chance)


async def _search(ledger: AsyncLedger, source: str, incident: str, fails: bool) -> None:
    with suppress(ConnectionError, RunCancelled):
        async with ledger.run(incident, role=f"{source} reader", model=SMALL, export="incidents") as run:
            async with run.tool(f"search_{source}", input={"query": incident}) as call:
                await _pause(0.6)
                if fails:
                    raise ConnectionError(f"the {source} service closed the connection")
                call.output = {"matches": _chance.randint(3, 400)}
            await _think(run, SMALL, f"What do the {source} show?", "A change just before the fault.")
            run.finish(f"The {source} point to a recent change.")


async def investigate(ledger: AsyncLedger, number: int) -> None:
    """Two spawned readers, of which one sometimes fails, and sometimes a continuation."""
    incident, cause, _ = INCIDENTS[number % len(INCIDENTS)]
    stuck = number % 2 == 0
    async with ledger.run(
        incident,
        task="Find the cause of the incident",
        role="analyst",
        model=LARGE,
        profile="default",
        max_tool_calls=5,
        export="incidents",
        labels={"ticket": f"INC-{100 + number}"},
    ) as run:
        await _think(run, LARGE, incident, "Read the logs and the metrics.")
        await asyncio.gather(
            _search(ledger, "logs", incident, False), _search(ledger, "metrics", incident, stuck)
        )
        if stuck:
            summary = "The metrics cannot be read. Someone must grant access."
            run.stop("awaiting_input", summary, claim="partial")
        else:
            await _think(run, LARGE, "Weigh the findings.", cause)
            run.finish(cause)
    if stuck:
        await _pause(1)
        async with ledger.continue_run(run, "Access is granted. Go on.", max_tool_calls=8) as again:
            await _search(ledger, "metrics", incident, False)
            await _think(again, LARGE, "Weigh the findings.", cause)
            again.finish(cause)


async def watch(ledger: AsyncLedger, number: int) -> None:
    """It ends only when someone cancels it."""
    async with ledger.run(
        "Watch the error rate", id=f"watcher-{number + 1}", role="watcher", lease_s=LEASE_S
    ) as run:
        while True:
            async with run.tool("read_error_rate") as call:
                await _pause(0.3)
                call.output = round(_chance.uniform(0.1, 2.5), 2)
            await _pause(2)


async def overreach(ledger: AsyncLedger, number: int) -> None:
    """In turn: cancelled by a scheduler, out of budget, and stopped from writing."""
    async with ledger.run(
        "Tidy old reports", role="janitor", profile="default", max_tool_calls=3, read_only=True
    ) as run:
        for page in count(1):
            async with run.tool("list_reports", input={"page": page}) as call:
                await _pause(0.5)
                call.output = f"{_chance.randint(20, 50)} reports"
            if page == 2 and number % 3 == 0:
                ledger.cancel(run.id, by="scheduler", reason="The maintenance window has closed.")
                await asyncio.sleep(LEASE_S)
            if page == 2 and number % 3 == 2:
                async with run.tool("delete_reports", mutates=True):
                    raise AssertionError("a read-only run never gets here")


async def _ask_for_tool(run: Run, tool: str, arguments: dict[str, object], result: object) -> None:
    async with run.model(LARGE) as call:
        await _pause(0.4)
        call.output = {
            "role": "assistant",
            "text": "",
            "tool_calls": [{"name": tool, "arguments": arguments}],
        }
        call.usage = usage_of(LARGE, _chance)
    async with run.tool(tool, input=arguments) as call:
        await _pause(0.2)
        call.output = result


async def assist(ledger: AsyncLedger, number: int) -> None:
    """A conversation of two runs. The second waits until a person approves or rejects its refund."""
    order = 8841 + number
    labels = {"conversation": f"chat-{order}", "customer": f"c-{1042 + number}"}
    turn = partial(ledger.run, role="support", model=LARGE, labels=labels, approve_tools=["refund"])
    question = f"Where is my order {order}? It was due on Monday."
    async with turn(question, id=f"order-{order}") as run:
        await _ask_for_tool(run, "find_order", {"order": order}, {"item": "desk lamp", "parcel": "P-20417"})
        await _ask_for_tool(
            run, "track_parcel", {"parcel": "P-20417"}, "Lost at the sorting centre on Sunday"
        )
        answer = "I am sorry: your desk lamp was lost on its way. I can send another, or refund the $40."
        await _think(run, LARGE, question, answer)
        run.finish(answer)
    question = "Please refund it."
    async with turn(question, id=f"refund-{order}") as run:
        try:
            await _ask_for_tool(run, "refund", {"order": order, "amount": 40, "currency": "USD"}, "Refunded")
            answer = "The $40 are on their way back to your card."
        except ApprovalRejected:
            answer = "I may not refund this order. A colleague will write to you today."
        await _think(run, LARGE, question, answer)
        run.finish(answer)


async def tune(ledger: AsyncLedger) -> None:
    old = RISK_TOLERANCE
    while True:
        new = _chance.choice([level for level in (old - 1, old + 1) if 0 <= level <= 5])
        why = "The last fixes went out without a rollback." if new > old else _ROLLED_BACK
        with suppress(Refused):
            ledger.change_axis("risk_tolerance", new, old_value=old, reason=why, recorder="demo")
        old = new
        await _pause(120)


async def repeat(ledger: AsyncLedger, job: _Job, pause_s: float) -> None:
    for number in count():
        with suppress(RunCancelled, BoundExceeded, Refused):  # each is on the record already
            await job(ledger, number)
        await _pause(pause_s)


async def follow_up(ledger: AsyncLedger, number: int) -> None:
    """Every second item gets an answer. A message about something else resolves none."""
    inbox, key = ledger.tracking("follow-ups"), uuid4().hex[:4]
    remedy, item, request = INCIDENTS[number % len(INCIDENTS)].remedy, f"remedy-{key}", f"ask-{key}"
    inbox.observe(request, f"{remedy}, please.", sender="analyst")
    inbox.open(item, remedy, origin=request)
    await asyncio.sleep(REPLY_S if number else 0)
    if number % 2:
        inbox.observe(f"chat-{key}", "Done with the weekly report.", sender="on-call")
    else:
        inbox.observe(f"reply-{key}", "Done, and live in every region.", sender="on-call", reply_to=request)
        await inbox.resolve(item, evidence=f"reply-{key}")


async def _researcher(incident: Incident, sources: tuple[str, ...], task: research.Task) -> dict[str, object]:
    await asyncio.sleep(0.3 * (1 + len(sources)))
    claims = (incident.cause, f"The remedy: {incident.remedy.lower()}.")
    seen = [{"source": each, "quote": incident.symptom, "capturedAt": time.time() * 1000} for each in sources]
    items = [
        {"id": f"finding-{uuid4().hex[:6]}", "namespace": task.namespace, "claim": claim, "confidence": 0.8}
        | {"evidence": seen, "authoredBy": {"kind": "agent", "id": "researcher"}}
        for claim in claims
    ]
    return {
        "items": items,
        "citations": [{"url": "https://example.com/postmortems", "quote": claim} for claim in claims if seen],
        "proposedWrites": [{"kind": "insert", "namespace": task.namespace, "item": item} for item in items],
        "gaps": [] if len(sources) > 1 else ["No second source was found."],
    }


async def study(ledger: AsyncLedger, number: int) -> None:
    """One researcher cites nothing, so its proposal is invalid. Only the first winner is applied."""
    incident, knowledge = INCIDENTS[number % len(INCIDENTS)], ledger.knowledge("postmortems")
    cited = {"thorough reader": ("postmortem", "pager log"), "quick reader": ("pager log",), "guesser": ()}
    researchers = {name: partial(_researcher, incident, sources) for name, sources in cited.items()}
    best = await research.fan_out_async(knowledge, f"What is known of this? {incident.symptom}", researchers)
    if best and number == 0:
        await knowledge.apply(best, by="demo", reason="It has two independent sources.")


async def main() -> None:
    await record_past(datetime.now(UTC))
    ledger = AsyncLedger(source=SOURCE)
    pauses_s = {watch: 3, assist: 15, investigate: 20, overreach: 30, follow_up: 20, study: 120}
    await asyncio.gather(tune(ledger), *(repeat(ledger, job, pause_s) for job, pause_s in pauses_s.items()))


if __name__ == "__main__":
    asyncio.run(main())
