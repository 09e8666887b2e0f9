"""Whom an auditor trusts (C2SP tlog-policy), and what a cosigned checkpoint proves to that auditor.

Two kinds of line are added to that format: `monitor`, for a witness that also checks every claim, and
`origin`, which pins a namespace and its epoch.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from attestream_contracts.errors import quoted
from attestream_contracts.proof.checkpoint import (
    FIRST_EPOCH,
    WITNESS_KEY,
    Checkpoint,
    Invalid,
    VerifierKey,
    open_checkpoint,
    read_key,
    read_origin,
    split_note,
)
from attestream_contracts.proof.cosignature import Cosignature, verify_cosignatures

MAX_WITNESSES = 32
NO_QUORUM = "none"

_URL = re.compile(r"https?://(?:[\w.-]+|\[[0-9a-fA-F:.]+\])(?::[0-9]{1,5})?(?:/[\w.~%/-]*)?", re.ASCII)
_FORMS = {
    "log": "KEY [URL]",
    "origin": "ORIGIN",
    "witness": "NAME KEY [URL]",
    "monitor": "NAME KEY [URL]",
    "group": "NAME any|all|NUMBER MEMBER...",
    "quorum": "NAME|none",
}


class Witness(NamedTuple):
    name: str
    key: VerifierKey
    url: str | None = None
    is_monitor: bool = False

    def __str__(self) -> str:
        kind = "monitor" if self.is_monitor else "witness"
        return f"{kind} {self.name} {self.key} {self.url or ''}".rstrip()


class Group(NamedTuple):
    needed: int
    members: tuple[str, ...]


@dataclass
class Policy:
    logs: list[VerifierKey] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    """Without any, the first epoch of every namespace."""
    witnesses: list[Witness] = field(default_factory=list)
    groups: dict[str, Group] = field(default_factory=dict)
    """Each comes after its members."""
    quorum: str = NO_QUORUM

    @property
    def keys(self) -> list[VerifierKey]:
        return [witness.key for witness in self.witnesses]

    @property
    def monitors(self) -> list[Witness]:
        return [witness for witness in self.witnesses if witness.is_monitor]

    def is_taken(self, name: str) -> bool:
        return name in (NO_QUORUM, *self.groups, *(witness.name for witness in self.witnesses))

    def is_quorum(self, keys: Collection[VerifierKey]) -> bool:
        """Under `quorum none` only a monitor makes one: a checkpoint needs none then, but a date does."""
        if self.quorum == NO_QUORUM:
            return any(monitor.key in keys for monitor in self.monitors)
        met = {witness.name for witness in self.witnesses if witness.key in keys}
        for name, group in self.groups.items():
            if len(met.intersection(group.members)) >= group.needed:
                met.add(name)
        return self.quorum in met

    def dates(self, cosignatures: Iterable[Cosignature]) -> "Dates | None":
        """None without a quorum. No witness that the quorum can do without is able to widen them."""
        ordered = sorted(cosignatures, key=lambda each: each.time)
        first, last = self._completed_at(ordered), self._completed_at(ordered[::-1])
        return Dates(first, last) if first and last else None

    def _completed_at(self, cosignatures: Sequence[Cosignature]) -> datetime | None:
        keys = set()
        for key, time in cosignatures:
            keys.add(key)
            if self.is_quorum(keys):
                return datetime.fromtimestamp(time, UTC)
        return None

    def check_origin(self, checkpoint: Checkpoint) -> None:
        """Another epoch or namespace is another log, which need not hold what this one does."""
        if self.origins and checkpoint.origin not in self.origins:
            pinned = ", ".join(self.origins)
            raise Invalid(f"its origin is {checkpoint.origin}, and the policy pins only {pinned}")
        if not self.origins and checkpoint.epoch != FIRST_EPOCH:
            raise Invalid(
                f"it is of epoch {checkpoint.epoch}, which an operator began and which may lack earlier "
                f"runs; to accept that, add the line `origin {checkpoint.origin}` to the policy"
            )

    def __str__(self) -> str:
        lines = [*(f"log {key}" for key in self.logs), *(f"origin {origin}" for origin in self.origins)]
        lines += map(str, self.witnesses)
        lines += (
            f"group {name} {each.needed} {' '.join(each.members)}" for name, each in self.groups.items()
        )
        return "".join(f"{line}\n" for line in [*lines, f"quorum {self.quorum}"])


class Dates(NamedTuple):
    """When a quorum saw a checkpoint, in whole seconds."""

    existed: datetime
    """Its lines were in the log by the end of this second."""
    newest: datetime
    """At this time a quorum had been shown no later line."""

    def is_before(self, time: datetime) -> bool:
        # Strictly: of two checkpoints from one second, the larger could otherwise begin a period and the
        # smaller end the period before it, and the lines between them would be in neither.
        return (time - self.existed).total_seconds() >= 1

    def is_after(self, time: datetime) -> bool:
        return self.newest >= time


class Witnessed(NamedTuple):
    checkpoint: Checkpoint
    key: VerifierKey
    """The log's."""
    witnesses: list[Witness]
    """Those of the policy that cosigned it, monitors among them."""
    dates: Dates | None
    """None only under `quorum none`."""
    checked_at: datetime | None
    """When the last monitor to cosign it did so."""

    @property
    def is_checked(self) -> bool:
        """Whether a monitor has found every claim under it to be true."""
        return self.checked_at is not None

    @property
    def newest(self) -> datetime | None:
        """When neither a quorum nor a monitor had been shown a later line.

        A witness that is kept behind will date an old checkpoint anew, while the monitor has seen more.
        """
        return self.dates and min(self.dates.newest, self.checked_at or self.dates.newest)


