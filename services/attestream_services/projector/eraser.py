"""Making the keys and the object store agree with the log. Every step can be interrupted and taken again."""

import logging
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from operator import itemgetter

from more_itertools import map_reduce
from msgspec.structs import replace

from attestream.transport.client import Client
from attestream.transport.link import Link
from attestream_contracts.api.access import ATTACHMENTS
from attestream_contracts.api.queries import LATEST, GetExpiring, GetPurge
from attestream_contracts.api.wire import Rejection, Status
from attestream_contracts.errors import quoted
from attestream_contracts.log.erasure import ContentErased
from attestream_contracts.log.kind import Event
from attestream_contracts.log.subjects import chain_name, content_subject
from attestream_contracts.namespaces.erasure import Expiring, Purge, attachment_erasures, erasure_event
from attestream_projections import attachments as index
from attestream_projections.store import Store
from attestream_services.projector.renewer import Renewer
from attestream_services.runtime.feed import Feed
from attestream_services.runtime.instances import ask_every_instance
from attestream_services.runtime.jetstream.api import call, is_replicated
from attestream_services.runtime.jetstream.blobs import ORPHAN_AGE_S, Blobs
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.jetstream.streams import CONTENT, KEYS
from attestream_services.runtime.sealed.keys import Keys
from attestream_services.runtime.service import Job

log = logging.getLogger(__name__)

NAME = ATTACHMENTS.authid
TICK_S = 0.1
SWEEP_PAUSE_S = 30.0
RENEWAL_TICK_S = 2.0
FURTHER_INSTANCES_S = 0.5
MAX_SWEPT_OBJECTS = 500
RETRY_WAIT = timedelta(seconds=1)
REFUSED_WAIT = timedelta(minutes=10)


def _erasures_by_age(due: index.Due, now: datetime) -> Iterator[tuple[str, Event]]:
    """Each with the chain that it concerns. The ids follow from the log, so instances agree on them."""
    reason = f"older than the namespace's erase_after_days of {due.days:g}"
    for subject, through in due.chains:
        yield subject, erasure_event(subject, ContentErased(reason, NAME, through), f"age-{through}", NAME)
    record = f"erasure/age-{now:%Y-%m-%d}"
    for subject, digests in map_reduce(due.attachments, itemgetter(0), itemgetter(1)).items():
        (event,) = attachment_erasures(record, digests, by=NAME, reason=reason, source=NAME)
        yield subject, replace(event, id=digests[0])


