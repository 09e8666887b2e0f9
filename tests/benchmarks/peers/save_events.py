"""Runs among the peers: saves the events on standard input, with an aggregate for each run."""

import json
import sys
import time

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

SYNCHRONOUS_FULL = 2


class Run(Aggregate):
    def __init__(self, started):
        pass

    @event("Recorded")
    def record(self, recorded):
        pass


def aggregates(events):
    runs = {}
    for each in events:
        if each["subject"] in runs:
            runs[each["subject"]].record(each)
        else:
            runs[each["subject"]] = Run(each)
    return list(runs.values())


def main(database, size):
    application = Application(env={"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": database})
    events = json.load(sys.stdin)
    batches = [aggregates(events[at : at + size]) for at in range(0, len(events), size)]
    before = application.recorder.max_notification_id() or 0
    began = time.perf_counter()
    for runs in batches:
        application.save(*runs)
    seconds = time.perf_counter() - began
    with application.recorder.datastore.transaction(commit=False) as cursor:
        cursor.execute("PRAGMA synchronous")
        synced = cursor.fetchone()[0] >= SYNCHRONOUS_FULL
    stored = application.recorder.max_notification_id() - before
    json.dump({"seconds": seconds, "stored": stored, "synced": synced}, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
