"""Events with private fields, their erasure, and the search for what is left of them."""

import json

from tests.support.history import event


def private(sent, *fields):
    return sent | {"private": list(fields)}


def erased(*digests, reason="Request 114", chain="e1"):
    return event("attachment.erased", f"erasure/{chain}", {"digests": list(digests), "reason": reason})


def digests_in(lines):
    """Of the attachments of stored lines, in order."""
    notes = (json.loads(line)["data"]["$ledger"] for line in lines)
    return [item["digest"] for each in notes for item in each.get("attachments", {}).values()]


def files_holding(folder, marker):
    found = []
    for path in folder.rglob("*"):
        try:
            if path.is_file() and marker.encode() in path.read_bytes():
                found.append(path.relative_to(folder))
        except FileNotFoundError:  # a draft of a service that is running
            continue
    return found
