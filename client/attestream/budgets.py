"""Whether a run may make a call: its own bounds, those from above it, and what its tree of runs has spent."""

import asyncio
import logging
import os
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from attestream.context import Reference
from attestream.delivery.recorder import Recorder
from attestream.endings import BoundExceeded
from attestream.transport.link import Unreachable, ignoring
from attestream.transport.reading import Reader
from attestream.transport.settings import STEP_BUDGET_VARIABLE
from attestream_contracts.api.queries import GetRates, GetRun
from attestream_contracts.errors import Code, quoted
from attestream_contracts.log.data import Amount, Count, NamespaceSettings, Rates
from attestream_contracts.runs import contract
from attestream_contracts.runs.bounds import UNBOUNDED, bounds_of, narrowed, narrowest, overspent
from attestream_contracts.runs.cost import cost_of
from attestream_contracts.runs.events import Bounds, Budget, RunStarted, Usage
from attestream_contracts.runs.usage import read_usage
from attestream_contracts.runs.views import RunView, UsageTotals, to_cost_units, to_dollars

log = logging.getLogger("attestream")

LEDGER_WAIT_S = 2.0
"""How long a call waits to learn its bounds, or what other processes have spent."""
RETRY_AFTER_S = 10.0
"""After a wait in vain, calls go by what this process knows for this long."""
MAX_HEADER_BOUNDS_CHARS = 4096
MAX_LEVELS_ASKED = 64

_NO_BOUNDS = "none"


def bound_exceeded(breach: contract.Breach) -> BoundExceeded | None:
    return BoundExceeded(breach.message, str(breach.flag), breach.stop_reason) if breach.stop_reason else None


class Model(NamedTuple):
    name: str
    provider: str | None


class Meter:
    """One ledger's knowledge of prices, and its way to ask for more without being held up by an outage."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._rates: dict[Model, Rates] = {}
        self._retry_at = 0.0

    def rates(self, model: Model) -> Rates | None:
        return (self.recorder.namespace_settings.prices or {}).get(model.name) or self._rates.get(model)

    async def learn_rates(self, ask: Reader, model: Model) -> None:
        if self.rates(model) is None:
            answer = await ask(GetRates(model=model.name, provider=model.provider))
            self._rates |= {model: answer.rates} if answer.rates else {}

    def asking(self, reading: Callable[[Reader], Awaitable[None]]) -> "Question | None":
        if time.monotonic() < self._retry_at:
            return None
        try:
            return Question(self.recorder.read(reading), self._rest)
        except Unreachable:
            return None

    def asking_for_receipts(self) -> "Question | None":
        """Any read comes after all that was recorded."""
        return self.asking(_nothing)

    def _rest(self) -> None:
        self._retry_at = time.monotonic() + RETRY_AFTER_S


class Question:
    """A read that takes effect by itself whenever it ends. Waiting for it is brief, and never raises."""

    def __init__(self, reading: Future[None], on_silence: Callable[[], None]) -> None:
        self._on_silence = on_silence
        self._ended: Future[None] = Future()
        reading.add_done_callback(lambda _: self._ended.set_result(None))

    def wait(self) -> None:
        if wait([self._ended], LEDGER_WAIT_S).not_done:
            self._on_silence()

    async def wait_async(self) -> None:
        if not self._ended.done():
            await asyncio.wait([asyncio.wrap_future(self._ended)], timeout=LEDGER_WAIT_S)
        if not self._ended.done():
            self._on_silence()


@dataclass(eq=False)
class Allowance:
    """One run's `max_tokens` and `max_cost_usd`. Every run below it in this process shares the object."""

    run: str
    limits: Bounds
    shared: bool = False
    """Another process is known to spend from it too."""
    tokens: int = 0
    cost_units: int = 0
    unpriced: list[tuple[Model, Usage]] = field(default_factory=list)
    uncounted: str | None = None
    """A model that answered without saying what it had used."""
    tokens_elsewhere: int = 0
    cost_units_elsewhere: int = 0

    def used(self) -> UsageTotals:
        cost = to_dollars(self.cost_units + self.cost_units_elsewhere)
        return UsageTotals(input_tokens=self.tokens + self.tokens_elsewhere, cost_usd=cost)

    def spend(self, model: Model, usage: Usage) -> None:
        tokens = (usage.input_tokens or 0) + (usage.output_tokens or 0)
        self.tokens += tokens
        self.cost_units += to_cost_units(usage.cost_usd or 0)
        if tokens and usage.cost_usd is None and self.limits.max_cost_usd is not None:
            self.unpriced.append((model, usage))

    def price(self, meter: Meter) -> None:
        calls, self.unpriced = self.unpriced, []
        for model, usage in calls:
            if rates := meter.rates(model):
                self.cost_units += to_cost_units(cost_of(usage, rates))
            else:
                self.unpriced.append((model, usage))

    def learn(self, total: UsageTotals) -> None:
        """The total may lack our latest calls, so this understates the others' part, and never overstates."""
        tokens = total.input_tokens + total.output_tokens
        self.tokens_elsewhere = max(self.tokens_elsewhere, tokens - self.tokens)
        if not self.unpriced:
            cost_units = to_cost_units(total.cost_usd)
            self.cost_units_elsewhere = max(self.cost_units_elsewhere, cost_units - self.cost_units)

    def refusal(self) -> BoundExceeded | None:
        for breach in overspent(self.limits, self.used(), to_the_limit=True):
            return bound_exceeded(breach)
        if self.uncounted:
            why = f"model {quoted(self.uncounted)} reported no usage"
        elif self.unpriced:
            name = quoted(self.unpriced[0][0].name)
            why = (
                f"no price is known for {name}; give the namespace one, and see that the ledger is reachable"
            )
        else:
            return None
        return BoundExceeded(f"the budget cannot be kept: {why}", "unknown_usage", "policy_stop")


