"""One round: start the load, play the schedule all along it, and gather what the checker needs."""

import time
from collections import Counter
from contextlib import ExitStack
from typing import NamedTuple

from tests.faults.round import harms, upkeep
from tests.faults.round.load import Load
from tests.faults.round.observation import observe
from tests.faults.round.system import WHOLE_LOG_PATIENCE_S
from tests.faults.round.users import Approver, Eraser, Keeper, Reader

SHARE_BEFORE_UPGRADE = 0.1
"""Of the events. Faults begin after it, since the first release is known to fail some."""


class People(NamedTuple):
    reader: Reader
    eraser: Eraser
    approver: Approver
    keeper: Keeper


class Round:
    def __init__(self, system, *, seed, rate, witnessed=True, say=print):
        self._system, self._seed, self._rate, self._say = system, seed, rate, say
        self._is_witnessed, self._cosigners = witnessed, []
        self.faults, self.done = [], Counter()
        """What has been played so far, and what else was done meanwhile."""

    def run(self, acts, events, upgrade_to=None):
        """`upgrade_to` is today's nats-server, for a system that runs the first release."""
        system = self._system
        self._load = load = Load(system, self._seed, self._rate)
        with ExitStack() as at_work:
            reader = at_work.enter_context(Reader(system, self._seed))
            load.wait_for_progress()
            if upgrade_to:
                load.wait_for(events * SHARE_BEFORE_UPGRADE)
                self._note("upgrading")
                upkeep.upgrade(system, load, upgrade_to)
                self.done["upgrades"] += 1
            if self._is_witnessed:
                keys = system.start_witness(), system.start_monitor(has_format_1=bool(upgrade_to))
                self._cosigners, reader.has_cosigners = [key for key in keys if key], True
            others = [at_work.enter_context(each(system, self._seed)) for each in (Eraser, Approver, Keeper)]
            self.people = People(reader, *others)
            self._play(acts, events)
            self._finish()
        self._note("reading the log and rebuilding")
        return self.observe()

    def _play(self, acts, events):
        first = sum(self._load.answered())
        for number, act in enumerate(acts):
            self._load.wait_for(first + (events - first) * (number + 0.5) / len(acts))
            if self._load.is_refused():
                return
            self._note(f"act {number + 1}: {act}")
            self.faults += harms.play(self._system, self._load, act)
            if act.rotation:
                upkeep.ROTATE[act.rotation](self._system)
                self._load.wait_for_progress()
                self.done[act.rotation] += 1
        self._load.wait_for(events)

    def _finish(self):
        for user in self.people:
            user.stop()
        self._load.finish()
        self._system.wait_until(lambda: all(user.has_finished for user in self.people), WHOLE_LOG_PATIENCE_S)
        _, eraser, approver, keeper = self.people
        self.done.update(erasures=eraser.turns, approvals=approver.turns, revocations=keeper.turns)
        self.done.update(signing_keys=keeper.rotations, events=sum(self._load.answered()))

    def observe(self):
        authids = self._load.authids | {name: it for user in self.people for name, it in user.authids.items()}
        filled = {fault.target for fault in self.faults if fault.kind == "full"}
        return observe(self._system, self.people, authids, self._cosigners, filled)

    def _note(self, news):
        self._say(f"{time.strftime('%H:%M:%S')} {sum(self._load.answered()):>9,} events; {news}")
