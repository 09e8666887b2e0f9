"""Version 1 of the rules that answer a query from a log's clear fields.

These rules are frozen. A monitor recomputes every claim that was ever made, so a change to any answer
would turn an honest claim into a false one. Other rules need another number, beside these.

Every run and every span is a node with at most one parent. A node has the labels of the nearest node at or
above it that states them.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from hashlib import sha256
from typing import Annotated, Any, Generic, NamedTuple, Protocol, TypeVar

import msgspec

from attestream_contracts.claims.events import LabelQuery, Query, RunQuery
from attestream_contracts.errors import Refused
from attestream_contracts.log.entry import UNREADABLE, Entry
from attestream_contracts.times import parse_time

RULE = 1

_OF_TRACE = re.compile("otel-([0-9a-f]{32})(?:-[0-9a-f]{16})?")
_LABEL = "attestream.label."
_NODE_TYPES = {"run.started": "run/", "otel.span": "otel/", "otel.log": "otel/", "run.annotated": "otel/"}

ValueT = TypeVar("ValueT")


class Extent(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How much of a chain belongs in an answer: all of it, or those entries of a `shared` trace that do."""

    length: Annotated[int, msgspec.Meta(ge=1)]
    head: str
    """The hash of the last entry, or of a shared trace `digest_of_part`."""
    shared: bool = False


