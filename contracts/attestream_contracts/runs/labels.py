"""A run's labels hold for every run below it, spawned or continuing, and the nearest value of a key wins.

The rule reads only what each run said of itself, so no order of arrival changes its answer. In a cycle, each
run is above every other.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from rpds import HashTrieMap


class Link(NamedTuple):
    """The parent that a run named, and its own labels."""

    parent: str | None
    labels: Mapping[str, str]


class Labels:
    """`find` gives None for a run that has not been seen. It is asked once for each run."""

    def __init__(self, find: Callable[[str], Link | None]) -> None:
        self._find = find
        # The maps share their structure, so a line of runs that each add a key takes linear memory.
        self._known: dict[str | None, HashTrieMap[str, str]] = {None: HashTrieMap()}

    def of(self, run_id: str | None) -> Mapping[str, str]:
        """Its own and those that it inherits, in no order."""
        line: dict[str | None, Mapping[str, str]] = {}
        above = run_id
        while above is not None and above not in self._known and above not in line:
            parent, line[above] = self._find(above) or Link(None, {})
            above = parent
        way_down = list(reversed(line))
        if above in line:  # a cycle, which is gone round once more, so that its labels reach all of it
            way_down = way_down[: way_down.index(above) + 1] + way_down
        labels = self._known.get(above, self._known[None])
        for each in way_down:
            labels = self._known[each] = labels.update(line[each]) if line[each] else labels
        return labels


def filters_for(key: str, value: str) -> tuple[str, ...]:
    """Every way to ask for this label."""
    return key, f"{key}={value}", f"{key}:{value}"


def has_labels(labels: Mapping[str, str], filters: Iterable[str]) -> bool:
    """Whether all the filters match. Each is `key=value`, `key:value` or a key alone."""
    return all(
        text in labels or any(labels.get(key) == value for key, value in readings(text)) for text in filters
    )


def contradicts(labels: Mapping[str, str], filters: Iterable[str]) -> bool:
    """Whether the labels have another value than one of the filters asks for, as another customer's do."""
    return any(
        key in labels and not has_labels(labels, [text]) for text in filters for key, _ in readings(text)
    )


def readings(text: str) -> Iterator[tuple[str, str]]:
    """Each key and value that a filter can mean, since either may itself hold a mark."""
    return ((text[:place], text[place + 1 :]) for place, char in enumerate(text) if char in "=:")


def below(roots: Iterable[str], children: Callable[[str], Iterable[str] | None]) -> list[str]:
    """The roots and every run under them, each once, level by level."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for run_id in found:
        new = [child for child in children(run_id) or () if child not in seen]
        seen.update(new)
        found += new
    return found
