"""The verdict on a round. It imports nothing of the product: each rule is written again from its standard."""

from tests.faults.checker.erasure import stays_erased
from tests.faults.checker.events import approved_once, in_order, no_fork, stored_once
from tests.faults.checker.observed import read_entries
from tests.faults.checker.proofs import checkpoints_extend, cosigned
from tests.faults.checker.stores import one_log, projections_rebuild


def reads_are_true(seen, _):
    return seen.wrong_answers


def no_false_alarm(seen, _):
    return seen.alarms


CHECKS = (
    stored_once,
    in_order,
    no_fork,
    approved_once,
    stays_erased,
    one_log,
    projections_rebuild,
    checkpoints_extend,
    cosigned,
    reads_are_true,
    no_false_alarm,
)


def check(seen):
    """The findings of each check that fails, by its name."""
    entries = read_entries(seen)
    return {each.__name__: findings for each in CHECKS if (findings := list(each(seen, entries)))}
