"""The verdict on a round. It imports nothing of the product: each rule is written again from its standard."""

import json
from base64 import b64decode
from collections import Counter, defaultdict
from hashlib import sha256
from typing import NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

SALT_BYTES = 32


class Entry(NamedTuple):
    source: str
    number: int | None
    """Its place among all that its producer sent."""
    subject: str
    type: str
    content: str
    seq: int
    prev: str
    hash: str


def digest_of(data):
    return sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def _read(line, seen):
    entry = json.loads(line)
    data = entry["data"]
    notes = data.pop("$ledger", {})
    if stored := seen.contents.get(notes.get("sealed")):
        data |= json.loads(stored[SALT_BYTES:])
        data.pop("$ledger", None)
    for field, attachment in notes.get("attachments", {}).items():
        stored = seen.attachments.get(attachment["digest"], b"")
        if sha256(stored).hexdigest() == attachment["digest"]:
            data[field] = json.loads(stored[SALT_BYTES:])
    where = entry["source"], data.get("number", -1), entry["subject"], entry["type"]
    return Entry(*where, digest_of(data), entry["seq"], entry["prev"], sha256(b"\0" + line).hexdigest())


def stored_once(seen, entries):
    """Producers see every event through, so the log holds what was acknowledged and no more."""
    copies = defaultdict(list)
    for entry in entries:
        if entry.source in seen.journals:
            copies[entry.source, entry.number].append(entry)
    for source, journal in seen.journals.items():
        for number, *sent, answer in map(json.loads, journal):
            stored, event = copies.pop((source, number), []), f"event {number} of {source}"
            if "error" in answer:
                yield f"{event} was refused: {answer['error']}"
            elif len(stored) != 1:
                yield f"{event} was acknowledged, and is stored {len(stored)} times"
            elif [stored[0].subject, stored[0].type, stored[0].content] != sent:
                yield f"{event} is stored with other content, or without its attachment"
            elif answer and (answer["seq"], answer["hash"]) != (stored[0].seq, stored[0].hash):
                yield f"{event} is not the entry that its receipt names"
    for source, number in copies:
        yield f"event {number} of {source} is stored, and was never acknowledged"


def in_order(seen, entries):
    last = {}
    for entry in entries:
        if entry.source in seen.journals:
            if entry.number < (before := last.get((entry.source, entry.subject), -1)):
                yield f"on {entry.subject}, event {entry.number} of {entry.source} comes after {before}"
            last[entry.source, entry.subject] = entry.number


def no_fork(_, entries):
    heads = {}
    for entry in entries:
        seq, head = heads.get(entry.subject, (0, "0" * 64))
        if (entry.seq, entry.prev) != (seq + 1, head):
            yield f"entry {entry.seq} of {entry.subject} does not extend entry {seq}"
        heads[entry.subject] = entry.seq, entry.hash


def one_log(seen, _):
    if len(set(seen.replicas.values())) != 1:
        yield f"the nodes differ in last position, messages or bytes: {seen.replicas}"
    if sha256(b"".join(line + b"\n" for line in seen.lines)).hexdigest() != seen.served_log:
        yield "GET /log is not what the broker holds"


def projections_rebuild(seen, entries):
    for name in sorted(seen.projections.keys() | seen.rebuilt.keys()):
        if seen.projections.get(name) != seen.rebuilt.get(name):
            yield f"{name} differs from its rebuild"
    if (steps := Counter(entry.type for entry in entries)["run.step"]) != seen.counted_steps:
        yield f"the log has {steps} steps, and the list of runs {seen.counted_steps}"


def _roots(entries, sizes):
    """The RFC 6962 root of the first lines of the log, for each of some sizes."""
    peaks, roots = [], {}
    for size, entry in enumerate(entries, 1):
        peaks.append(bytes.fromhex(entry.hash))
        for _ in range((size & -size).bit_length() - 1):
            peaks[-2:] = [sha256(b"\1" + peaks[-2] + peaks[-1]).digest()]
        if size in sizes:
            roots[size] = peaks[-1]
            for peak in reversed(peaks[:-1]):
                roots[size] = sha256(b"\1" + peak + roots[size]).digest()
    return roots


def _is_signed(note, key):
    """A C2SP signed note. A key is `name+id+base64`, and a signature follows the key's id of four bytes."""
    text, _, signature = note.partition("\n\n")
    try:
        public = Ed25519PublicKey.from_public_bytes(b64decode(key.split("+", 2)[2])[1:])
        public.verify(b64decode(signature.split()[-1])[4:], f"{text}\n".encode())
    except (InvalidSignature, ValueError, IndexError):
        return False
    return True


def checkpoints_extend(seen, entries):
    """Checkpoints that never shrink, each over a prefix of one log, extend each other."""
    signed = []
    for note in seen.checkpoints:
        if _is_signed(note, seen.key):
            origin, size, root = note.split("\n")[:3]
            signed.append((origin, int(size), b64decode(root)))
        else:
            yield f"not signed by the notary's key: {note[:200]!r}"
    roots, reached = _roots(entries, {size for _, size, _ in signed}), 0
    for origin, size, root in signed:
        if origin != signed[0][0]:
            yield f"the origin changed to {origin}"
        if size < reached:
            yield f"a checkpoint of {size} lines came after one of {reached}"
        if roots.get(size) != root:
            yield f"the checkpoint of {size} lines does not have the log's root"
        reached = size
    if reached != len(entries):
        yield f"the last checkpoint covers {reached} of {len(entries)} lines"


def reads_are_true(seen, _):
    return seen.wrong_answers


def no_false_alarm(seen, _):
    return seen.alarms


CHECKS = (
    stored_once,
    in_order,
    no_fork,
    one_log,
    projections_rebuild,
    checkpoints_extend,
    reads_are_true,
    no_false_alarm,
)


def check(seen):
    """The findings of each check that fails, by its name."""
    entries = [_read(line, seen) for line in seen.lines]
    return {each.__name__: findings for each in CHECKS if (findings := list(each(seen, entries)))}
