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


def history_lines(*payloads):
    lines, previous, ts = [], "sha256:GENESIS", "2026-05-01T00:00:00+00:00"
    for payload in payloads:
        canonical = json.dumps(payload, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        digest = "sha256:" + hashlib.sha256("|".join((previous, ts, canonical)).encode()).hexdigest()
        entry = {"schema_version": "cp7-chained-v1", "ts": ts, "prev_hash": previous, "payload": payload}
        lines.append(json.dumps(entry | {"entry_hash": digest}, ensure_ascii=False) + "\n")
        previous = digest
    return lines


def history(*payloads):
    return "".join(history_lines(*payloads))
