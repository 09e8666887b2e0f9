"""The log holds what was acknowledged: once, whole, in order, and on chains that never fork."""

import json
from collections import defaultdict


def stored_once(seen, entries):
    """Producers see every event through, so the log holds what was acknowledged and no more."""
    for source, journal in seen.journals.items():
        copies = defaultdict(list)
        for entry in entries:
            if entry.source == source:
                copies[entry.number].append(entry)
        for number, *sent, answer in map(json.loads, journal):
            if fault := _fault_of(seen, copies.pop(number, []), *sent, answer):
                yield f"event {number} of {source} {fault}"
        for number in copies:
            yield f"event {number} of {source} is stored, and was never acknowledged"


def _fault_of(seen, stored, subject, type, digest, answer):
    if "error" in answer:
        return f"was refused: {answer['error']}"
    if len(stored) != 1:
        return f"was acknowledged, and is stored {len(stored)} times"
    (entry,) = stored
    if (entry.subject, entry.type) != (subject, type) or (
        entry.digest != digest and subject not in seen.erased
    ):
        return "is stored with other content, or without its attachment"
    if answer and (answer["seq"], answer["hash"]) != (entry.seq, entry.hash.hex()):
        return "is not the entry that its receipt names"
    if entry.authid != seen.authids[entry.source]:
        return f"is stored as another's, {entry.authid}"
    return None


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
        seq, head = heads.get(entry.subject, (0, bytes(32)))
        if (entry.seq, entry.prev) != (seq + 1, head):
            yield f"entry {entry.seq} of {entry.subject} does not extend entry {seq}"
        heads[entry.subject] = entry.seq, entry.hash


def approved_once(_, entries):
    """A run that asks does so once. Two operators then race to decide, and two workers to make the call."""
    histories = {entry.subject: [] for entry in entries if entry.type == "run.approval_requested"}
    for entry in entries:
        if entry.subject in histories and entry.type in ("run.approval_decided", "run.step"):
            histories[entry.subject].append(entry.decision or "call")
    for subject, history in histories.items():
        if history not in (["approve", "call"], ["reject"]):
            yield f"the request of {subject} was followed by {history}"
