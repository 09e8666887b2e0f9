"""What the notary tells of its witnesses, and what it exchanges with a monitor."""

from typing import Annotated

from msgspec import Meta, Struct

from attestream_contracts.limits import KIB

MAX_WAIT_S = 25
"""For a cosignature. A client gives up on a gateway that is silent for much longer."""

PolicyText = Annotated[str, Meta(max_length=64 * KIB)]


class Cosigned(Struct, frozen=True):
    """A checkpoint with its cosignatures, as a signed note."""

    checkpoint: str | None
    problem: str | None = None
    """Why there is none, or whose cosignatures it lacks."""


class Offer(Struct, frozen=True):
    """The checkpoint that every witness is asked to cosign now. One that is renewed has another `id`."""

    id: int
    checkpoint: str


class WitnessState(Struct, frozen=True):
    name: str
    key: str
    url: str | None
    monitor: bool
    size: int | None
    time: str | None
    """Both are those of its last cosignature since the notary started."""
    problem: str | None
    """Why it does not cosign, and what it needs."""


class Witnesses(Struct, frozen=True):
    """A namespace's witnesses and monitors."""

    origin: str
    witnesses: list[WitnessState]
    policy: str
    """A policy file that trusts this ledger's keys, this origin and these witnesses."""


class NewPolicy(Struct, frozen=True, forbid_unknown_fields=True):
    """The request on `attest.admin.notary.witnesses`."""

    policy: PolicyText
