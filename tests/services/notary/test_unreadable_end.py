"""The broker counts a last commit that it cannot read, so no reader ever reaches its position."""

from contextlib import closing, suppress

import pytest

from attestream_contracts.errors import Refused
from tests.support import async_wait_until
from tests.support.broker import ProcessBroker
from tests.support.history import step


@pytest.fixture
def broker(nats_server, tmp_path):
    with closing(ProcessBroker(nats_server, tmp_path)) as server:
        server.start()
        yield server


async def test_the_loss_of_the_very_last_commit_is_named_before_any_other_is_written(scene, broker, tmp_path):
    await scene.services.record(step("r", "the last"))
    await scene.checkpoint()
    (block,) = tmp_path.glob("store/jetstream/*/streams/ATTEST/msgs/*.blk")
    broker.stop()
    block.write_bytes(block.read_bytes().replace(b"the last", b"a forged"))
    broker.start()

    async def stopped_signing():
        with suppress(Refused):
            status = await scene.status()
            return status.needs_operator and status.problem

    assert "entry 5 of 'run/r'" in await async_wait_until(stopped_signing)
