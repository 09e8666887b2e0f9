"""One invocation of an agent, whatever its framework: the run that it records into, its calls and its end."""

import logging
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self, cast

from msgspec import UNSET
from msgspec.structs import replace

from attestream.approvals import Answers, Requests, ask_at_pause, pass_on
from attestream.arguments import names, step_data, texts
from attestream.budgets import Guard
from attestream.context import Scope, leave, scope, scopes
from attestream.endings import RunCancelled
from attestream.integrations.activity import (
    Activity,
    FrameworkCall,
    as_data,
    is_cancelled,
    messages_of,
    reason_of_finish,
)
from attestream.integrations.replies import with_verbatim
from attestream.ledger import Ledger, Recording
from attestream.producer import Producer
from attestream.rerunning.current import current_script
from attestream.run import Run, current_run
from attestream.transport.link import ignoring
from attestream_contracts.errors import Code, Refused
from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.messages.message import prompt_of
from attestream_contracts.runs.contract import Call, step_breaches
from attestream_contracts.runs.events import RunStarted
from attestream_contracts.runs.outcome import StopReason

log = logging.getLogger("attestream")

MAX_PAUSES_KEPT = 10_000


class _Pause(NamedTuple):
    producer: Producer
    run_id: str
    terms: RunStarted
    private: tuple[str, ...]
    requests: Requests


_paused_runs: OrderedDict[Hashable, _Pause] = OrderedDict()
"""By the framework's own key of the pause."""


class Integration:
    """What one module's `instrument` was last given."""

    producer: Producer
    mutating: Collection[str] = ()

    def __init__(self, *span_scopes: str) -> None:
        self.span_scopes = span_scopes
        """Parts of the names of the OpenTelemetry instrumentations that see the same calls."""

    def switch_on(self, ledger: Recording | None, mutating: object) -> bool:
        """Whether it was off, so that its hooks are yet to be installed."""
        self.producer, self.mutating = (ledger or Ledger())._producer, frozenset(names(mutating))
        was_off = self not in switched_on
        switched_on.add(self)
        return was_off


switched_on: set[Integration] = set()


@dataclass(slots=True)
class AgentScope(Scope):
    """Code that an agent runs. Another agent that is invoked here is a sub-agent."""

    invocation: "Invocation | None" = None


def current_invocation() -> "Invocation | None":
    """The nearest, although a run's block may lie between."""
    return next((each.invocation for each in scopes() if isinstance(each, AgentScope)), None)


