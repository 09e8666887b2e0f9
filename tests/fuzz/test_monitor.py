"""No producer can make a monitor accuse an honest ledger."""

import sqlite3
from contextlib import closing

from attestream_services.monitor.checks import SCHEMA, LogChecker
from tests.fuzz.mutating import rounds
from tests.fuzz.test_folds import history_of
from tests.support.forging import root_of


def test_all_that_the_ledger_accepts_passes_a_monitors_checks_in_any_pages():
    for random, naming in rounds(0.05):
        with naming, closing(sqlite3.connect(":memory:")) as db:
            db.executescript(SCHEMA)
            lines = history_of(random).lines
            cut = random.randrange(1, len(lines))
            for page in (lines[:cut], lines[cut:]):
                checker = LogChecker(db, "attestream/aa/default/1")
                checker.add(page)
                checker.check()
            assert checker.tree.root() == root_of(lines)
