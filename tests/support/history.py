"""A ledger in memory, made of the real rules, for tests that need entries and no broker."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from attestream.testing import MemoryLedger
from attestream_contracts.chains.records import read_record
from attestream_contracts.errors import Refused

_BEGINNING = datetime(2026, 5, 22, 10, tzinfo=UTC)


def event(type, subject, data=None, **envelope):
    return {"type": type, "subject": subject, "data": data or {}, **envelope}


def started(run, **data):
    return event("run.started", f"run/{run}", data)


def step(run, name="work", **data):
    return event("run.step", f"run/{run}", {"name": name, **data})


def stopped(run, reason="completed", **data):
    return event("run.stopped", f"run/{run}", {"reason": reason, **data})


def cancel_requested(run, **data):
    return event("run.cancel_requested", f"run/{run}", data)


def configured(**changes):
    return event("namespace.configured", "settings/namespace", {"changes": changes})


def axis_changed(profile="default", axis="risk_tolerance", new_value="3", **data):
    change = {"axis_name": axis, "new_value": new_value, "reason": "Three releases went out cleanly."}
    return event("profile.axis_changed", f"profile/{profile}", change | data)


def policy_changed(section="Gate", new_content="Two approvals.", profile="default", **data):
    change = {"file_name": "workflow_policy", "section": section, "new_content": new_content}
    return event(
        "profile.policy_changed",
        f"profile/{profile}",
        change | {"reason": "A migration went out unreviewed."} | data,
    )


def spawned_by(parent):
    return {"run": parent, "relation": "spawned"}


def _time_of(position):
    return f"{_BEGINNING + timedelta(seconds=position):%Y-%m-%dT%H:%M:%SZ}"


class History(MemoryLedger):
    """Each event becomes one commit, a second after the one before."""

    def __init__(self, *events, namespace="default"):
        super().__init__(namespace, _time_of)
        self.add(*events)

    def add(self, *events):
        """Append the events (dicts or JSON bytes), and return the last one's record."""
        record = None
        for sent in events:
            record = self.append(sent if isinstance(sent, bytes) else json.dumps(sent).encode())
        return record

    def refusal(self, sent):
        """Why the event is refused. Fails the test if it is accepted."""
        with pytest.raises(Refused) as caught:
            self.add(sent)
        return caught.value

    @property
    def lines(self):
        """Every stored line, without its newline."""
        return [commit.payload[:-1] for commit in self.commits]

    def read(self):
        """Every entry as a reader finds it, with its content."""
        return [read_record(commit.payload[:-1], commit.content) for commit in self.commits]

    @property
    def size(self):
        return sum(commit.size for commit in self.commits)
