"""A ledger in memory, made of the real rules, for tests that need entries and no broker."""

import itertools
import json
from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from attestream_contracts.attachments import SALT_BYTES, attachment_of
from attestream_contracts.chain import Chain, Stamp, admit, evolve
from attestream_contracts.errors import Refused
from attestream_contracts.facts import gather_facts
from attestream_contracts.subjects import chain_name
from attestream_contracts.submission import read_submission
from attestream_contracts.wire import Commit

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


def spawned_by(parent):
    return {"run": parent, "relation": "spawned"}


class History:
    """Each event becomes one commit, a second after the one before."""

    def __init__(self, *events, namespace="default"):
        self.namespace = namespace
        self.chains = {}
        self.commits = []
        self._ids = itertools.count(1)
        self.add(*events)

    def add(self, *events):
        """Append the events (dicts or JSON bytes), and return the last one's record."""
        record = None
        for sent in events:
            record = self._append(sent if isinstance(sent, bytes) else json.dumps(sent).encode())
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

    def chain(self, subject):
        return self._load(chain_name(self.namespace, subject))

    def _load(self, name):
        return self.chains.get(name) or Chain(name)

    def _append(self, text):
        sent = read_submission(self.namespace, text, f"e{next(self._ids)}")
        chain, position = self._load(sent.chain), len(self.commits) + 1
        attachments = {name: attachment_of(bytes(SALT_BYTES), bytes(v)) for name, v in sent.detached.items()}
        clock = f"{_BEGINNING + timedelta(seconds=position):%Y-%m-%dT%H:%M:%SZ}"
        line, record = admit(chain, sent, attachments, self._facts(chain, sent), Stamp("anonymous", clock))
        self.chains[sent.chain] = msgspec.structs.replace(evolve(chain, record), position=position)
        self.commits.append(Commit(position, sent.chain.log_subject, line + b"\n"))
        return record

    def _facts(self, chain, sent):
        gathering = gather_facts(chain, sent)
        try:
            need = next(gathering)
            while True:
                need = gathering.send(self._load(need.name))
        except StopIteration as done:
            return done.value
