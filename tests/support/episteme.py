"""History files as episteme writes them, from its documented rules. It shares no code with the product."""

import hashlib
import json


def change(day, **fields):
    return {
        "type": "profile_axis_change",
        "axis_name": "risk_tolerance",
        "old_value": str(day - 1),
        "new_value": str(day),
        "reason": "Three releases went out cleanly.",
        "recorded_at": f"2026-04-{day:02}T09:00:00.104233+00:00",
        **fields,
    }


def policy_change(day, **fields):
    return {
        "type": "policy_change",
        "file_name": "workflow_policy",
        "section": "Release Gate",
        "old_content": "",
        "new_content": f"  {day} approvals.\n",
        "reason": "A migration went out unreviewed.",
        "recorded_at": f"2026-04-{day:02}T09:00:00+00:00",
        **fields,
    }


def verified(text):
    """The payloads of a file that passes episteme's checks, with lines split as episteme splits them."""
    entries, previous = [json.loads(line) for line in text.splitlines()], "sha256:GENESIS"
    for entry in entries:
        assert entry["prev_hash"] == previous
        previous = _hash(previous, entry["ts"], entry["payload"])
        assert entry["entry_hash"] == previous
    return [entry["payload"] for entry in entries]


def _hash(previous, ts, payload):
    canonical = json.dumps(payload, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return "sha256:" + hashlib.sha256("|".join((previous, ts, canonical)).encode()).hexdigest()


def history_lines(*payloads):
    lines, previous, ts = [], "sha256:GENESIS", "2026-05-01T00:00:00+00:00"
    for payload in payloads:
        digest = _hash(previous, ts, payload)
        entry = {"schema_version": "cp7-chained-v1", "ts": ts, "prev_hash": previous, "payload": payload}
        lines.append(json.dumps(entry | {"entry_hash": digest}, ensure_ascii=False) + "\n")
        previous = digest
    return lines


def history(*payloads):
    return "".join(history_lines(*payloads))
