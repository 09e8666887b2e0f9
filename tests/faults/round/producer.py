"""One producer's process. It writes a line to its journal for each acknowledgement and each refusal."""

import itertools
import json
import os
import random
import ssl
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

from attestream import Ledger
from tests.faults.checker.observed import digest_of
from tests.faults.round.story import story

TICK_S = 0.1
MAX_BATCH_EVENTS = 1000
IMPATIENT_S = (0.3, 3, 10)
"""A producer that gives up early sends again what is still under way, maybe to the other ledger."""


def numbered(event, number):
    return event | {"data": event["data"] | {"number": number}}


def journal_line(event, result):
    data = event["data"]
    return json.dumps([data["number"], event["subject"], event["type"], digest_of(data), result]) + "\n"


class OverHttp:
    def __init__(self, name, http, rng):
        self._name, self._http, self._rng = name, http, rng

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


def _gateway():
    url, token, authority = (os.environ[f"ATTESTREAM_{name}"] for name in ("URL", "TOKEN", "CA_FILE"))
    headers, trust = {"Authorization": f"Bearer {token}"}, ssl.create_default_context(cafile=authority)
    return httpx.Client(base_url=url, headers=headers, verify=trust, trust_env=False)


def produce(name, seed, rate, journal, enough):
    """Keep to a rate until a refusal, or until the file `enough` appears. An outage is not made up for."""
    moods = random.Random(f"{seed}{name}!")
    way = ThroughSdk(name) if name.startswith("sdk") else OverHttp(name, _gateway(), moods)
    events = map(numbered, story(name, random.Random(f"{seed}{name}")), itertools.count())
    last = time.monotonic()
    while not enough.exists():
        time.sleep(max(0, last + TICK_S - time.monotonic()))
        due, last = min(int((time.monotonic() - last) * rate) + 1, MAX_BATCH_EVENTS), time.monotonic()
        for each, result in way.deliver(list(itertools.islice(events, due))):
            journal.write(journal_line(each, result))
            if "error" in result:  # what follows may wait for ever for this event
                return
        journal.flush()


if __name__ == "__main__":
    name, seed, rate, path = sys.argv[1:]
    with Path(path).open("w") as file:
        produce(name, seed, float(rate), file, Path(path).with_name("enough"))
