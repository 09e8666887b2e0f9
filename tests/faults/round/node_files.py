"""A node's streams, read from its own files, since every request would be answered by the leader."""

import struct
from collections import defaultdict
from hashlib import sha256
from typing import NamedTuple

import msgspec

from tests.faults.checker.observed import Replica
from tests.faults.cluster import LOG

KEYS, TOKENS = "ATTEST_KEYS", "KV_ATTEST_TOKENS"
TRAILER_MARK = b"\0sealed\0"

_HEAD = struct.Struct("<IQqH")
"""A record's size, sequence and time, and the size of its subject."""
_CHECKSUM_BYTES = 8
_HAS_HEADERS, _OVERWRITTEN, _TOMBSTONE = 1 << 31, 1 << 63, 1 << 62


class Message(NamedTuple):
    seq: int
    time: int
    subject: bytes
    payload: bytes


def _records(disk, stream):
    for block in sorted(disk.glob(f"jetstream/*/streams/{stream}/msgs/*.blk"), key=lambda it: int(it.stem)):
        stored, start = block.read_bytes(), 0
        while start < len(stored):
            size, seq, time, subject_size = _HEAD.unpack_from(stored, start)
            body, end = start + _HEAD.size + subject_size, start + (size & ~_HAS_HEADERS)
            assert body + _CHECKSUM_BYTES <= end <= len(stored), f"{block} is damaged at byte {start}"
            subject = stored[start + _HEAD.size : body]
            if size & _HAS_HEADERS:
                body += 4 + int.from_bytes(stored[body : body + 4], "little")
            if seq and not seq & _OVERWRITTEN:
                yield Message(seq, time, subject, stored[body : end - _CHECKSUM_BYTES])
            start = end


def _messages(disk, stream, first_seq, peers=()):
    """Those that the stream still has. A deletion that a node learns from a snapshot has no tombstone."""
    records = (each for node in (disk, *peers) for each in _records(node, stream)) if stream != LOG else ()
    deleted = {each.seq ^ _TOMBSTONE for each in records if each.seq & _TOMBSTONE}
    kept = (each for each in _records(disk, stream) if first_seq <= each.seq < _TOMBSTONE)
    kept = (each for each in kept if each.seq not in deleted)
    return sorted({each.subject: each for each in kept}.values()) if stream == TOKENS else kept


def _digest(messages):
    count, digest = 0, sha256()
    for seq, time, subject, payload in messages:
        count += 1
        digest.update(b"%d %d %b %d %b" % (seq, time, subject, len(payload), payload))
    return f"{count} messages, {digest.hexdigest()}"


def read_replica(disk, states, peers=()):
    """`states` is what the node says of each stream, and `peers` are the other nodes' disks."""
    lines = sha256()
    for message in _messages(disk, LOG, 1):
        lines.update(message.payload.partition(TRAILER_MARK)[0])
    return Replica(
        streams={
            stream: f"{_digest(_messages(disk, stream, it['first_seq'], peers))}, {it['messages']} served"
            for stream, it in states.items()
        },
        lines=lines.hexdigest(),
        key_pages=[(each.subject, each.payload) for each in _records(disk, KEYS)],
    )


def keys_of(disk, chains):
    """The ids of the keys under which each chain's content was sealed."""
    keys = defaultdict(set)
    for message in _messages(disk, LOG, 1):
        if trailer := message.payload.partition(TRAILER_MARK)[2]:
            keys[message.subject].add(msgspec.msgpack.decode(trailer)[0])
    found = {chain: keys[f"attest.log.default.{chain.replace('/', '.')}".encode()] for chain in chains}
    assert all(found.values()), "an erased chain has no sealed commit"
    return found
