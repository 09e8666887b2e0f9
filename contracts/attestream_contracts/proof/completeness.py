"""How far it is proven that nothing is missing from a file, and as of when.

The notary's signature only asserts it. The same statement in a witnessed log is on record, and once a monitor
has cosigned that log, it is checked.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

import msgspec

from attestream_contracts.claims.checking import read_claim
from attestream_contracts.claims.events import CLAIMED, AsOf, Claimed, LabelQuery
from attestream_contracts.errors import Refused
from attestream_contracts.log.entry import Record, entry_hash, read_entry
from attestream_contracts.proof.checkpoint import (
    Checkpoint,
    Invalid,
    VerifierKey,
    from_base64,
    stated_in,
    to_base64,
)
from attestream_contracts.proof.evidence import ClaimProof, NotProven, Proof, Related, checking, place_of
from attestream_contracts.proof.merkle import proves_consistency, proves_inclusion
from attestream_contracts.proof.policy import Policy, Witnessed, names_of, open_witnessed
from attestream_contracts.times import to_datetime

LEEWAY = timedelta(minutes=10)
"""For clocks that differ, and for the time that it takes to get a checkpoint cosigned."""

Completeness = Literal["checked", "on_record", "asserted"]


class Trust(NamedTuple):
    """All that a verifier takes from the auditor, and so not from the file."""

    keys: Sequence[VerifierKey]
    policy: Policy | None = None
    kept: Sequence[Checkpoint] = ()
    not_before: datetime | None = None


class Vouched(msgspec.Struct, frozen=True, kw_only=True):
    """The checkpoint as of which a file holds, and who stands behind it."""

    completeness: Completeness
    namespace: str
    origin: str
    epoch: int
    size: int
    root: str
    key: str
    witnessed_at: str | None
    """When neither a quorum nor a monitor had been shown a later line. None without witnesses."""
    witnesses: list[str]
    monitors: list[str]
    """Both by their names in the policy."""


def as_of(checkpoint: Checkpoint) -> AsOf:
    return AsOf(checkpoint.origin, checkpoint.size, to_base64(checkpoint.root))


def shown(moment: datetime) -> str:
    return f"{moment.replace(tzinfo=None).isoformat()}Z"


def is_included(line_hash: str, proof: Proof, checkpoint: Checkpoint) -> bool:
    path = [from_base64(each) for each in proof.hashes]
    return proves_inclusion(path, bytes.fromhex(line_hash), proof.index, checkpoint.size, checkpoint.root)


class Standing:
    """A file's checkpoint, and then its claim, under what the auditor trusts. Each raises `NotProven`."""

    def __init__(self, note: str, trust: Trust) -> None:
        self._trust = trust
        with checking("checkpoint"):
            # Without a policy, no origin is pinned and no witness counts.
            policy = trust.policy or Policy(origins=[stated_in(note).origin])
            self._policy = replace(policy, logs=[*policy.logs, *trust.keys])
            self._own = open_witnessed(note, self._policy)
        self.checkpoint, self.key = self._own.checkpoint, self._own.key
        self._covering: Witnessed | None = None
        self.opened_at: datetime | None = None
        self.closed_at: datetime | None = None
        """When the checkpoints before and after a period were witnessed."""
        self._end = 0
        self._check_against_kept()

    def _check_against_kept(self) -> None:
        own = self.checkpoint
        for kept in self._trust.kept:
            if kept.origin != own.origin:
                cause = f"it is of the log {own.origin}, and the checkpoint that you kept is of {kept.origin}"
                raise NotProven("checkpoint", cause)
            if kept.size == own.size and kept.root != own.root:
                cause = f"it is of a second history: yours has another root at the same size, {own.size:,}"
                raise NotProven("checkpoint", cause)
            if kept.size > own.size:
                cause = f"it is as of {own.size:,} lines, and you know that the log had {kept.size:,}"
                raise NotProven("stale", f"{cause}; ask for new evidence")

    def check_claim(self, stated: Claimed, proof: ClaimProof | None) -> None:
        """`stated` is what the file's manifest says."""
        if proof is not None:
            self._check_in_log(stated, proof)
        elif self._own.dates or self._policy.monitors:
            cause = "it has no claim, so no witness or monitor vouches that nothing was left out of it"
            raise NotProven("claim", f"{cause}; ask for evidence that `attestream evidence` wrote")
        opening, closing = (proof.opening, proof.closing) if proof else (None, None)
        if isinstance(stated.query, LabelQuery):
            self._check_period(stated.query, opening, closing)
        elif opening or closing:
            raise NotProven("claim", "it has the bounds of a period, and is about a run")
        self._check_age()

    def _check_in_log(self, stated: Claimed, proof: ClaimProof) -> None:
        with checking("claim", about="of the checkpoint that covers the claim: "):
            covering = open_witnessed(proof.covering.checkpoint, self._policy, for_claims=True)
            _check_extends(self.checkpoint, covering.checkpoint, proof.covering)
        with checking("claim"):
            line = proof.included.entry.encode(errors="surrogatepass")
            if not is_included(entry_hash(line), proof.included, covering.checkpoint):
                raise Invalid("the claim is not in the signed log")
            # A monitor checks only entries of this type, so no other may pass for a claim.
            if read_entry(line).type != CLAIMED:
                raise Invalid("what the file gives as its claim is another kind of entry")
            if (claim := read_claim(line)) != stated:
                differs = (
                    "answer" if (claim.query, claim.as_of) == (stated.query, stated.as_of) else "question"
                )
                raise Invalid(f"the claim in the log has another {differs} than the file")
        self._covering = covering

    def _check_period(self, query: LabelQuery, opening: Related | None, closing: Related | None) -> None:
        """Whatever time a run bears, the log has it between these two if that is when it began."""
        before, after = self._bound(opening, query.start), self._bound(closing, query.end)
        if self.completeness == "asserted":
            return
        if query.start:
            if not (query.since and before and before.dates and before.dates.is_before(_time(query.since))):
                cause = (
                    f"it passes over the first {query.start:,} lines, which no quorum saw before the period"
                )
                raise NotProven("period", cause)
            self.opened_at = before.dates.existed
        if query.until or query.end is not None:
            if not (query.until and after and after.dates and after.dates.is_after(_time(query.until))):
                cause = "it ends at a checkpoint that no quorum saw after the period, so it may lack runs"
                raise NotProven("stale", cause)
            self.closed_at, self._end = after.dates.newest, after.checkpoint.size

    def _bound(self, related: Related | None, size: int | None) -> Witnessed | None:
        if related is None:
            return None
        with checking("period", about="of a checkpoint that bounds the period: "):
            bound = open_witnessed(related.checkpoint, self._policy)
            _check_extends(bound.checkpoint, self.checkpoint, related)
            if bound.checkpoint.size != size:
                raise Invalid("the claim has another size for it")
        return bound

    def _check_age(self) -> None:
        """A claim about an old checkpoint is true, and cuts off all that came after it."""
        if self._policy.monitors and not self._own.is_checked:
            cause = f"none of {names_of(self._policy.monitors)} cosigned its checkpoint"
            raise NotProven("stale", f"{cause}, so the log may by then have been longer")
        newest, wanted = self._own.newest, self._trust.not_before
        if newest is None:
            if wanted:
                raise NotProven("stale", "no witness of a policy dates it, so its age is unknown")
            return
        seen = f"it is as of {shown(newest)}"
        if wanted and newest < wanted.replace(microsecond=0):
            raise NotProven("stale", f"{seen}, and you asked for {shown(wanted)} or later")
        if (later := self._covering and self._covering.dates) and later.newest - newest > LEEWAY:
            raise NotProven("stale", f"{seen}, although the log went on until {shown(later.newest)}")

    def is_after_period(self, index: int) -> bool:
        return self.closed_at is not None and index >= self._end

    def check_not_backdated(self, record: Record[Any], index: int) -> None:
        if self.closed_at and self.is_after_period(index):
            with checking("entry", place_of(record)):
                recorded = _time(record.entry.recordedtime)
            if self.closed_at - recorded > LEEWAY:
                seen = f"the log that was witnessed at {shown(self.closed_at)} did not have it"
                raise NotProven("backdated", f"it is dated {shown(recorded)}, and {seen}", *place_of(record))

    @property
    def completeness(self) -> Completeness:
        if self._covering is None or self._covering.dates is None:
            return "asserted"
        return "checked" if self._covering.is_checked else "on_record"

    @property
    def vouched(self) -> Vouched:
        checkpoint, newest = self.checkpoint, self._own.newest
        cosigners = self._covering.witnesses if self._covering else []
        return Vouched(
            completeness=self.completeness,
            namespace=checkpoint.namespace,
            origin=checkpoint.origin,
            epoch=checkpoint.epoch,
            size=checkpoint.size,
            root=to_base64(checkpoint.root),
            key=str(self.key),
            witnessed_at=shown(newest) if newest else None,
            witnesses=[each.name for each in cosigners if not each.is_monitor],
            monitors=[each.name for each in cosigners if each.is_monitor],
        )


def _check_extends(old: Checkpoint, new: Checkpoint, related: Related) -> None:
    path = [from_base64(each) for each in related.hashes]
    extends = proves_consistency(path, old.size, old.root, new.size, new.root) if old.size else not path
    if old.origin != new.origin or not extends:
        raise Invalid("it and the file's checkpoint are not of one history")


def _time(text: str) -> datetime:
    try:
        return to_datetime(text)
    except Refused as fault:
        raise Invalid(fault.message) from None
