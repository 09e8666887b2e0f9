"""Cosigned checkpoints, kept in a file for each namespace and UTC day, and thinned as they age.

A period is bounded by the checkpoints that were witnessed just before and just after it. Losing one only
widens a period, so a file is appended to without a sync, and a damaged line is passed over.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path

import msgspec

from attestream_contracts.api.queries import GetCosigned
from attestream_contracts.errors import Code, Refused
from attestream_contracts.limits import KIB
from attestream_contracts.proof.checkpoint import Checkpoint, Signature, read_checkpoint, read_signature
from attestream_contracts.proof.cosignature import cosignatures_in, time_of
from attestream_contracts.proof.policy import Policy
from attestream_contracts.times import to_datetime
from attestream_services.notary.vault import write_durably

MINUTE_S, HOUR_S, DAY_S = 60, 3600, 86_400
PRECISION_S = {0: 1, 10 * MINUTE_S: 5 * MINUTE_S, DAY_S: HOUR_S}
"""From an age on, how finely rounds are kept."""
MAX_UNTHINNED_BYTES = 256 * KIB
_THINNED_FILES = 3
"""Older ones have been thinned for good."""


class Round(msgspec.Struct):
    """One checkpoint that was offered to every witness, since a quorum must cosign the same."""

    id: int
    """When it was offered, in microseconds."""
    text: str
    cosignatures: list[str] = []
    """Verified when they came."""

    @property
    def checkpoint(self) -> Checkpoint:
        return read_checkpoint(self.text)

    @property
    def signatures(self) -> list[Signature]:
        return [read_signature(line.removesuffix("\n")) for line in self.cosignatures]

    @property
    def offered_s(self) -> float:
        return self.id / 1e6


def thin(rounds: Iterable[Round], now: float) -> list[Round]:
    """The first and the last of each interval, for each set of witnesses: any may be someone's quorum."""
    ends: dict[object, list[Round]] = {}
    for each in rounds:
        width = max(width for age, width in PRECISION_S.items() if age <= abs(now - each.offered_s))
        intervals = frozenset((*line[:2], time_of(line) // width) for line in each.signatures)
        kept = ends.setdefault((each.checkpoint.origin, width, intervals), [])
        kept[1:] = [each]
    return sorted((each for pair in ends.values() for each in pair), key=lambda each: each.id)


class RoundFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._thinned_at, self._unthinned_bytes = 0.0, 0

    def keep(self, cosigned: Round) -> None:
        """A later line for a round replaces the earlier ones."""
        now = cosigned.offered_s
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._file_of(now).open("ab") as file:
            self._unthinned_bytes += file.write(_line(cosigned))
        if self._unthinned_bytes > MAX_UNTHINNED_BYTES or abs(now - self._thinned_at) > HOUR_S:
            for path in self._files()[-_THINNED_FILES:]:
                write_durably(path, b"".join(map(_line, thin(_read(path), now))))
            self._thinned_at, self._unthinned_bytes = now, 0

    def backwards(self, until: float | None = None) -> Iterator[Round]:
        """Both begin a day early, since a witness's clock may differ from the notary's."""
        for path in reversed(self._files()):
            if until is None or path <= self._file_of(until + DAY_S):
                yield from reversed(_read(path))

    def forwards(self, since: float) -> Iterator[Round]:
        for path in self._files():
            if path >= self._file_of(since - DAY_S):
                yield from _read(path)

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("*.jsonl"))

    def _file_of(self, time: float) -> Path:
        return self._folder / f"{datetime.fromtimestamp(min(max(time, 0), 2**37), UTC):%Y-%m-%d}.jsonl"


class Search:
    """Which round answers a query: the nearest to its time that has a quorum, or else the newest."""

    def __init__(self, query: GetCosigned, policy: Policy, origin: str) -> None:
        if query.before and (query.since or query.size):
            raise Refused(Code.INVALID_REQUEST, "`before` goes with neither `since` nor `size`")
        self._policy, self._origin, self._size = policy, origin, query.size or 0
        self._is_bound = query.size is None and bool(query.before or query.since)
        """Of a period, which may be older than any monitor."""
        self._before = to_datetime(query.before) if query.before else None
        self._since = to_datetime(query.since) if query.since else None

    def may_come_by(self, time: float) -> bool:
        return not self._before and not (self._since and self._since.timestamp() > time)

    def could_be(self, offered: Round) -> bool:
        """Once all have cosigned it. A witness whose clock is behind needs a later round."""
        times = (int(offered.offered_s), *map(time_of, offered.signatures))
        return self._fits(offered) and not (self._since and min(times) < self._since.timestamp())

    def _fits(self, each: Round) -> bool:
        return each.checkpoint.origin == self._origin and each.checkpoint.size >= self._size

    def _is_dated(self, each: Round) -> bool:
        cosignatures = cosignatures_in(each.signatures, self._policy.keys)
        if not self._fits(each) or not (dates := self._policy.dates(cosignatures)):
            return False
        if self._before:
            return dates.is_before(self._before)
        return not self._since or dates.is_after(self._since)

    def is_met_by(self, each: Round) -> bool:
        monitors = [] if self._is_bound else [monitor.key for monitor in self._policy.monitors]
        return self._is_dated(each) and (not monitors or bool(cosignatures_in(each.signatures, monitors)))

    def in_files(self, files: RoundFiles) -> Round | None:
        if self._since:
            rounds = files.forwards(self._since.timestamp())
        else:
            rounds = files.backwards(self._before.timestamp() if self._before else None)
            rounds = takewhile(lambda each: each.checkpoint.size >= self._size, rounds)
        return next(filter(self.is_met_by, rounds), None)

    def best(self, kept: Round | None, recent: Iterable[Round]) -> Round | None:
        """A bound of a period needs its quorum. Any other checkpoint is still worth what it has."""
        rounds = {each.id: each for each in (kept, *recent) if each and self._fits(each)}.values()
        if met := list(filter(self.is_met_by, rounds)) or list(filter(self._is_dated, rounds)):
            return (min if self._since else max)(met, key=lambda each: each.id)
        partly = (each for each in rounds if each.cosignatures and not (self._before or self._since))
        return max(partly, key=lambda each: (len(each.cosignatures), each.id), default=None)


def _line(cosigned: Round) -> bytes:
    # The line feed comes first, so that a line which a crash cut short does not take the next with it.
    return b"\n" + msgspec.json.encode(cosigned)


def _read(path: Path) -> list[Round]:
    rounds = {}
    for line in path.read_bytes().split(b"\n"):
        with suppress(ValueError, msgspec.DecodeError):
            each = msgspec.json.decode(line, type=Round)
            if each.checkpoint and each.signatures:
                rounds[each.id] = each
    return [rounds[key] for key in sorted(rounds)]
