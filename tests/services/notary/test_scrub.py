"""A start reads the log's end, and the rest is read again a stretch at a time."""

import time

import pytest

from attestream_contracts.api.queries import GetCheckpoint
from attestream_projections.notary import stretches
from attestream_services.notary import feed
from attestream_services.runtime.jetstream.log import Consumer
from attestream_services.runtime.jetstream.streams import LOG
from tests.support import async_wait_until

COMMITS = [("attest.log.big.run.r", b"%04d" % number * 250) for number in range(1, 101)]
"""Twenty stretches of five."""


@pytest.fixture
async def delivered(services, monkeypatch):
    """The notary has signed `COMMITS` and is down. Gives the positions that the broker sends from now on."""
    positions, commit = [], Consumer._commit

    async def same_stream(_):
        return "as after an edit of the broker's files"

    def counted(*args):
        positions.append((found := commit(*args))[0].position)
        return found

    monkeypatch.setattr(stretches, "STRETCH_BYTES", 5000)
    monkeypatch.setattr(feed, "SCRUB_PAUSE_S", 0.001)
    monkeypatch.setattr(feed, "stream_identity", same_stream)
    await services.start("ledger", "notary")
    await fill(services, COMMITS)
    await services.client.ask("big", GetCheckpoint(after="latest"))
    await until_idle(monkeypatch)
    await services.stop()
    monkeypatch.setattr(Consumer, "_commit", counted)
    return positions


async def fill(services, commits):
    for commit in commits:
        await services.nats.jetstream().publish(*commit)


async def until_idle(monkeypatch):
    answers, due_stretch = [], stretches.due_stretch

    def noted(*args):
        answers.append(due_stretch(*args))
        return answers[-1]

    monkeypatch.setattr(stretches, "due_stretch", noted)
    await async_wait_until(lambda: None in answers)


def an_hour_passes(monkeypatch):
    monkeypatch.setattr(feed, "time", lambda: time.time() + feed.SCRUB_AGE_S)


async def test_a_start_reads_the_last_two_stretches_and_what_is_new(services, delivered, monkeypatch):
    await fill(services, COMMITS[:3])
    await services.start("notary")
    await until_idle(monkeypatch)
    assert {101, 102, 103} <= set(delivered)
    assert (min(delivered) > 90, len(delivered) <= 13) == (True, True)


async def test_the_scrub_reads_each_commit_once_and_goes_on_after_a_restart(services, delivered, monkeypatch):
    note_read = stretches.note_read

    def halt_halfway(db, stretch, now):
        note_read(db, stretch, now)
        if stretch.until == 50:
            monkeypatch.setattr(feed, "SCRUB_PAUSE_S", 3600)

    monkeypatch.setattr(stretches, "note_read", halt_halfway)
    an_hour_passes(monkeypatch)
    await services.start("notary")
    await async_wait_until(lambda: feed.SCRUB_PAUSE_S == 3600)
    await services.stop()
    monkeypatch.setattr(feed, "SCRUB_PAUSE_S", 0.001)
    await services.start("notary")
    await until_idle(monkeypatch)
    assert [position for position in delivered if position <= 90] == list(range(1, 91))


async def test_an_edit_far_from_the_end_is_found_when_its_stretch_is_due(
    services, delivered, monkeypatch, caplog
):
    jetstream = services.nats.jetstream()
    config = (await jetstream.stream_info(LOG)).config
    await jetstream.delete_stream(LOG)
    await jetstream.add_stream(config)
    await fill(services, [(subject, payload.replace(b"0033", b"0000")) for subject, payload in COMMITS])
    await services.start("notary")
    an_hour_passes(monkeypatch)
    await async_wait_until(lambda: "the log was rewritten" in caplog.text)
