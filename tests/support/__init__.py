"""What the tests share: a real broker, the whole system under `up`, and waiting on conditions."""

from pathlib import Path

from tests.support.waiting import async_wait_until, wait_until

__all__ = ["REPOSITORY", "async_wait_until", "wait_until"]

REPOSITORY = Path(__file__).resolve().parents[2]