class _Balance(msgspec.Struct, array_like=True):
    run: str
    limits: Bounds
    tokens: Count
    cost_usd: Amount


class _Handed(msgspec.Struct, omit_defaults=True):
    """What the header's `bounds` holds."""

    bounds: Bounds = UNBOUNDED
    balances: list[_Balance] = []


def _read_handed(text: str | None) -> _Handed | None:
    if text is None or text == _NO_BOUNDS:
        return None if text is None else _Handed()
    try:
        return msgspec.json.decode(urlsafe_b64decode(text + "=="), type=_Handed)
    except ValueError:
        log.warning("the bounds in a run's header cannot be read, so the ledger is asked for them")
        return None


def _limits(bounds: Bounds) -> Bounds:
    return Bounds(max_tokens=bounds.max_tokens, max_cost_usd=bounds.max_cost_usd)


@dataclass(eq=False)
class _ProcessSteps:
    """Whoever starts an agent cannot know which runs it will open, so its budget covers them all."""

    terms: RunStarted
    steps: int = 0
    tool_calls: int = 0


@cache
def _process_steps(budget: str) -> _ProcessSteps:
    try:
        return _ProcessSteps(RunStarted(budget=msgspec.json.decode(budget, type=Budget)))
    except ValueError as error:
        raise ValueError(f"{STEP_BUDGET_VARIABLE} holds no budget: {error}") from None


def _refusal(
    counted: "Guard | _ProcessSteps", step: dict[str, Any], settings: NamespaceSettings
) -> BoundExceeded | None:
    done = counted.steps, counted.tool_calls
    call = contract.Call(step["name"], step["kind"], step.get("model"), "mutates" in step, *done)
    breaches = contract.step_breaches(counted.terms, call, settings)
    return next(filter(None, map(bound_exceeded, breaches)), None)


