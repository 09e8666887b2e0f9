"""The producers' processes, and how far they have got."""

from functools import partial

from tests.faults.round.system import TENANT

PRODUCERS = ("sdk-nats", "sdk-http", "http-0", "http-1")
STALL_S = 300
"""A ledger that has just started waits for the notary, which may be reading the whole log again."""


class Load:
    def __init__(self, system, seed, rate):
        self._system, self._counted, self.authids = system, dict.fromkeys(PRODUCERS, (0, 0)), {}
        for name in PRODUCERS:
            self._journal(name).touch()
            command = ("tests.faults.round.producer", name, seed, rate / len(PRODUCERS), self._journal(name))
            if name == "sdk-nats":
                self.authids[name] = TENANT
                system.add_on_nats(name, f"tenants/{TENANT}.nk", *command).start()
            else:
                self.authids[name] = (token := system.new_token("producer"))["id"]
                system.add_on_http(name, token["token"], *command).start()

    def _journal(self, name):
        return self._system.folder / f"{name}.journal"

    def answered(self):
        """How many events of each producer have had their answer."""
        for name, (offset, lines) in self._counted.items():
            with self._journal(name).open("rb") as journal:
                journal.seek(offset)
                news = journal.read()
            self._counted[name] = (offset + len(news), lines + news.count(b"\n"))
        return [lines for _, lines in self._counted.values()]

    def wait_for_progress(self):
        """Of every producer, and twice, since the first answers may be from before the call."""
        for _ in range(2):
            self._system.wait_until(partial(self._all_beyond, self.answered()), STALL_S)

    def _all_beyond(self, counts):
        return self.is_refused() or all(now > then for now, then in zip(self.answered(), counts, strict=True))

    def is_refused(self):
        """A producer ends by itself only then. The round has failed, and need not wait for the others."""
        return any(self._system.members[name].exit_code == 0 for name in PRODUCERS)

    def wait_for(self, events):
        while sum(self.answered()) < events and not self.is_refused():
            self.wait_for_progress()

    def finish(self):
        (self._system.folder / "enough").touch()
        self._system.wait_until(lambda: all(self._system.members[name].exit_code == 0 for name in PRODUCERS))
