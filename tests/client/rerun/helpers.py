"""What the tests of reruns share, other than fixtures."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from attestream import Diverged


@contextmanager
def diverges(cause, step, match=None):
    with pytest.raises(Diverged, match=match) as raised:
        yield
    assert (raised.value.cause, raised.value.step) == (cause, step), raised.value


def in_pool(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [each.result() for each in [pool.submit(contextvars.copy_context().run, job) for job in jobs]]