class Guard:
    """Counts what this process has run, on top of what the run had done when it was opened here.

    Its caller holds the recorder's lock.
    """

    def __init__(self, meter: Meter, run_id: str, terms: RunStarted) -> None:
        self._meter, self.run_id, self.terms = meter, run_id, terms
        self.steps = self.tool_calls = 0
        self.spent: BoundExceeded | None = None
        """The budget that has refused a call. From then on it refuses all."""
        self.allowances: dict[str, Allowance] = {}
        self._above: Guard | None = None
        self._wholes: tuple[Guard, ...] = ()
        """The runs above whose `max_steps` and `max_tool_calls` count this one's steps too."""
        self._unasked: str | None = None
        """A run above, in another process, whose bounds only the ledger can tell."""
        budget = os.environ.get(STEP_BUDGET_VARIABLE)
        self._process = _process_steps(budget) if budget else None
        self._unbounded = not (budget or terms.budget or terms.tools or terms.models or terms.read_only)
        if terms.budget:
            self._allow(run_id, bounds_of(terms))

    def _allow(self, run_id: str, bounds: Bounds) -> Allowance | None:
        if (limits := _limits(bounds)) == UNBOUNDED:
            return None
        return self.allowances.setdefault(run_id, Allowance(run_id, limits, shared=run_id != self.run_id))

    def _impose(self, bounds: Bounds | None) -> None:
        if bounds and bounds != UNBOUNDED:
            self.terms, self._unbounded = narrowed(self.terms, bounds), False

    def rename(self, run_id: str) -> None:
        """Its id was taken, and what that earlier run spent is not ours."""
        if own := self.allowances.get(self.run_id):
            own.run = run_id
        self.run_id = run_id

    def under(self, above: "Guard") -> None:
        """The run is spawned by one in this process."""
        self._above, self._unasked, self.spent = above, above._unasked, above.spent
        if not above._unbounded:
            self.allowances = above.allowances | self.allowances
            self._impose(bounds_of(above.terms))
            self._unbounded = False

    def part_of(self, above: "Guard") -> None:
        """A framework spawned the run, so nobody could give it a budget of steps of its own."""
        self._wholes = (above, *above._wholes)

    def under_remote(self, above: Reference) -> None:
        if (handed := _read_handed(above.bounds)) is None:
            self._unasked = above.id
            return
        self._impose(handed.bounds)
        for balance in handed.balances:
            if allowance := self._allow(balance.run, balance.limits):
                allowance.shared, self._unbounded = True, False
                allowance.learn(UsageTotals(input_tokens=balance.tokens, cost_usd=balance.cost_usd))

    def adopt(self, view: RunView, *, shared: bool) -> None:
        """The run was continued or attached to, so the ledger knows what is above it."""
        self._impose(view.imposed)
        if own := self.allowances.get(self.run_id):
            own.shared |= shared
        if view.imposed and _limits(view.imposed) != UNBOUNDED:
            self._unasked = view.id

    def handed_on(self) -> str | None:
        """The header's `bounds`. Without them, the receiver asks the ledger."""
        balances = []
        for allowance in self.allowances.values():
            allowance.shared, used = True, allowance.used()
            balances.append(_Balance(allowance.run, allowance.limits, used.input_tokens, used.cost_usd))
        handed = _Handed(replace(bounds_of(self.terms), max_tokens=None, max_cost_usd=None), balances)
        if handed == _Handed():
            return None if self._unasked else _NO_BOUNDS
        text = urlsafe_b64encode(msgspec.json.encode(handed)).decode().rstrip("=")
        return None if self._unasked or len(text) > MAX_HEADER_BOUNDS_CHARS else text

    def question(self, step: dict[str, Any]) -> Question | None:
        """What to wait for before a call. A model's takes long enough to ask even if no sharer is known."""
        if not (self.allowances or self._unasked) or self.spent or step["kind"] == "note":
            return None
        model = self._model_of(step) if step["kind"] == "model" else None
        if model or self._unasked or any(each.shared or each.unpriced for each in self.allowances.values()):
            return self._meter.asking(partial(self._catch_up, model))
        return None

    def last_question(self) -> Question | None:
        """Once it is answered, whoever shares a budget finds our part of it."""
        spent_here = (each for each in self.allowances.values() if each.tokens or each.cost_units)
        return self._meter.asking_for_receipts() if any(each.shared for each in spent_here) else None

    async def _catch_up(self, model: Model | None, ask: Reader) -> None:
        if above := self._unasked:
            with ignoring(Code.NOT_FOUND):  # its start may still be on its way
                await self._ask_about(ask, above)
        for allowance in list(self.allowances.values()):
            if allowance.limits.max_cost_usd is not None:
                for unpriced in filter(None, {model, *(each for each, _ in allowance.unpriced)}):
                    await self._meter.learn_rates(ask, unpriced)
            with ignoring(Code.NOT_FOUND):
                view = await ask(GetRun(run=allowance.run))
                with self._meter.recorder.lock:
                    allowance.price(self._meter)
                    allowance.learn(view.tree_usage or view.usage)

    async def _ask_about(self, ask: Reader, run_id: str) -> None:
        """Go up for as long as there is a budget further up. One that was only continued holds no longer."""
        holds = run_id != self.run_id
        for _ in range(MAX_LEVELS_ASKED):
            view = await ask(GetRun(run=run_id))
            own = bounds_of(contract.contract_of(view.contract).terms) if holds else UNBOUNDED
            with self._meter.recorder.lock:
                self._impose(narrowest(own, view.imposed))
                self._allow(view.id, own)
            if view.parent is None or view.imposed is None or _limits(view.imposed) == UNBOUNDED:
                break
            run_id, holds = view.parent, view.relation == "spawned"
        self._unasked = None

    def exhausted(self, step: dict[str, Any]) -> BoundExceeded | None:
        """Why the run may make no more calls, whatever they are."""
        if self.spent is None and self.allowances and step["kind"] != "note":
            for allowance in self.allowances.values():
                allowance.price(self._meter)
                if refusal := allowance.refusal():
                    for guard in self._up_to(allowance.run):
                        guard._stick(refusal)
                    return refusal
        return self.spent and BoundExceeded(*self.spent.args)

    def _up_to(self, run_id: str) -> Iterator["Guard"]:
        guard: Guard | None = self
        while guard:
            yield guard
            guard = None if guard.run_id == run_id else guard._above

    def _stick(self, refusal: BoundExceeded) -> None:
        if refusal.stop_reason == "budget_exhausted":
            self.spent = self.spent or BoundExceeded(*refusal.args)

    def admit(self, step: dict[str, Any]) -> BoundExceeded | None:
        """Count the step, or say why it must not run."""
        settings = self._meter.recorder.namespace_settings
        if not self._unbounded or settings.blocked_models:
            for guard in (self, *self._wholes):
                if refusal := guard._own_refusal(step, settings) or (None if guard is self else guard.spent):
                    for each in self._up_to(guard.run_id):
                        each._stick(refusal)
                    return BoundExceeded(*refusal.args)
        self._count(step, 1)
        return None

    def allows(self, step: dict[str, Any]) -> bool:
        """Whether `admit` would let it run now."""
        settings = self._meter.recorder.namespace_settings
        return not any(each._own_refusal(step, settings) or each.spent for each in (self, *self._wholes))

    def _own_refusal(self, step: dict[str, Any], settings: NamespaceSettings) -> BoundExceeded | None:
        own = _refusal(self, step, settings)
        return _refusal(self._process, step, settings) if self._process and not own else own

    def give_back(self, step: dict[str, Any]) -> None:
        """The call was put off, and counts when it is made."""
        self._count(step, -1)

    def _count(self, step: dict[str, Any], calls: int) -> None:
        for counted in (self, *self._wholes, self._process):
            if counted:
                counted.steps += calls
                counted.tool_calls += calls * (step["kind"] == "tool")

    def spend(self, step: dict[str, Any]) -> None:
        """Count the usage of a step that has ended."""
        if "usage" not in step and step["kind"] != "model":
            return
        usage, model = read_usage(step.get("usage")), self._model_of(step)
        for allowance in self.allowances.values():
            if usage:
                allowance.spend(model, usage)
            elif step["kind"] == "model" and step["status"] == "completed":
                allowance.uncounted = model.name

    def _model_of(self, step: dict[str, Any]) -> Model:
        return Model(step.get("model") or self.terms.model or step["name"], step.get("provider"))


async def _nothing(_: Reader) -> None:
    pass
