"""What becomes of each call of a rerun: it is answered, it really runs, or the rerun has diverged."""

import asyncio
import math
import threading
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from attestream.endings import ApprovalRejected, RunCancelled, failure_data
from attestream.rerunning.answers import Answer, Diverged, Obstacle, obstacle_in
from attestream.rerunning.comparing import Comparison
from attestream.rerunning.matching import Progress
from attestream.rerunning.record import RecordedCall, RecordedRun
from attestream_contracts.errors import quoted

LiveFrom = int | Literal["divergence"] | None

_UNSKIPPABLE = Obstacle("unskippable", "its body cannot be skipped, as a decorated function's can")


class _Moment(NamedTuple):
    """A place in the record. Steps of one run have an exact order, and those of others only their times."""

    run: str
    step: int | None
    time: float

    def is_after(self, other: "_Moment") -> bool:
        if self.run == other.run and self.step and other.step:
            return self.step > other.step
        return self.time > other.time


def _beginning_of(call: RecordedCall) -> _Moment:
    return _Moment(call.run, call.number, call.began)


def _named(kind: str, name: str) -> str:
    return f"the {kind} {quoted(name)}"


def _chosen_step(record: RecordedRun, number: int) -> _Moment:
    if not 1 <= number <= (last := record.view.step_count) + 1:
        raise ValueError(f"live_from is {number}, and run {quoted(record.view.id)} has the steps 1 to {last}")
    return _Moment(record.view.id, number, record.step_times.get(number, math.inf))


class Script:
    """Of a whole rerun. `lock` is held while a call is decided."""

    block: Any
    """The `Rerun`, which starts its runs."""

    def __init__(
        self,
        record: RecordedRun,
        comparison: Comparison,
        live_from: LiveFrom,
        let_run: Collection[str],
        lock: "threading.RLock",
    ) -> None:
        self.record, self.comparison, self.let_run, self.lock = record, comparison, let_run, lock
        self._follows_divergence = live_from == "divergence"
        self._live_from = _chosen_step(record, live_from) if isinstance(live_from, int) else None
        self.has_root = self.is_live = self.has_ended = False
        self.on_going_live: Callable[[], None] = lambda: None
        self.failure: Diverged | None = None
        self.departure: Diverged | None = None
        """The divergence from which it went on."""
        self.real_calls: set[str] = set()
        """The `step_id` of each that is under way."""
        self._progress: dict[RecordedRun, Progress] = {}

    def progress(self, record: RecordedRun) -> Progress:
        if record not in self._progress:
            self._progress[record] = Progress(record, self.comparison)
        return self._progress[record]

    def fail(self, diverged: Diverged) -> Diverged:
        """The first failure stands, since all that follows may follow from it."""
        with self.lock:
            self.failure = self.failure or diverged
            return Diverged(*self.failure.args)

    def raise_if_failed(self) -> None:
        if self.failure:
            raise self.fail(self.failure)

    def refuse(self, call: RecordedCall, obstacle: Obstacle) -> Diverged:
        why = f"{_named(call.kind, call.name)} cannot be answered: {obstacle.why}; let_run lets it run"
        return self.fail(Diverged(obstacle.cause, why, call.run, call.number))

    def runs_for_real(self, name: str) -> bool:
        return not self.failure and (self.is_live or name in self.let_run)

    def allows(self, effect: str) -> bool:
        """Whether something other than a call may have an effect now."""
        return self.runs_for_real(effect) or bool(self.real_calls)

    def require(self, effect: str, doing: str) -> None:
        if not self.allows(effect):
            raise self.unskippable(
                f"{doing} would have a real effect; do it in a tool, or let_run {effect!r}"
            )

    def unskippable(self, why: str) -> Diverged:
        return self.fail(Diverged("unskippable", why, self.record.view.id, None))

    def is_chosen(self, moment: _Moment) -> bool:
        """Whether it is in the part of the record that is to be real."""
        return self._live_from is not None and not self._live_from.is_after(moment)

    @property
    def has_left_the_record(self) -> bool:
        return self.is_live and self._follows_divergence

    def reaches(self, moment: _Moment) -> bool:
        """Whether a call is real. One from before that part is still answered, however late it comes."""
        if not self.is_chosen(moment):
            return False
        if not self.is_live:
            self.is_live = True
            self.on_going_live()
        return True

    def depart(self, diverged: Diverged, moment: _Moment) -> None:
        """Go on with real calls, if the caller has asked for that. Else raise."""
        if self._follows_divergence and self._live_from is None:
            self._live_from = moment
        if not (self.has_left_the_record or self.reaches(moment)):
            raise self.fail(diverged)
        self.departure = self.departure or diverged

    def check_left(self, left: Iterator[tuple[_Moment, str]]) -> None:
        moment, what = min(left, key=lambda each: each[0].time, default=(None, ""))
        if moment and not (self.is_live and (self._follows_divergence or self.is_chosen(moment))):
            diverged = Diverged("left_over", f"the record goes on with {what}", moment.run, moment.step)
            if self._follows_divergence or self.is_chosen(moment):
                self.departure = self.departure or diverged
            else:
                self.fail(diverged)

    def end(self) -> None:
        with self.lock:
            self.has_ended = True
            self.progress(self.record)
            self.check_left(each for progress in self._progress.values() for each in _left_in(progress))


def _left_in(progress: Progress, *, children: bool = True) -> Iterator[tuple[_Moment, str]]:
    if call := next(progress.calls_left(), None):
        yield _beginning_of(call), _named(call.kind, call.name)
    if children and (child := next(progress.children_left(), None)):
        yield (
            _Moment(progress.record.view.id, None, child.began),
            f"the sub-run {quoted(child.view.role or child.view.id)}",
        )


