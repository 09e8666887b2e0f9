"""Which of a run's recorded calls and sub-runs have been met, and which is meant by the next."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

from attestream.rerunning.comparing import Comparison, narrowed_to
from attestream.rerunning.record import RecordedCall, RecordedRun
from attestream_contracts.log.data import Flag

MAX_CANDIDATES = 100
"""Of the parallel calls among which the nearest to a differing one is looked for."""

ItemT = TypeVar("ItemT", RecordedCall, RecordedRun)


class _Queues(Generic[ItemT]):
    """Oldest first under each key. One that was probably made by a skipped body is a last resort."""

    def __init__(self, met: set[object]) -> None:
        self._met = met
        self._waiting: defaultdict[Hashable, deque[ItemT]] = defaultdict(deque)
        self._passed: defaultdict[Hashable, deque[ItemT]] = defaultdict(deque)

    def add(self, key: Hashable, item: ItemT) -> None:
        self._waiting[key].append(item)

    def first(self, key: Hashable, is_passed: Callable[[ItemT], bool], *, or_passed: bool) -> ItemT | None:
        waiting, passed = self._waiting[key], self._passed[key]
        while waiting and (waiting[0] in self._met or is_passed(waiting[0])):
            passed.append(waiting.popleft())
        while passed and passed[0] in self._met:
            passed.popleft()
        return waiting[0] if waiting else passed[0] if passed and or_passed else None


class Progress:
    """Through one recorded run. A call is `in_line` if the thread and task that began the run make it."""

    def __init__(self, record: RecordedRun, comparison: Comparison) -> None:
        self.record, self._comparison = record, comparison
        self._met: set[object] = set()
        self._left = deque(record.calls)
        self._in_line: set[RecordedCall] = set()
        self._returned: set[RecordedCall] = set()
        self._latest: RecordedCall | None = None
        self.is_sequential = True
        self._calls, self._children = _Queues[RecordedCall](self._met), _Queues[RecordedRun](self._met)
        for call in record.calls:
            given = None if call.gone else comparison.key(call.fields.get("input"))
            self._calls.add((call.kind, call.name, given), call)
            if isinstance(call_id := call.fields.get("tool_call_id"), str):
                self._calls.add((call.name, call_id), call)
        for child in record.children:
            for key in self._keys(child.view.relation, child.view.role, child.view.contract.get("input")):
                self._children.add(key, child)

    def _keys(self, relation: str | None, role: object, input: object) -> list[Hashable]:
        """A run whose input has changed is still the same run. Its calls will show what that changes."""
        kin = relation, role if relation == "spawned" else None
        return [(*kin, self._comparison.key(input)), kin]

    def find(self, step: dict[str, Any], in_line: bool) -> RecordedCall | None:
        """The recorded call that has the step's name and input, or else one whose input is gone."""
        self.is_sequential &= in_line
        given = step.get("input")

        def first(*key: object) -> RecordedCall | None:
            return self._calls.first(key, lambda call: self._is_passed(call, in_line), or_passed=not in_line)

        if (same_id := first(step["name"], step.get("tool_call_id"))) and not same_id.gone:
            recorded = narrowed_to(same_id.fields.get("input"), given)
            return None if self._comparison.differences(recorded, given) else same_id
        named = step["kind"], step["name"]
        return same_id or first(*named, self._comparison.key(given)) or first(*named, None)

    def _is_passed(self, call: RecordedCall, in_line: bool) -> bool:
        if call.within is None or call.within not in self._returned or self._latest is None:
            return False
        return in_line or self._latest.began > call.within.ended

    def overtaken_by(self, call: RecordedCall) -> RecordedCall | None:
        """A later call that has come before this one, in code that makes one call at a time."""
        latest = self._latest
        is_late = latest and call.number < latest.number and call.ended <= latest.began
        return latest if is_late and self.is_sequential else None

    def meet(self, call: RecordedCall, in_line: bool) -> None:
        self._met.add(call)
        if in_line:
            self._in_line.add(call)
        if self._latest is None or call.number > self._latest.number:
            self._latest = call

    def note_return(self, call: RecordedCall) -> None:
        self._returned.add(call)

    def meet_child(self, relation: str, role: object, input: object) -> RecordedRun | None:
        for key in self._keys(relation, role, input):
            if child := self._children.first(key, lambda each: each.within in self._returned, or_passed=True):
                self._met.add(child)
                return child
        return None

    def expected(self, step: dict[str, Any]) -> RecordedCall | None:
        """The call in whose place this step has come."""
        due = list(islice(self.calls_left(), 1 if self.is_sequential else MAX_CANDIDATES))
        named = [call for call in due if call.name == step["name"]]

        def distance(call: RecordedCall) -> tuple[bool, bool, int]:
            is_other = "tool_call_id" in step and step["tool_call_id"] != call.fields.get("tool_call_id")
            differences = self._comparison.differences(call.fields.get("input"), step.get("input"))
            return is_other, call.began > named[0].ended, len(differences)

        return min(named, key=distance) if named else next(iter(due), None)

    def calls_left(self) -> Iterator[RecordedCall]:
        left = self._left
        while left and self._is_behind(left[0]):
            left.popleft()
        return (call for call in left if call not in self._met and self._is_due(call))

    def _is_behind(self, call: RecordedCall) -> bool:
        return call in self._met or (
            not self._is_due(call) and (call.within is None or call.within in self._met)
        )

    def _is_due(self, call: RecordedCall) -> bool:
        if not call.ran or Flag.LATE in call.fields["flags"]:
            return False
        if call.within is None:
            return True
        # Parallel calls of one function are common, and so is recursion in a call that was made in line.
        return call.within in self._met and call.within not in self._in_line and call.is_like(call.within)

    def children_left(self) -> Iterator[RecordedRun]:
        spawned = (child for child in self.record.children if child.view.relation == "spawned")
        return (child for child in spawned if child not in self._met and child.within is None)
