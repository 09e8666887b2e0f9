"""The short round, its schedule and its totals. FAULT_SEED picks its load and its faults."""

import os
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.faults.checker import check
from tests.faults.round.play import Round
from tests.faults.round.schedule import HARMS, KINDS, schedule
from tests.faults.round.system import Release, System
from tests.faults.round.totals import add_up, line_of

SEED = int(os.environ.get("FAULT_SEED", "1"))


@pytest.mark.timeout(600)
def test_a_cluster_keeps_its_promises_through_faults(nats_server, tmp_path):
    print(f"FAULT_SEED={SEED}; the logs are in {tmp_path}")
    with System(Release(nats_server), tmp_path) as system:
        seen = Round(system, seed=SEED, rate=200).run(schedule(SEED, faults=10), events=1000)
        assert {name: findings[:5] for name, findings in check(seen).items()} == {}


def test_a_seed_gives_one_schedule_of_which_a_shorter_round_plays_the_beginning():
    assert schedule(7, 100)[:2] == schedule(7, 10) != schedule(8, 10)


@pytest.mark.parametrize("seed", range(3))
def test_a_hundred_faults_reach_every_member_and_harm_the_leader_in_every_way(seed):
    acts = schedule(seed, 100)
    assert sum(1 + len(act.members) for act in acts) == 100
    assert {fault.target for act in acts for fault in act.members} == {*HARMS}
    assert {act.node.kind for act in acts if act.node.target == "leader"} == {*KINDS}
    assert {act.rotation for act in acts} == {None, "nats_keys", "certificates"}


def test_only_parts_that_passed_add_up_and_a_failure_is_never_hidden():
    def line(seed, verdict):
        played = SimpleNamespace(faults=schedule(seed, 5)[0].members, done=Counter(events=1000))
        return line_of(played, seed=seed, commit="abc", seconds=1.2, verdict=verdict)

    sound = [line(1, "PASSED"), line(2, "PASSED"), "a note", line(2, "PASSED")]
    total, passed = add_up(sound)
    assert passed
    assert {"passed=2", "failed=0", "faults=8", "events=2000", "seconds=2"} <= set(total.split())
    assert add_up([line(1, "FAILED"), *sound]) == (total.replace("failed=0", "failed=1"), False)
    assert not add_up([])[1]