class Eraser:
    def __init__(
        self,
        link: Link,
        store: Store,
        feed: Feed,
        keys: Keys,
        client: Client,
        keepers: Callable[[str], list[str]],
    ) -> None:
        """`keepers` names the projectors that keep content of a kind of chain."""
        self._link, self._blobs, self._keys = link, Blobs(link), keys
        self._store, self._feed, self._client, self._keepers = store, feed, client, keepers
        self._renewer = Renewer(link)

    def jobs(self) -> list[Job]:
        return [
            partial(self._feed.repeat, "destroying the keys of erased content", self._destroy, TICK_S),
            partial(self._feed.repeat, "renewing the files of keys", self._renewer.step, RENEWAL_TICK_S),
            partial(self._feed.repeat, "removing erased attachments", self._finish, TICK_S),
            partial(self._feed.repeat, "erasing by age", self._expire, TICK_S),
            partial(self._feed.repeat, "looking for orphaned attachments", self._sweep, SWEEP_PAUSE_S),
        ]

    async def purge(self, namespace: str, query: GetPurge) -> Purge:
        await self._feed.wait_for(query.after)
        with self._feed.reading():
            unfinished = index.count_unfinished(self._store.db, namespace, query.subjects)
            position = index.last_erasure(self._store.db, namespace, query.subjects)
        kinds = {subject.partition("/")[0] for subject in query.subjects if position}
        names = sorted({name for kind in kinds for name in self._keepers(kind)})
        waiting_for = await self._behind(names, position, 0)
        if names and not (waiting_for or unfinished):  # only the last look needs to hear from all
            waiting_for = await self._behind(names, position, FURTHER_INSTANCES_S)
        return Purge(unfinished, waiting_for, await is_replicated(self._link, KEYS))

    async def expiring(self, namespace: str, query: GetExpiring) -> Expiring:
        await self._feed.wait_for(query.after)
        with self._feed.reading():
            return index.expiring(self._store.db, namespace, datetime.now(UTC) - timedelta(days=query.days))

    async def _behind(self, projectors: list[str], position: int, further_s: float) -> list[str]:
        """Those that are away, or have an instance whose files may hold what was erased at `position`."""
        if not projectors:
            return []
        answers = await ask_every_instance(self._link, projectors, "purged", Status, further_s)
        reached = {name: [(each and each.purged) or 0 for each in answers[name]] for name in projectors}
        return [name for name in projectors if min(reached[name], default=0) < position]

    async def _destroy(self) -> bool:
        doomed = index.doomed_keys(self._store.db)
        await self._keys.destroy(each.key for each in doomed)
        for each in doomed:
            if each.last_apart:
                await self._free(each)
        index.note_destroyed(self._store.db, doomed)
        return bool(doomed)

    async def _free(self, doomed: index.Doomed) -> None:
        """The log says where content lies: a restore numbers it anew, and the index may be from before."""
        subject = chain_name(doomed.namespace, doomed.subject).log_subject
        position, takes_its_own = doomed.last_apart, True
        if doomed.first_kept and doomed.first_kept < position:
            position, takes_its_own = doomed.first_kept, False
        commit = await Log(self._link).at(position)
        if commit and commit.subject == subject and (trailer := commit.read_trailer()) and trailer.apart:
            before = trailer.apart + takes_its_own
            if before > 1:  # the broker takes 1 for no limit at all
                await call(
                    self._link, f"STREAM.PURGE.{CONTENT}", {"filter": content_subject(subject), "seq": before}
                )

    async def _finish(self) -> bool:
        waiting = index.unfinished(self._store.db)
        for namespace, digest in waiting:
            await self._blobs.remove(namespace, digest)
            index.note_removed(self._store.db, namespace, digest)
        return bool(waiting)

    async def _expire(self) -> None:
        if not index.due(self._store.db, datetime.now(UTC)):
            return
        await self._feed.wait_for(LATEST)  # an index that is behind may know an age that no longer holds
        now = datetime.now(UTC)
        for due in index.due(self._store.db, now):
            subjects, events = zip(*_erasures_by_age(due, now), strict=True)
            results = [each async for each in self._client.append_events(due.namespace, events, ATTACHMENTS)]
            for subject, result in zip(subjects, results, strict=True):
                if isinstance(result, Rejection):  # as for a hold. It must not hold up the others
                    wait = (
                        RETRY_WAIT if result.error.retryable else min(REFUSED_WAIT, timedelta(days=due.days))
                    )
                    index.note_postponed(self._store.db, due.namespace, subject, now + wait)
                    log.info(
                        "namespace %s: %s is not erased by age: %s",
                        due.namespace,
                        quoted(subject),
                        result.error.message,
                    )

    async def _sweep(self) -> bool:
        """Remove objects that no entry keeps, such as those of a ledger that died before its commit."""
        settled = datetime.now(UTC) - timedelta(seconds=ORPHAN_AGE_S)
        stream, end = await self._blobs.extent()
        if (swept := index.swept(self._store.db, stream)) > end:  # it has lost its end, and reuses sequences
            index.note_swept(self._store.db, stream, swept := 0)
        objects = await self._blobs.older_than(settled, swept, MAX_SWEPT_OBJECTS)
        if not objects:
            return False
        await self._feed.wait_for(LATEST)
        if self._store.cursor.left_out:  # a line that cannot be read may name any of them
            return False
        # Chosen with no pause after the wait, because a rebuild can empty the index at any pause.
        orphans = [each for each in objects if not index.is_kept(self._store.db, each.namespace, each.digest)]
        for orphan in orphans:
            await self._blobs.remove(orphan.namespace, orphan.digest)
            log.info("namespace %s: removed %s, which no entry keeps", orphan.namespace, orphan.digest)
        index.note_swept(self._store.db, stream, objects[-1].position)
        return True
