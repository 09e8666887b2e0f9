"""A trace's spans as a tree: which agent each belongs to, and which span of a call counts.

The tree depends on which spans there are, never on the order in which they came. A batch visits the spans
that it moves and their ancestors, and not the rest of the trace.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise

import msgspec
from msgspec.structs import replace

from attestream_contracts.spans.events import Ending
from attestream_contracts.spans.logs import ended_by_logs
from attestream_contracts.spans.outline import JOINED_RUN, Outline
from attestream_contracts.spans.placed import NO_AGENT, Inside, Placed, Reports, figures

_NO_REPORTS = Reports(set(), set())


def _recount(counts: dict[str, int], old: set[str], new: set[str]) -> dict[str, int]:
    changed = {name: counts.get(name, 0) + (name in new) - (name in old) for name in old ^ new}
    return {name: count for name, count in (counts | changed).items() if count}


class Shape(msgspec.Struct):
    """What holds for a tree as a whole."""

    root: str | None = None
    """The first span that has no parent."""
    plain_root: str | None = None
    """The first such span that is no agent."""
    entry: str | None = None
    """The first span that is no agent, and has its parent in another process."""
    outermost: tuple[str, ...] = ()
    """Up to two of the rooted agents that have no agent above them."""
    orphans: int = 0
    absent_parents: int = 0
    """The orphans whose parent should have come."""
    agents: int = 0
    joins_a_run: bool = False


class EarlierSpans:
    """The spans that earlier batches have placed: none, unless a store overrides this."""

    def span(self, span_id: str) -> Placed | None:
        return None

    def children(self, span_id: str) -> Sequence[str]:
        """The spans that name this one as their parent."""
        return ()

    def orphans(self) -> Iterable[str]:
        return ()

    def neighbours(self, series: str, order: str) -> Iterable[str]:
        """The spans of a series that come directly before and after this place in it."""
        return ()


class Tree:
    """A tree after one more batch of spans, none of which it had. `shape` is changed in place."""

    def __init__(
        self,
        shape: Shape,
        earlier: EarlierSpans,
        batch: Iterable[Outline],
        endings: Mapping[str, Ending | None],
    ) -> None:
        self.shape = shape
        self.changed: dict[str, Placed] = {}
        """The spans that the batch added or changed, as they are now."""
        self._earlier, self._earlier_children = earlier, cache(earlier.children)
        self._read: dict[str, Placed | None] = {}
        self._added_children: defaultdict[str | None, list[str]] = defaultdict(list)
        self._cuts: set[str] = set()
        self._placed: set[str] = set()
        self._followers: dict[str, list[str]] = {}
        self._revised: list[str] = []
        """Spans that pass down another ending than they did, or whose cost has begun or ceased to count."""
        self._add(batch)
        self._end(endings)
        self._settle_below_revised()

    def before(self, span_id: str) -> Placed | None:
        """The span as it was before the batch."""
        if span_id not in self._read:
            self._read[span_id] = self._earlier.span(span_id)
        return self._read[span_id]

    def get(self, span_id: str | None) -> Placed | None:
        return None if span_id is None else self.changed.get(span_id) or self.before(span_id)

    def __getitem__(self, span_id: str) -> Placed:
        if placed := self.get(span_id):
            return placed
        raise KeyError(span_id)

    def _add(self, batch: Iterable[Outline]) -> None:
        shape, foster_parents = self.shape, self._foster_parents()
        for span in batch:
            self._read[span.id], self.changed[span.id] = None, Placed(span)
            self._added_children[span.parent].append(span.id)
            shape.agents += span.kind == "agent"
            shape.joins_a_run |= JOINED_RUN in span.labels
            if span.parent is None:
                shape.root = self._first(shape.root, span)
                if span.kind != "agent":
                    shape.plain_root = self._first(shape.plain_root, span)
            elif span.remote_parent and span.kind != "agent":
                shape.entry = self._first(shape.entry, span)
        added = [each.span for each in self.changed.values()]
        unsettled = [*self._link_series(added), *self._find_graphs(added)]
        for span_id in self._parents_first():
            adopted = () if self.before(span_id) else self._earlier_children(span_id)
            self._settle([*adopted] if span_id in self._placed else [span_id, *adopted])
        self._settle(unsettled)
        if shape.orphans and foster_parents != self._foster_parents():
            self._settle_orphans()

    def _foster_parents(self) -> tuple[object, ...]:
        root = self.get(self.shape.root)
        return self.shape.root, root and root.is_graph, self.shape.outermost

    def _end(self, endings: Mapping[str, Ending | None]) -> None:
        """Give spans the endings that their log records show, which others of the same call take."""
        for span_id, ending in endings.items():
            if (placed := self.get(span_id)) is None:
                continue
            span = ended_by_logs(placed.span, ending)
            self.changed[span_id] = replace(placed, span=span)  # its run may show what they say, too
            if span != placed.span:
                self._revised.append(span_id)
                around = self._earlier.neighbours(span.series, span.order) if span.series else ()
                self._settle([*around, *self._followers.get(span_id, ())])

    def _settle_below_revised(self) -> None:
        revised = dict.fromkeys(self._revised)
        self._settle([child for span_id in revised for child in self._children(span_id)])
        if self.shape.orphans and any(self[span_id].rooted for span_id in revised):
            self._settle_orphans()

    def _settle_orphans(self) -> None:
        self._settle([*self._earlier.orphans(), *(it.span.id for it in self.changed.values() if it.orphan)])

    def _link_series(self, added: list[Outline]) -> list[str]:
        """Tell each span which one precedes it in its series. Gives those for which that has changed."""
        members: defaultdict[str, set[str]] = defaultdict(set)
        for span in added:
            if series := span.series:
                members[series].update((span.id,), self._earlier.neighbours(series, span.order))
        relinked = []
        for ids in members.values():
            for first, second in pairwise(sorted(ids, key=lambda each: self[each].span.order)):
                if not (self.before(first) and self.before(second)):  # else others may lie between them
                    self.changed[second] = replace(self[second], previous=first)
                    self._followers[first] = [second]
                    relinked.append(second)
                    if (paid := _pays_for(self[second].span, self[first].span)) != self[first].paid_by_next:
                        self.changed[first] = replace(self[first], paid_by_next=paid)
                        self._revised.append(first)
        return relinked

    def _find_graphs(self, added: list[Outline]) -> list[str]:
        """Some graphs show only by their nodes, as one does in another's. Gives the spans below each."""
        below = []
        for span in added:
            earlier = self._earlier_children(span.id) if span.graph_task or span.wraps else ()
            for node in (span, *(self[each].span for each in earlier)):
                if (graph := self.get(node.parent)) and not graph.is_graph and _is_node_of(graph.span, node):
                    # Its reports may have been made, and those of an agent are others.
                    promoted = self.changed[graph.span.id] = replace(graph, is_graph=True)
                    self._report(graph.above, graph.reports(), promoted.reports())
                    self.shape.agents += 1
                    below += self._children(graph.span.id)
        return below

    def _children(self, span_id: str) -> list[str]:
        return [*self._earlier_children(span_id), *self._added_children[span_id]]

    def _first(self, known: str | None, span: Outline) -> str:
        return known if known and self[known].span.order < span.order else span.id

    def _parents_first(self) -> Iterable[str]:
        """The new spans, and the ancestors that these could still move. In this order none moves twice."""
        ordered: dict[str, None] = {}
        for span_id in self.changed:
            line: dict[str, None] = {}
            at = self.get(span_id)
            while at and not (at.rooted or at.cycle or at.span.id in ordered or at.span.id in line):
                line[at.span.id], at = None, self.get(at.span.parent)
            downwards = list(reversed(line))
            if at and at.span.id in line:  # a new cycle, which is cut at its first span and placed from there
                cycle = downwards[: downwards.index(at.span.id) + 1]
                cut = min(cycle, key=lambda each: self[each].span.order)
                self._cuts.add(cut)
                downwards = cycle[cycle.index(cut) :] + downwards
            ordered.update(dict.fromkeys(downwards))
        return ordered

    def _settle(self, span_ids: list[str]) -> None:
        """Place these spans in turn, and below each of them the spans that this changes."""
        waiting = span_ids[::-1]
        while waiting:
            old = self[waiting.pop()]
            self._placed.add(old.span.id)
            if (new := self._place(old)) == old:
                continue
            self.changed[new.span.id] = new
            self.shape.orphans += new.orphan - old.orphan
            self.shape.absent_parents += new.lacks_parent - old.lacks_parent
            is_outermost = new.span.kind == "agent" and not (new.span.takes_over or new.inside.in_agent)
            if new.rooted and not old.rooted and is_outermost:
                self.shape.outermost = (*self.shape.outermost, new.span.id)[:2]
            if (new.above, new.repeats) != (old.above, old.repeats):
                self._report(old.above, old.reports(), _NO_REPORTS)
                self._report(new.above, _NO_REPORTS, new.reports())
            if (children := self._children(new.span.id)) and _passed_down(new) != _passed_down(old):
                waiting += children

    def _place(self, placed: Placed) -> Placed:
        """A span follows its parent. On or below a cycle, it is cut off if no ancestor is earlier."""
        span, parent = placed.span, self.get(placed.span.parent)
        inherited = min(parent.cycle, span.order) if parent and parent.cycle else None
        cycle = span.order if span.id in self._cuts else inherited
        orphan = span.parent is not None and (parent is None or cycle == span.order)
        above = self._foster_parent(span) if orphan else parent
        agent, inside = (above.owner, above.enclosure()) if above else (NO_AGENT, Inside())
        if inside.labels and span.labels:  # most are the same, and need not be kept twice
            others = {name: value for name, value in inside.labels.items() if name not in span.labels}
            inside = replace(inside, labels=others)
        previous, repeats = self.get(placed.previous), None
        if previous and span.kind == "agent":
            if span.takes_over and not (cycle or (parent and parent.is_agent)):
                agent, inside = (
                    previous.span.id,
                    Inside(inside.labels, in_agent=inside.in_agent, paid=inside.paid),
                )
        elif previous and span.start < previous.span.end:
            repeats = tuple(sorted(figures(previous.span.usage)))
            inside = replace(inside, ending=previous.span.ending or inside.ending)
        elif inside.tool and span.kind == "tool" and _is_same_call(self[inside.tool].span, span):
            repeats = ()
        rooted = span.parent is None or (parent is not None and parent.rooted)
        moved = {"above": above and above.span.id, "agent": agent, "orphan": orphan, "inside": inside}
        return replace(placed, **moved, rooted=rooted, cycle=cycle, repeats=repeats)

    def _foster_parent(self, orphan: Outline) -> Placed | None:
        """The trace's only outermost agent, if the orphan began while that ran. Otherwise the root."""
        match self.shape.outermost:
            case [only] if self[only].span.start <= orphan.start <= self[only].span.end:
                return self[only]
        return self.get(self.shape.root)

    def _report(self, to: str | None, old: Reports, new: Reports) -> None:
        """Tell a span that the reports of one directly below it have changed, and so on upwards."""
        while to and old != new:
            above = self[to]
            told = self.changed[to] = replace(
                above,
                below=_recount(above.below, old.anywhere, new.anywhere),
                within_call=_recount(above.within_call, old.within_call, new.within_call),
            )
            if told.pays != above.pays:
                self._revised.append(to)
            to, old, new = above.above, above.reports(), told.reports()


def _passed_down(placed: Placed) -> tuple[object, ...]:
    return placed.owner, placed.rooted, placed.cycle, placed.enclosure()


def _pays_for(repeat: Outline, call: Outline) -> bool:
    reported = repeat.usage and repeat.usage.cost_usd
    has_the_cost = reported or (repeat.price and not figures(call.usage))
    return bool(call.kind == "model" and repeat.start < call.end and has_the_cost)


def _is_node_of(graph: Outline, node: Outline) -> bool:
    if graph.wraps:
        return graph.kind == "other" and (node.kind, node.name) != ("agent", graph.name)
    within_a_node = graph.kind == "other" and graph.parent is not None and graph.graph_task is not None
    return within_a_node and node.graph_task not in (None, graph.graph_task)


def _is_same_call(outer: Outline, inner: Outline) -> bool:
    """As an MCP call's client and server are. A framework may put the server's name before the tool's."""
    if inner.call_id and outer.call_id:
        return inner.call_id == outer.call_id
    prefix = outer.name.removesuffix(inner.name)
    return inner.tool_part or (prefix != outer.name and not prefix[-1:].isalnum())
