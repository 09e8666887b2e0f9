"""One producer's process. It writes a line to its journal for each acknowledgement and each refusal."""

import itertools
import json
import random
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

from attestream import Ledger
from tests.faults.checker import digest_of
from tests.support import claims
from tests.support.history import axis_changed, event, spawned_by, started, step, stopped

TICK_S = 0.1
MAX_BATCH_EVENTS = 1000
IMPATIENT_S = (0.3, 3, 10)
"""A producer that gives up early sends again what is still under way, maybe to the other ledger."""
LARGE_BYTES = 700_000
"""More than a message: it travels as an upload, and is stored in two chunks."""


def story(name, rng):
    """Events for ever: trees of runs, attachments, and chains that all producers write to at once."""
    parent = None
    for number in itertools.count():
        run = f"{name}-{number}"
        yield started(
            run, profile="shared", parent=parent, **({} if number % 4 else {"export": {"folder": "f"}})
        )
        yield step(run, output=f"private {run}") | {"private": [] if number % 4 else ["output"]}
        if number % 100 == 1:
            yield step(run, output="large " * (LARGE_BYTES // 6))
        for _ in range(rng.randint(5, 800 if number > 3 else 20)):
            yield step(run, output=rng.randrange(10**6))
            if rng.random() < 0.05:
                yield event("x.tick", "run/shared")
        yield axis_changed("shared", new_value=run)
        yield from (claims.opened(run), claims.observed(run, about=[run]), claims.resolved(run, run))
        yield claims.proposed(run, claims.output(claims.insert(run)))
        yield stopped(run, rng.choice(["completed", "error"]), summary=run)
        parent = rng.choice([None, {"run": run}, spawned_by(run)])


class OverHttp:
    def __init__(self, name, url, rng):
        self._name, self._rng = name, rng
        self._http = httpx.Client(base_url=url, trust_env=False, verify=False)

    def deliver(self, batch):
        """Give each event with its receipt or its refusal, once it has one."""
        batch = [each | {"source": self._name, "id": str(each["data"]["number"])} for each in batch]
        while batch:
            answered, batch = list(zip(batch, self._post(batch), strict=True)), []
            for each, result in answered:
                if result is None or result.get("error", {}).get("retryable"):
                    batch.append(each)
                else:
                    yield each, result
            time.sleep(TICK_S if batch else 0)

    def _post(self, batch):
        with suppress(httpx.TransportError):
            patience = self._rng.choice(IMPATIENT_S)
            answer = self._http.post("/api/v1/default/events", json=batch, timeout=patience).json()
            return answer.get("results") or [{"error": answer}] * len(batch)
        return [None] * len(batch)


class ThroughSdk:
    """The SDK shows no receipts. Its acknowledgement is a flush that leaves nothing unsent or refused."""

    def __init__(self, name):
        self._ledger = Ledger(source=name, handle_sigterm=False)

    def deliver(self, batch):
        for each in batch:
            self._ledger.emit(each["type"], each["subject"], each["data"], private=each.get("private", ()))
        while True:
            self._ledger.flush(timeout=1)
            if (after := self._ledger.stats).refused or after.dropped or not after.unsent:
                break
        lost = after.refused or after.dropped
        return [(each, {"error": f"its batch ended with {after}"} if lost else {}) for each in batch]


def produce(name, seed, rate, url, journal, enough):
    """Keep to a rate, catching up after outages, until a refusal or until the file `enough` appears."""
    way = ThroughSdk(name) if name.startswith("sdk") else OverHttp(name, url, random.Random(f"{seed}{name}!"))
    events = (
        each | {"data": each["data"] | {"number": number}}
        for number, each in enumerate(story(name, random.Random(f"{seed}{name}")))
    )
    began, sent = time.monotonic(), 0
    while not enough.exists():
        due = min(int((time.monotonic() - began) * rate) + 1 - sent, MAX_BATCH_EVENTS)
        for each, result in way.deliver(list(itertools.islice(events, due))):
            data = each["data"]
            line = [data["number"], each["subject"], each["type"], digest_of(data), result]
            journal.write(json.dumps(line) + "\n")
            if "error" in result:  # what follows may wait for ever for this event
                return
        journal.flush()
        sent += due
        time.sleep(TICK_S if due < MAX_BATCH_EVENTS else 0)


if __name__ == "__main__":
    name, seed, rate, url, path = sys.argv[1:]
    with Path(path).open("w") as file:
        produce(name, seed, float(rate), url, file, Path(path).with_name("enough"))
