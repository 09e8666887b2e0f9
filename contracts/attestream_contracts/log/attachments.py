"""Which fields leave an entry, and the salted digest that stands in for them."""

from collections.abc import Collection
from hashlib import sha256

from attestream_contracts import limits
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import Fields
from attestream_contracts.log.data import Attachment
from attestream_contracts.log.kind import EventType

SALT_BYTES = 32
ATTACHABLE = ("input", "task", "context", "output", "summary", "result", "text", "attributes", "imported")


def can_attach(field: str, known: EventType) -> bool:
    return field not in known.inline and (field in ATTACHABLE or field not in known.data.__struct_fields__)


def digest_of(stored: bytes) -> str:
    # `stored` is a salt and then JSON. The salt always has SALT_BYTES bytes, so the two need no
    # separator. Without it, a short erased value could be found again by hashing guesses.
    return sha256(stored).hexdigest()


def attachment_of(salt: bytes, content: bytes, *, large: bool = False) -> Attachment:
    return Attachment(digest_of(salt + content), len(content), large=large)


def fields_to_attach(fields: Fields, private: Collection[str], known: EventType) -> set[str]:
    """The private fields, the large ones, and then the largest of the rest until `data` fits an entry."""
    for field in private:
        _check_private(field, fields, known)
    leaving = set(private) & fields.keys()
    inline_bytes = sum(len(name) + len(value) for name, value in fields.items() if name not in leaving)
    for name in sorted(fields.keys() - leaving, key=lambda name: (-len(fields[name]), name)):
        must_shrink = (
            len(fields[name]) > limits.MAX_INLINE_FIELD_BYTES or inline_bytes > limits.MAX_INLINE_DATA_BYTES
        )
        if must_shrink and can_attach(name, known):
            leaving.add(name)
            inline_bytes -= len(fields[name])
    if inline_bytes > limits.MAX_INLINE_DATA_BYTES:
        place = "a key of your own" if known.inline else "a field such as input or output"
        raise Refused(
            Code.TOO_LARGE,
            f"the fields that must stay in the entry have {inline_bytes:,} bytes, and the limit is "
            f"{limits.MAX_INLINE_DATA_BYTES // limits.KIB} KiB; put long text in {place}",
        )
    for name in leaving:
        if len(fields[name]) > limits.MAX_ATTACHMENT_BYTES:
            raise Refused(
                Code.TOO_LARGE,
                f"field {quoted(name)} has {len(fields[name]):,} bytes, and the limit is "
                f"{limits.MAX_ATTACHMENT_BYTES // limits.MIB} MiB; split it, or record a reference to it",
            )
    return leaving


def _check_private(field: str, fields: Fields, known: EventType) -> None:
    if not can_attach(field, known):
        raise Refused(
            Code.NOT_ATTACHABLE,
            f"{quoted(field)} cannot be private, because the ledger's rules read it; "
            f"move the private part to one of {', '.join(ATTACHABLE)}, or to a key of your own",
        )
    # A misspelt name would let the real field into indexes and trace files.
    if field not in fields and field not in ATTACHABLE:
        raise Refused(
            Code.NOT_ATTACHABLE,
            f"private names {quoted(field)}, which data does not have; check its spelling",
        )