class Invocation:
    """It records into the current run. With none, or as a sub-agent, it has a run of its own."""

    def __init__(
        self,
        integration: Integration,
        name: str | None,
        input: object,
        *,
        conversation: str | None = None,
        resumes: Iterable[Hashable] = (),
        is_agent: bool = True,
        answers: Answers | None = None,
    ) -> None:
        """`resumes` has the keys of the pauses that it may be taking up, and `answers` what it is told."""
        self._integration, run = integration, current_run()
        self._world = integration, current_script(in_a_run=run is not None)
        """A rerun takes up no real pause, and no real agent one of a rerun's."""
        keys = [(self._world, key) for key in resumes]
        paused = [found for key in keys if (found := _paused_runs.pop(key, None))]
        self._owns_run = run is None or (is_agent and isinstance(next(scopes()), AgentScope))
        self.is_sub_agent = run is not None and self._owns_run
        if run is None or self._owns_run:
            prompt = prompt_of(messages_of(input, "user")) or input
            options = {"role": name, "labels": None if run else texts(conversation=conversation) or None}
            producer = cast(Producer, run._keeper) if run else integration.producer
            goes_on = paused and not producer.enclosing()
            above = run
            run = _continued(paused[0], prompt, options) if goes_on else producer.start(prompt, options)
            if above:
                run._guard.part_of(above._guard)
                run._requests.unclaimed = above._requests.unclaimed  # its questions were asked up there
        self.run, self._activity, self._is_agent = run, Activity.of(run), is_agent
        for key in keys:
            self._activity.pauses.pop(key, None)
        self._last_finish: str | None = None
        if answers and not self.is_sub_agent and self._is_real():
            self._pass_on(answers)

    def _is_real(self) -> bool:
        """Until a rerun goes live, nobody is asked anything, and nothing is decided."""
        return self.run._following is None or self.run._following.script.is_live

    def _pass_on(self, answers: Answers) -> None:
        """An outage holds up only the calls that the contract makes wait."""
        run, link = self.run, self.run._guard.terms.parent
        earlier = [link.run] if link and link.relation != "spawned" else []
        if run._following:  # it may continue a real run
            earlier = list(filter(run._following.script.block.own_run, earlier))
        try:
            for asked_in in (*earlier, run.id):
                run._recorder.read(partial(pass_on, run, asked_in, answers)).result()
        except Refused as refusal:
            log.warning("the answers with which run %r goes on are not recorded: %s", run.id, refusal)

    def asks(self, tool: str, input: object, call_id: str) -> None:
        if self._is_real():
            ask_at_pause(self.run, tool, input, call_id)

    def enter_scope(self) -> AgentScope:
        """Until `leave_scope`, this context's current run is the invocation's."""
        scope.set(entered := AgentScope(self.run._reference, next(scopes(), None), self.run, invocation=self))
        return entered

    @staticmethod
    def leave_scope(entered: AgentScope) -> None:
        leave(entered, dropped=True)  # a framework may end a call in another context than it began it in

    def check_cancel(self) -> None:
        if is_cancelled(self.run):
            raise RunCancelled(self.run.id)

    def model(
        self, name: str, provider: str | None, request: object, hosted_tools: Iterable[str] = ()
    ) -> FrameworkCall:
        """A provider runs its hosted tools unasked, so a forbidden one is refused with the request."""
        for tool in hosted_tools:
            call = Call(tool, "tool", None, tool in self._integration.mutating, 0, 0)
            if any(step_breaches(self.run._guard.terms, call, NamespaceSettings())):
                return self.tool(tool, None, None)
        data = step_data(name, "model", as_data(messages_of(request, "user")), name, False)
        return self._activity.call(data | texts(provider=provider), self)

    def replied(self, call: FrameworkCall, reply: object, said: str | None, usage: object) -> None:
        messages = messages_of(reply, "assistant")
        call.output, call.usage = with_verbatim(as_data(messages), said), usage
        self._last_finish = messages[-1].finish_reason if messages else None

    def tool(self, name: str, arguments: object, call_id: str | None) -> FrameworkCall:
        data = step_data(name, "tool", arguments, None, name in self._integration.mutating)
        return self._activity.call(data | texts(tool_call_id=call_id), self)

    def answered(self, answer: object) -> None:
        if self._is_agent or self._owns_run:
            self.run._result = answer
            reason = reason_of_finish(self._last_finish or "")
            why = f"The model's answer was cut short: {self._last_finish}."
            self._activity.cut_short = {"reason": reason, "summary": why} if reason else {}

    def stopped_early(self, reason: StopReason, summary: str) -> None:
        self._activity.cut_short = {"reason": reason, "summary": summary}

    def paused(self, key: Hashable, waiting_for: str) -> None:
        self._activity.pauses[self._world, key] = waiting_for
        run = self.run
        terms = replace(run._guard.terms, input=UNSET, task=UNSET, context=UNSET)
        _paused_runs[self._world, key] = _Pause(
            cast(Producer, run._keeper), run.id, terms, run._private, run._requests
        )
        while len(_paused_runs) > MAX_PAUSES_KEPT:
            _paused_runs.popitem(last=False)

    def end(self, error: BaseException | None = None) -> None:
        self._activity.end_calls(error, self)
        if self._owns_run:
            self.run.__exit__(None, error, None)

    async def __aenter__(self) -> Self:
        self._scope = self.enter_scope()
        return self

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.leave_scope(self._scope)
        self._activity.end_calls(error, self)
        if self._owns_run:
            await self.run.__aexit__(None, error, None)


def _continued(paused: _Pause, input: object, options: dict[str, Any]) -> Run:
    """An agent that is resumed outside any run continues the one that paused, and keeps its bounds."""
    try:
        if paused.requests.awaited:
            with ignoring(Code.RUN_ALREADY_STOPPED):
                return paused.producer.resume(paused.run_id, paused.requests.wait_s).result()
        return paused.producer.continue_run(paused.run_id, input, {}).result()
    except Refused as refusal:
        log.warning(
            "run %r cannot be continued, so its agent goes on in a new one: %s", paused.run_id, refusal
        )
    run = paused.producer.start(input, options | {"private": paused.private or None})
    run._guard = Guard(paused.producer._meter, run.id, paused.terms)
    return run
