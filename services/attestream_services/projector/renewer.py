"""When the files of keys are renewed."""

import random
from time import monotonic

from attestream.transport.link import Link
from attestream_services.runtime.feed import MAX_PURGING_SHARE
from attestream_services.runtime.jetstream.api import is_replicated
from attestream_services.runtime.jetstream.streams import KEYS
from attestream_services.runtime.sealed.renewal import renew_files

MIN_PAUSE_S = 30.0
MAX_JITTER_S = 15.0
UNREPLICATED_PAUSE_S = 60.0
"""There is nothing to do, unless the stream is given replicas."""


class Renewer:
    def __init__(self, link: Link) -> None:
        self._link, self._due = link, 0.0

    async def step(self) -> None:
        """Renew the files, if they need it and the pause is over."""
        if (began := monotonic()) < self._due:
            return
        if await renew_files(self._link):
            self._due = (ended := monotonic()) + pause_after(ended - began)
        elif not await is_replicated(self._link, KEYS):
            self._due = began + UNREPLICATED_PAUSE_S


def pause_after(took_s: float) -> float:
    """A renewal copies every page, so it gets no more of the time than a store's purge.

    Instances that renew together end together. If they began together again, each would break the other's
    padding again, so part of the pause is random.
    """
    return max(MIN_PAUSE_S, took_s / MAX_PURGING_SHARE - took_s) + random.uniform(0, MAX_JITTER_S)