def _strand() -> object:
    try:
        return asyncio.current_task() or threading.current_thread()
    except RuntimeError:  # no event loop is running
        return threading.current_thread()


class Following:
    """One run of a rerun. One that the record does not have goes by the nearest above it that it has."""

    def __init__(self, script: Script, progress: Progress, *, is_recorded: bool = True) -> None:
        self.script, self._progress, self._is_recorded = script, progress, is_recorded
        self.original = progress.record.view.id
        self._strand = _strand()

    def below(self, relation: str, role: object, input: object) -> "Following":
        with self.script.lock:
            progress = self._progress
            if self._is_recorded and relation == "continues" and next(progress.calls_left(), None):
                return Following(self.script, progress)  # it waited for an approval then, in one run
            child = progress.meet_child(relation, role, input) if self._is_recorded else None
            return Following(
                self.script, self.script.progress(child) if child else progress, is_recorded=bool(child)
            )

    def meet(self, step: dict[str, Any], *, skippable: bool) -> "Meeting":
        """Raises `Diverged`, or what kept the call from running then."""
        script, progress, in_line = self.script, self._progress, _strand() is self._strand
        with script.lock:
            script.raise_if_failed()
            if script.has_ended and not script.is_live:
                why = f"{_named(step['kind'], step['name'])} was called after the rerun's block had ended"
                raise Diverged("extra", why, self.original, None)
            call = progress.find(step, in_line) if self._is_recorded else None
            if call is None:
                self._miss(step)
                return Meeting(self, None, None)
            if later := progress.overtaken_by(call):
                why = f"{_named(call.kind, call.name)} came after {_named(later.kind, later.name)}"
                script.depart(Diverged("out_of_order", why, call.run, call.number), _beginning_of(call))
            progress.meet(call, in_line)
            is_real = script.reaches(_beginning_of(call))
            if is_real and progress.is_sequential:  # no earlier call can still be on its way
                script.check_left(_left_in(progress, children=False))
                script.raise_if_failed()
            return Meeting(self, call, None if is_real else self._answer(call, skippable))

    def _answer(self, call: RecordedCall, skippable: bool) -> Answer | None:
        script, record = self.script, self._progress.record
        if not call.ran:
            self._stop_as_then(call)
        obstacle = obstacle_in(call)
        if obstacle and obstacle.cause == "not_run" and call.name not in script.let_run:
            why = f"{_named(call.kind, call.name)} is called, and {obstacle.why}"
            script.depart(Diverged("not_run", why, call.run, call.number), _beginning_of(call))
            return None
        if call.name in script.let_run:
            return None
        if obstacle := obstacle or (None if skippable else _UNSKIPPABLE):
            raise script.refuse(call, obstacle)
        return Answer(call, record, partial(script.refuse, call))

    def _stop_as_then(self, call: RecordedCall | None) -> None:
        """A person's rejection and a cancel request came from outside, as answers do."""
        record = self._progress.record
        if call and (approval := record.approvals.get(str(call.fields.get("approval")))):
            rejection = ApprovalRejected(call.fields.get("not_run", ""), "unapproved_tool", "tool_blocked")
            rejection.approval = approval
            raise rejection
        is_over = record.view.stop_reason == "user_cancelled" and not next(self._progress.calls_left(), None)
        if is_over and record.view.cancel and not self.script.is_live:
            raise RunCancelled(record.view.id)

    def _miss(self, step: dict[str, Any]) -> None:
        script, record, called = self.script, self._progress.record, _named(step["kind"], step["name"])
        if script.has_left_the_record:
            return
        due = self._progress.expected(step)
        end = _Moment(self.original, None, math.inf if record is script.record else record.ended)
        moment = _beginning_of(due) if due else end
        if not script.reaches(moment):
            self._stop_as_then(None)
            if record.view.events_dropped:
                why = f"{called} is not in the record, which has lost {record.view.events_dropped:,} events"
                raise script.fail(Diverged("cut_short", why, self.original, moment.step))
        script.depart(self._difference(step, called, due), moment)

    def _difference(self, step: dict[str, Any], called: str, due: RecordedCall | None) -> Diverged:
        if not self._is_recorded:
            return Diverged(
                "extra", f"{called} is called in a run that the record lacks", self.original, None
            )
        if due is None:
            last = self._progress.record.view.step_count
            return Diverged(
                "extra", f"{called} is called, and the record has no more", self.original, last + 1
            )
        if (due.kind, due.name) != (step["kind"], step["name"]):
            why = f"{called} is called, where the record has {_named(due.kind, due.name)}"
            return Diverged("differs", why, due.run, due.number)
        differences = self.script.comparison.differences(due.fields.get("input"), step.get("input"))
        return Diverged("differs", f"{called} is given another input", due.run, due.number, differences)

    def ending(self, stop: dict[str, Any]) -> dict[str, Any]:
        """A run that has diverged did not complete, whatever its code made of that."""
        if self._is_recorded and stop["reason"] != "awaiting_input":
            self.script.check_left(_left_in(self._progress, children=False))
        failure = self.script.failure
        return failure_data(failure) if failure and stop["reason"] != "user_cancelled" else stop


class Meeting(NamedTuple):
    """A call with its place in the record, if it has one. With no `answer` it really runs."""

    following: Following
    recorded: RecordedCall | None
    answer: Answer | None

    def begin(self, step_id: str) -> None:
        if self.answer is None:
            self.following.script.real_calls.add(step_id)

    def end(self, step_id: str) -> None:
        self.following.script.real_calls.discard(step_id)
        if self.recorded:
            self.following._progress.note_return(self.recorded)