class Node(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """All that the rules read of a run's start, of a span, or of a span's log record or annotation."""

    number: int
    """Its index in the log."""
    time: str
    span: str | None = None
    parent_span: str | None = None
    run: str | None = None
    """A run's parent, or the run that a span says it is part of."""
    labels: dict[str, str] = {}
    is_log: bool = False
    """It is no node of its own, and goes wherever its span does."""


class Index(Protocol):
    """A namespace's log. Where a method takes `size`, it sees only that many of the first lines."""

    def nodes_of(self, subject: str, size: int) -> Sequence[Node]:
        """In the log's order."""

    def tagged(self, tag: str) -> Iterable[str]:
        """The subject of each chain with a node that has this among its `tags_of`."""

    def extent(self, subject: str, size: int) -> Extent | None: ...

    def hashes(self, subject: str, size: int) -> Iterable[tuple[int, bytes]]:
        """The index and the hash of each entry of a chain, in order."""

    def root_at(self, size: int) -> bytes: ...


def chain_of_run(run: str) -> str:
    return f"otel/{found[1]}" if (found := _OF_TRACE.fullmatch(run)) else f"run/{run}"


class _Fields(msgspec.Struct, gc=False):
    # Of any type, since an older ledger kept some of these names as a user's own keys.
    parent: Any = None
    labels: Any = None
    run: Any = None
    span_id: Any = None
    parent_span_id: Any = None
    start_time: Any = None
    conversation: Any = None
    attributes: Any = None


_FIELDS = msgspec.json.Decoder(_Fields)


def node_of(entry: Entry, number: int) -> Node | None:
    prefix = _NODE_TYPES.get(entry.type)
    if prefix is None or not entry.subject.startswith(prefix):
        return None
    try:
        data = _FIELDS.decode(entry.data)
    except UNREADABLE:
        return None
    if entry.type in ("otel.log", "run.annotated"):
        return Node(number, "", _text(data.span_id), is_log=True)
    stated = _object(data.labels)
    if prefix == "otel/" and entry.format == 1:
        stated = _labels_of_format_1(data) | stated
    labels = {key: value for key, value in stated.items() if isinstance(value, str)}
    if prefix == "run/":
        return Node(number, _time(entry.time), run=_text(_object(data.parent).get("run")), labels=labels)
    span, parent = _text(data.span_id), _text(data.parent_span_id)
    return Node(number, _time(data.start_time), span, parent, _text(data.run), labels) if span else None


def _labels_of_format_1(span: _Fields) -> dict[str, Any]:
    """Such a span has its attributes in the line, and no field for its labels."""
    attributes = _object(span.attributes)
    attributes = _object(_object(attributes.get("otel")).get("resource")) | attributes
    given = {key.removeprefix(_LABEL): value for key, value in attributes.items() if key.startswith(_LABEL)}
    return {"user": attributes.get("user.id"), "conversation": span.conversation} | given


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def _time(written: object) -> str:
    try:
        return parse_time(_text(written) or "").key
    except Refused:
        return ""


def tags_of(node: Node) -> list[str]:
    """What an index finds the node's chain by. A tag only names candidates, so two may be spelt alike."""
    labels = [f"{key}={value}" for key, value in node.labels.items()]
    return [*labels, chain_of_run(node.run)] if node.run else labels


class _Chain:
    """A chain's nodes by their names, which are those of runs: a span is `otel-<trace>-<span>`."""

    def __init__(self, subject: str, nodes: Sequence[Node]) -> None:
        kind, _, chain_id = subject.partition("/")
        self.top = f"otel-{chain_id}" if kind == "otel" else None
        """A trace is a node too, above all its spans."""
        self.nodes: dict[str, Node] = {}
        self.parents: dict[str, str | None] = {}
        self.downwards: list[tuple[str, str]] = []
        """Each span, with the span or the trace that encloses it. That one comes first."""
        self.logs: list[tuple[str, Node]] = []
        for node in nodes:
            name = f"{self.top}-{node.span}" if self.top else chain_id
            if node.is_log:
                self.logs.append((name, node))
            else:
                self.nodes.setdefault(name, node)
        if self.top is None:
            self.parents = {name: node.run for name, node in self.nodes.items()}
        elif nodes:
            self._place_spans(self.top)

    def _place_spans(self, top: str) -> None:
        children = defaultdict(list)
        for name, node in self.nodes.items():
            parent = f"{top}-{node.parent_span}"
            children[parent if parent in self.nodes else top].append(name)
        reached = [top]
        for above in reached:
            reached += children[above]
            self.downwards += ((name, above) for name in children[above])
        in_cycles = self.nodes.keys() - reached
        self.downwards += ((name, top) for name in self.nodes if name in in_cycles)
        # A span hangs below the run that it names, unless the spans above it already do.
        within: dict[str, str | None] = {top: None}
        for name, above in self.downwards:
            run = within[name] = self.nodes[name].run or within[above]
            self.parents[name] = above if run == within[above] else run
        self.parents[top] = next(filter(None, within.values()), None)


Chains = Callable[[str], _Chain]


class _Nearest(Generic[ValueT]):
    """What `own` gives for a node, or else for the nearest above it. Each node is asked once."""

    def __init__(self, chains: Chains, own: Callable[[_Chain, str], ValueT | None]) -> None:
        self._chains, self._own = chains, own
        self._known: dict[str, ValueT | None] = {}

    def __call__(self, start: str) -> ValueT | None:
        line: dict[str, None] = {}
        name: str | None = start
        found = None
        while name is not None and name not in line:
            if name in self._known:
                found = self._known[name]
                break
            line[name], chain = None, self._chains(chain_of_run(name))
            if (found := self._own(chain, name)) is not None:
                break
            # A span that never came stands for its trace.
            name = chain.parents.get(name, chain.top)
        self._known.update(dict.fromkeys(line, found))
        return found


def _valued(chains: Chains, key: str) -> Callable[[str], frozenset[str] | None]:
    """A node's value for a label, as a set of one. A span that has none takes those of the spans below it."""
    nobody = frozenset[str]()

    def own(chain: _Chain, name: str) -> frozenset[str] | None:
        node = chain.nodes.get(name)
        if node and key in node.labels:
            return frozenset([node.labels[key]])
        return nobody if name == chain.top else None

    stated = _Nearest(chains, own)

    @cache
    def below(chain: _Chain) -> dict[str, frozenset[str]]:
        values: dict[str, frozenset[str]] = {}
        for name, above in reversed(chain.downwards):
            if (found := stated(name) or values.get(name)) and len(values.get(above, nobody)) < 2:
                values[above] = values.get(above, nobody) | found
        return values

    lifted = _Nearest(
        chains, lambda chain, name: below(chain).get(name, nobody if name == chain.top else None)
    )
    return lambda name: stated(name) or lifted(name)


def _at_or_below(index: Index, subjects: Iterable[str]) -> set[str]:
    found = set(subjects)
    waiting = list(found)
    while waiting:
        new = set(index.tagged(waiting.pop())) - found
        found |= new
        waiting += new
    return found


class Answer(NamedTuple):
    chains: dict[str, Extent]
    """By subject, sorted."""
    parts: dict[str, list[int]]
    """Of each shared trace: the `seq` of the entries that belong."""

    @property
    def digest(self) -> str:
        return sha256(b"".join(record_of(*each) for each in self.chains.items())).hexdigest()


def record_of(subject: str, extent: Extent) -> bytes:
    return f"{subject}\n{extent.length}\n{extent.head}\n".encode()


def digest_of_part(hashes: Iterable[bytes]) -> str:
    # Leaves begin with 0 and the tree's nodes with 1, so part of a chain can never pass for a whole one.
    return sha256(b"\2" + b"".join(hashes)).hexdigest()


def answer(query: Query, size: int, index: Index) -> Answer:
    """What the first `size` lines of the log hold for the query."""
    chains = cache(lambda subject: _Chain(subject, index.nodes_of(subject, size)))
    if isinstance(query, RunQuery):
        others: dict[str, Collection[int]] = dict.fromkeys(_relatives(query, index, chains), ())
    else:
        others = _labelled(query, index, chains)
    found = Answer({}, {})
    for subject in sorted(others):
        if left_out := others[subject]:
            entries = enumerate(index.hashes(subject, size), 1)
            kept = {seq: digest for seq, (number, digest) in entries if number not in left_out}
            found.chains[subject] = Extent(len(kept), digest_of_part(kept.values()), shared=True)
            found.parts[subject] = list(kept)
        elif extent := index.extent(subject, size):
            found.chains[subject] = extent
    return found


def _relatives(query: RunQuery, index: Index, chains: Chains) -> set[str]:
    subjects = {chain_of_run(query.run)}
    if query.tree:
        descends = _Nearest(chains, lambda _, name: name == query.run or None)
        subjects |= {each for each in _at_or_below(index, subjects) if any(map(descends, chains(each).nodes))}
        _Nearest(chains, lambda _, name: subjects.add(chain_of_run(name)))(query.run)
    return subjects


def _labelled(query: LabelQuery, index: Index, chains: Chains) -> dict[str, Collection[int]]:
    """Each chain that belongs, with the indexes of its entries that do not."""
    wanted = [(_valued(chains, key), frozenset([value])) for key, value in query.labels.items()]

    @cache
    def matching(chain: _Chain) -> dict[str, Node]:
        nodes = chain.nodes.items()
        return {name: node for name, node in nodes if all(of(name) == value for of, value in wanted)}

    @cache
    def began(chain: _Chain) -> bool:
        return any(_is_within(query, node) for node in matching(chain).values())

    def begins(chain: _Chain, name: str) -> bool | None:
        return (began(chain) and (name in matching(chain) or name == chain.top)) or None

    in_period = _Nearest(chains, begins)
    key, value = min(query.labels.items())
    found: dict[str, Collection[int]] = {}
    for subject in _at_or_below(index, index.tagged(f"{key}={value}")):
        chain = chains(subject)
        if any(map(in_period, ours := matching(chain))):
            entries = [*chain.nodes.items(), *chain.logs] if len(ours) < len(chain.nodes) else []
            found[subject] = {node.number for name, node in entries if name not in ours}
    return found


def _is_within(query: LabelQuery, node: Node) -> bool:
    by_place = query.start <= node.number and (query.end is None or node.number < query.end)
    by_time = (query.since or "") <= node.time and (query.until is None or node.time < query.until)
    return by_place or by_time
