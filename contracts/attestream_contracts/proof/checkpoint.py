"""Checkpoints (C2SP tlog-checkpoint): signed notes in which the notary states a namespace's size and root.

`cryptography` is imported where it is used, because every process loads the contracts and few sign.
"""

import re
from base64 import b64decode, b64encode
from collections.abc import Collection
from hashlib import sha256
from typing import NamedTuple

from attestream_contracts.errors import Refused, quoted
from attestream_contracts.jsontext import as_utf8
from attestream_contracts.log.subjects import NAMESPACE_PATTERN

SEED_BYTES = 32
MAX_SIGNATURES = 100

LOG_KEY, WITNESS_KEY = b"\1", b"\4"
"""The types of an Ed25519 key: one signs notes, and the other cosigns them with a time."""

_KEY_ID_BYTES = 4
_KEY = re.compile(r"([^\s+]+)\+([0-9a-f]{8})\+([A-Za-z0-9+/]{44})")
_SIGNATURE = re.compile(r"— ([^\s+]+) (\S+)")
_FORBIDDEN = re.compile("[\x00-\x09\x0b-\x1f\ud800-\udfff]")

FIRST_EPOCH = 1

_ORIGIN = re.compile(rf"attestream/([0-9a-z-]{{1,64}})/({NAMESPACE_PATTERN})/([1-9][0-9]{{0,8}})")
_CHECKPOINT = re.compile(_ORIGIN.pattern + r"\n(0|[1-9][0-9]{0,17})\n([A-Za-z0-9+/]{43}=)\n")


class Invalid(ValueError):
    """A key, a note or a hash is not what it must be. The message says how, of "it"."""


def to_base64(data: bytes) -> str:
    return b64encode(data).decode()


def from_base64(text: str) -> bytes:
    """Only the one spelling that `to_base64` gives, so that no changed character can pass unnoticed."""
    try:
        if to_base64(data := b64decode(text)) == text:
            return data
    except ValueError:
        pass
    raise Invalid(f"{quoted(text)} is not base64")


class VerifierKey(NamedTuple):
    name: str
    public: bytes
    type: bytes = LOG_KEY

    @property
    def id(self) -> bytes:
        return sha256(f"{self.name}\n".encode() + self.type + self.public).digest()[:_KEY_ID_BYTES]

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{to_base64(self.type + self.public)}"

    def accepts(self, signature: bytes, text: str) -> bool:
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        try:
            Ed25519PublicKey.from_public_bytes(self.public).verify(signature, text.encode())
        except InvalidSignature:
            return False
        return True


class Signer:
    def __init__(self, name: str, seed: bytes, key_type: bytes = LOG_KEY) -> None:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        self._private = Ed25519PrivateKey.from_private_bytes(seed)
        self.key = VerifierKey(name, self._private.public_key().public_bytes_raw(), key_type)

    def sign(self, text: str) -> str:
        """The note for a text that ends in a line feed. The same text always gives the same note."""
        return f"{text}\n{self.signature(text)}"

    def signature(self, text: str) -> "Signature":
        return Signature(self.key.name, self.key.id, self._private.sign(text.encode()))


def looks_like_key(text: str) -> bool:
    return _KEY.fullmatch(text.strip()) is not None


def read_key(text: str, key_type: bytes = LOG_KEY) -> VerifierKey:
    # The text is never quoted: it may be a private key that was passed by mistake.
    found = None if _FORBIDDEN.search(text) else _KEY.fullmatch(text)
    if found is None:
        whose = "as `attestream keys` prints it" if key_type == LOG_KEY else "of Ed25519"
        raise Invalid(f"it is not a verifier key, which reads NAME+ID+BASE64, {whose}")
    data = from_base64(found[3])
    key = VerifierKey(found[1], data[1:], data[:1])
    if key.type not in (LOG_KEY, WITNESS_KEY) or key.id.hex() != found[2]:
        raise Invalid("it does not match its own id; copy the key again")
    if key.type != key_type:
        raise Invalid(
            "it is a witness's key, which belongs on a `witness` line of a policy file"
            if key.type == WITNESS_KEY
            else "it is a log's key, and not one that cosigns"
        )
    return key


def read_keys(text: str) -> list[VerifierKey]:
    """A key a line. Blank lines, and those that begin with `#`, are passed over."""
    keys = []
    for number, line in enumerate(text.splitlines(), 1):
        if (key := line.strip().removeprefix("\ufeff")) and not key.startswith("#"):
            try:
                keys.append(read_key(key))
            except Invalid as fault:
                raise Invalid(f"line {number}: {fault}") from None
    if not keys:
        raise Invalid("it holds no verifier key; `attestream keys` prints them")
    return keys


