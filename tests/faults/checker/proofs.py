"""Checkpoints and cosignatures, by RFC 6962 and C2SP's signed-note, tlog-checkpoint and tlog-cosignature."""

from base64 import b64decode
from contextlib import suppress
from hashlib import sha256

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

ID_BYTES, SIGNATURE_BYTES = 4, 64


def checkpoints_extend(seen, entries):
    """Checkpoints that never shrink, each over a prefix of one log, extend each other."""
    yield from _faults_in(seen.checkpoints, seen, entries)
    reached = 0
    for served in seen.checkpoints:
        if (size := _stated(served.note)[1]) < reached:
            yield f"a checkpoint of {size} lines came after one of {reached}"
        reached = size


def cosigned(seen, entries):
    """While a cosigner is away its line may be missing, but not from the last."""
    yield from _faults_in(seen.cosigned, seen, entries)
    for served in seen.cosigned:
        for key in seen.cosigners:
            name = key.partition("+")[0]
            if (served.covers is None or f"\n— {name} " in served.note) and not _has_signed(key, served.note):
                yield f"{name} has not cosigned the checkpoint of {_stated(served.note)[1]} lines"


def _faults_in(checkpoints, seen, entries):
    roots = _roots(entries, {_stated(served.note)[1] for served in checkpoints})
    sizes_needed = {entry.subject: size for size, entry in enumerate(entries, 1) if entry.seq == 1}
    sizes_needed[None] = len(entries)
    for note, key, covers in checkpoints:
        origin, size, root = _stated(note)
        named = f"the checkpoint of {size} lines"
        if key not in seen.keys:
            yield f"the notary has lost the key {key}"
        elif not any(_has_signed(each, note) for each in seen.keys[: seen.keys.index(key) + 1]):
            yield f"{named} is not signed by the key in force, or by a later one"
        if origin != _stated(seen.checkpoints[0].note)[0]:
            yield f"the origin changed to {origin}"
        if roots.get(size) != root:
            yield f"{named} does not have the log's root"
        if size < sizes_needed.get(covers, len(entries) + 1):
            yield f"{named} does not cover {covers or 'the whole log'}, as it was asked to"


def _stated(note):
    origin, size, root = note.split("\n")[:3]
    return origin, int(size), b64decode(root)


def _roots(entries, sizes):
    """The root of the first lines of the log, for each of some sizes."""
    peaks, roots = [], {}
    for size, entry in enumerate(entries, 1):
        peaks.append(entry.hash)
        for _ in range((size & -size).bit_length() - 1):
            peaks[-2:] = [sha256(b"\1" + peaks[-2] + peaks[-1]).digest()]
        if size in sizes:
            roots[size] = peaks[-1]
            for peak in reversed(peaks[:-1]):
                roots[size] = sha256(b"\1" + peak + roots[size]).digest()
    return roots


def _has_signed(key, note):
    """A key is `name+id+base64`. A signature follows the key's id, and a cosignature also its time."""
    _, key_id, data = key.split("+", 2)
    public = Ed25519PublicKey.from_public_bytes(b64decode(data)[1:])
    text, _, lines = note.partition("\n\n")
    for value in (b64decode(line.split()[-1]) for line in lines.splitlines()):
        if value[:ID_BYTES].hex() == key_id:
            time, signature = value[ID_BYTES:-SIGNATURE_BYTES], value[-SIGNATURE_BYTES:]
            prefix = f"cosignature/v1\ntime {int.from_bytes(time)}\n" if time else ""
            with suppress(InvalidSignature):
                public.verify(signature, f"{prefix}{text}\n".encode())
                return True
    return False
