"""The short round. FAULT_SEED picks its load and its faults."""

import os

import pytest

from tests.faults.checker import check
from tests.faults.round import run_round
from tests.faults.schedule import NODE_FAULTS, SDK_PRODUCERS, schedule
from tests.faults.system import SERVICES, System

SEED = int(os.environ.get("FAULT_SEED", "1"))


@pytest.mark.timeout(600)
def test_a_cluster_keeps_its_promises_through_faults(nats_server, tmp_path):
    print(f"FAULT_SEED={SEED}; the logs are in {tmp_path}")
    with System(nats_server, tmp_path) as system:
        seen = run_round(system, schedule(SEED, faults=10), seed=SEED, events=1000, rate=200)
    assert {name: findings[:5] for name, findings in check(seen).items()} == {}


def test_a_seed_gives_one_schedule_of_which_a_shorter_round_plays_the_beginning():
    assert schedule(7, 100)[:2] == schedule(7, 10) != schedule(8, 10)


@pytest.mark.parametrize("seed", range(3))
def test_a_hundred_faults_reach_every_service_and_harm_the_leader_in_every_way(seed):
    acts = schedule(seed, 100)
    assert sum(1 + len(act.members) for act in acts) == 100
    assert {fault.target for act in acts for fault in act.members} == {*SERVICES, *SDK_PRODUCERS}
    assert {act.node.kind for act in acts if act.node.target == "leader" and act.outlast} == {*NODE_FAULTS}