def open_witnessed(note: str, policy: Policy, *, for_claims: bool = False) -> Witnessed:
    """A checkpoint that has the signature of one of the policy's logs, one of its origins, and its quorum.

    `for_claims`, one of the policy's monitors must have cosigned too, if it has any: a monitor's silence is
    all that tells of a false claim.
    """
    checkpoint, key = open_checkpoint(note, policy.logs)
    policy.check_origin(checkpoint)
    cosignatures = verify_cosignatures(*split_note(note), policy.keys)
    keys = {each.key for each in cosignatures}
    monitors = {monitor.key for monitor in policy.monitors}
    checked = (datetime.fromtimestamp(each.time, UTC) for each in cosignatures if each.key in monitors)
    cosigners = [witness for witness in policy.witnesses if witness.key in keys]
    found = Witnessed(checkpoint, key, cosigners, policy.dates(cosignatures), max(checked, default=None))
    if for_claims and policy.monitors and not found.is_checked:
        raise Invalid(
            f"no monitor has cosigned it ({names_of(policy.monitors)}): a monitor refuses a false claim and "
            "a second history, or it may have been away"
        )
    if found.dates is None and policy.quorum != NO_QUORUM:
        absent = names_of(witness for witness in policy.witnesses if witness.key not in keys)
        raise Invalid(f"it lacks the quorum {quoted(policy.quorum)}: it is not cosigned by {absent}")
    return found


def names_of(witnesses: Iterable[Witness]) -> str:
    return ", ".join(quoted(witness.name) for witness in witnesses)


def read_policy(text: str) -> Policy:
    policy, quorums = Policy(), 0
    for number, line in enumerate(text.splitlines(), 1):
        if (words := line.split()) and not words[0].startswith("#"):
            try:
                _add_line(policy, words)
            except Invalid as fault:
                raise Invalid(f"line {number}: {fault}") from None
            quorums += words[0] == "quorum"
    if quorums != 1:
        raise Invalid(f"it has {quorums} `quorum` lines, and needs one: `quorum NAME`, or `quorum none`")
    return policy


def _add_line(policy: Policy, words: list[str]) -> None:
    match words:
        case ["log", key] | ["log", key, _]:
            policy.logs.append(_unused(read_key(key), policy.logs))
        case ["origin", origin]:
            _add_origin(policy, origin)
        case ["witness" | "monitor" as kind, name, key, *url] if len(url) <= 1:
            if len(policy.witnesses) == MAX_WITNESSES:
                raise Invalid(f"a policy is limited to {MAX_WITNESSES} witnesses")
            verifier = _unused(read_key(key, WITNESS_KEY), policy.keys)
            address = _read_url(url[0]) if url else None
            policy.witnesses.append(Witness(_new_name(policy, name), verifier, address, kind == "monitor"))
        case ["group", name, needed, *members] if members:
            policy.groups[_new_name(policy, name)] = _read_group(policy, needed, members)
        case ["quorum", name]:
            policy.quorum = name if name == NO_QUORUM else _known_name(policy, name)
        case [kind, *_] if kind in _FORMS:
            raise Invalid(f"write it as `{kind} {_FORMS[kind]}`")
        case _:  # it is not quoted: the file may be a private key that was passed by mistake
            raise Invalid(f"it begins with none of {', '.join(_FORMS)}")


def _add_origin(policy: Policy, origin: str) -> None:
    if read_origin(origin)[:2] in [read_origin(each)[:2] for each in policy.origins]:
        raise Invalid("its namespace is pinned already, and a run could be hidden in either of two epochs")
    policy.origins.append(origin)


def _read_group(policy: Policy, needed: str, members: list[str]) -> Group:
    taken = {member for group in policy.groups.values() for member in group.members}
    for member in members:
        if _known_name(policy, member) in taken:
            raise Invalid(f"{quoted(member)} is a member twice, and so would count twice")
        taken.add(member)
    numbers = {str(n): n for n in range(1, len(members) + 1)} | {"any": 1, "all": len(members)}
    if needed not in numbers:
        raise Invalid(f"{quoted(needed)} is not any, all, or a number from 1 to {len(members)}")
    return Group(numbers[needed], tuple(members))


def _read_url(url: str) -> str:
    if not _URL.fullmatch(url) or any(int(port) > 65535 for port in re.findall(r":(\d+)(?:/|$)", url)):
        raise Invalid("write its URL as https://HOST[:PORT][/PATH], or http://, with no password or query")
    return url.rstrip("/")


def _unused(key: VerifierKey, others: Iterable[VerifierKey]) -> VerifierKey:
    if any(key.public == other.public for other in others):
        raise Invalid("an earlier line has the same key")
    return key


def _new_name(policy: Policy, name: str) -> str:
    if policy.is_taken(name):
        raise Invalid(f"the name {quoted(name)} is taken")
    if not name.isprintable():
        raise Invalid(f"the name {quoted(name)} is not printable")
    return name


def _known_name(policy: Policy, name: str) -> str:
    if name == NO_QUORUM or not policy.is_taken(name):
        raise Invalid(f"no earlier line defines {quoted(name)}")
    return name