def saved_text(content: bytes) -> str:
    """Keys or a note as they were issued, whatever an editor did to encoding, line ends and margins."""
    try:
        lines = as_utf8(content).decode().strip().splitlines()
    except (Refused, UnicodeDecodeError):
        raise Invalid("it is not UTF-8 text; save it as UTF-8") from None
    return "".join(f"{line.strip()}\n" for line in lines)


class Signature(NamedTuple):
    name: str
    key_id: bytes
    value: bytes

    def __str__(self) -> str:
        return f"— {self.name} {to_base64(self.key_id + self.value)}\n"


def split_note(note: str) -> tuple[str, list[Signature]]:
    """A note's text and signatures. Nothing is verified."""
    text, gap, block = note.rpartition("\n\n")
    lines = block.removesuffix("\n").split("\n")
    if not gap or not block.endswith("\n") or _FORBIDDEN.search(note) or len(lines) > MAX_SIGNATURES:
        raise Invalid("it is not a signed note: text, an empty line, and a line for each signature")
    return f"{text}\n", [read_signature(line) for line in lines]


def read_signature(line: str) -> Signature:
    found = _SIGNATURE.fullmatch(line)
    if found is None or len(data := from_base64(found[2])) <= _KEY_ID_BYTES:
        raise Invalid(f"{quoted(line)} is not a signature")
    return Signature(found[1], data[:_KEY_ID_BYTES], data[_KEY_ID_BYTES:])


def open_note(note: str, trusted: Collection[VerifierKey]) -> tuple[str, VerifierKey]:
    """A note's text, and a trusted key that signed it. Signatures of other keys count for nothing."""
    text, signatures = split_note(note)
    known = {(key.name, key.id): key for key in trusted}
    signers = []
    for name, key_id, value in signatures:
        if key := known.get((name, key_id)):
            if not key.accepts(value, text):
                raise Invalid("its signature does not match its text, so one of them was changed")
            signers.append(key)
    if not signers:
        claimed = f"{signatures[0].name}+{signatures[0].key_id.hex()}"
        raise Invalid(f"it is signed by another key, {quoted(claimed)}, and by none that is trusted")
    return text, signers[0]


def key_name(ledger: str) -> str:
    return f"attestream/{ledger}"


class Checkpoint(NamedTuple):
    ledger: str
    namespace: str
    epoch: int
    size: int
    root: bytes

    @property
    def origin(self) -> str:
        return f"{key_name(self.ledger)}/{self.namespace}/{self.epoch}"

    @property
    def text(self) -> str:
        return f"{self.origin}\n{self.size}\n{to_base64(self.root)}\n"


def read_origin(text: str) -> tuple[str, str, int]:
    """The ledger, the namespace and the epoch."""
    if (found := _ORIGIN.fullmatch(text)) is None:
        raise Invalid(f"{quoted(text)} is not an origin, which reads attestream/LEDGER/NAMESPACE/EPOCH")
    return found[1], found[2], int(found[3])


def read_checkpoint(text: str) -> Checkpoint:
    found = _CHECKPOINT.fullmatch(text)
    if found is None:
        raise Invalid("it is not a checkpoint of attestream: an origin, a size and a root, a line each")
    return Checkpoint(found[1], found[2], int(found[3]), int(found[4]), from_base64(found[5]))


def stated_in(note: str) -> Checkpoint:
    """What a note says. Nothing is verified."""
    return read_checkpoint(split_note(note)[0])


def open_checkpoint(note: str, trusted: Collection[VerifierKey]) -> tuple[Checkpoint, VerifierKey]:
    text, key = open_note(note, trusted)
    checkpoint = read_checkpoint(text)
    # Whoever trusts the keys of two ledgers does not thereby let one speak for the other.
    if key.name != key_name(checkpoint.ledger):
        raise Invalid(f"it is about the ledger {checkpoint.ledger}, and signed by the key of another")
    return checkpoint, key


def shortfall(signed: Checkpoint, size: int) -> str:
    """How a log of `size` lines fails to extend a checkpoint that it does not extend."""
    if size < signed.size:
        return f"the log is shorter: {signed.size:,} lines were signed, and it has {size:,}"
    return f"the log was rewritten: its first {signed.size:,} lines do not have the root that was signed"
