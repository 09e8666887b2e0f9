"""Witnesses' cosignatures (C2SP tlog-cosignature), and the request that asks for one (C2SP tlog-witness).

A cosignature says that, at its time, the checkpoint was the largest that the witness had seen of its origin,
and extended all the others.
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from attestream_contracts.errors import quoted
from attestream_contracts.proof.checkpoint import (
    WITNESS_KEY,
    Invalid,
    Signature,
    Signer,
    VerifierKey,
    from_base64,
    to_base64,
)

_TIME_BYTES = 8
_YEAR_9999 = 253_370_764_800
_ADD_CHECKPOINT = re.compile(r"old (0|[1-9][0-9]{0,17})\n((?:[A-Za-z0-9+/]{43}=\n){0,63})\n(.+)", re.DOTALL)


class Cosignature(NamedTuple):
    key: VerifierKey
    time: int
    """In whole POSIX seconds, by the witness's clock."""


def _message(text: str, time: int) -> str:
    return f"cosignature/v1\ntime {time}\n{text}"


class Cosigner:
    def __init__(self, name: str, seed: bytes) -> None:
        self._signer = Signer(name, seed, WITNESS_KEY)
        self.key = self._signer.key

    def cosign(self, text: str, time: int) -> str:
        """The line to append to a note of this text."""
        signature = self._signer.signature(_message(text, time))
        return str(signature._replace(value=time.to_bytes(_TIME_BYTES) + signature.value))


def cosignatures_in(signatures: Iterable[Signature], keys: Collection[VerifierKey]) -> list[Cosignature]:
    """What the lines of these keys say. Nothing is verified."""
    known = {(key.name, key.id): key for key in keys}
    return [Cosignature(key, time_of(each)) for each in signatures if (key := known.get(each[:2]))]


def time_of(signature: Signature) -> int:
    return int.from_bytes(signature.value[:_TIME_BYTES])


def verify_cosignatures(
    text: str, signatures: Iterable[Signature], keys: Collection[VerifierKey]
) -> list[Cosignature]:
    """Those of these keys. Lines of other keys count for nothing."""
    verified = []
    for signature in signatures:
        for key, time in cosignatures_in([signature], keys):
            if not key.accepts(signature.value[_TIME_BYTES:], _message(text, time)):
                raise Invalid(f"the cosignature of {quoted(key.name)} does not match, so one was changed")
            if not 0 < time < _YEAR_9999:
                raise Invalid(f"the cosignature of {quoted(key.name)} has no possible time")
            verified.append(Cosignature(key, time))
    return verified


class AddCheckpoint(NamedTuple):
    old_size: int
    """Of the checkpoint that the witness is thought to hold."""
    proof: list[bytes]
    note: str

    def __str__(self) -> str:
        hashes = "".join(f"{to_base64(each)}\n" for each in self.proof)
        return f"old {self.old_size}\n{hashes}\n{self.note}"


def read_add_checkpoint(body: bytes) -> AddCheckpoint:
    found = _ADD_CHECKPOINT.fullmatch(body.decode(errors="surrogateescape"))
    if found is None:
        raise Invalid("it is not `old SIZE`, a hash on each of up to 63 lines, an empty line and a note")
    return AddCheckpoint(int(found[1]), list(map(from_base64, found[2].split())), found[3])
