"""Signing. In an epoch, a checkpoint is signed only if it extends the last, and served once it is on disk."""

import asyncio
import logging
import sqlite3
from contextlib import suppress
from functools import partial
from time import monotonic

from attestream.transport.client import Client
from attestream.transport.link import Unreachable, as_exception
from attestream_contracts.api.access import NOTARY
from attestream_contracts.api.queries import LATEST
from attestream_contracts.api.wire import Rejection, Status
from attestream_contracts.errors import Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.log.subjects import check_namespace
from attestream_contracts.namespaces.events import EpochStarted
from attestream_contracts.proof.checkpoint import Checkpoint, shortfall
from attestream_contracts.proof.evidence import Keys, NewEpoch, Signed
from attestream_contracts.proof.merkle import EMPTY_ROOT
from attestream_projections.notary import NotaryProjection
from attestream_projections.notary.tree import Tree, grown_since
from attestream_projections.store import Store
from attestream_services.notary.claim import Claim
from attestream_services.notary.feed import TreeFeed
from attestream_services.notary.vault import Ending, Vault
from attestream_services.runtime.feed import storage_refusal
from attestream_services.runtime.jetstream.api import NO_STREAM, BrokerError
from attestream_services.runtime.service import persist

log = logging.getLogger(__name__)

SIGN_INTERVAL_S = 0.5


class Notary:
    def __init__(
        self,
        vault: Vault,
        claim: Claim,
        trees: NotaryProjection,
        store: Store,
        feed: TreeFeed,
        client: Client,
    ) -> None:
        self.vault, self.feed, self._claim, self._client = vault, feed, claim, client
        self._trees, self._store = trees, store
        self._signing = asyncio.Lock()
        self._stopped: dict[str, str] = {}
        """The namespaces whose log does not extend their last checkpoint, and how."""
        self._size_at_stop: dict[str, int] = {}
        self._swept = (-1, 0)
        """The reading of the stream, and the position in it, up to which every tree has been judged."""
        self._disk_fault: str | None = None
        self._covered_at = monotonic()

    @property
    def checkpoint_age_s(self) -> float:
        """Since every tree was last seen to be signed whole. On a quiet ledger it stays low."""
        return monotonic() - self._covered_at

    @property
    def stopped(self) -> list[str]:
        return sorted(self._stopped)

    async def run(self) -> None:
        if self._claim.replaces:
            await persist(partial(self._record_replacement, set()))
        if self.vault.ending:
            await persist(partial(self._record_restore, self.vault.ending, set()))
        while True:
            with suppress(Refused, sqlite3.DatabaseError), self.feed.reading():  # `status` says why
                await self.feed.confirm()
                await self._sweep()
            await asyncio.sleep(SIGN_INTERVAL_S)

    async def _sweep(self) -> bool:
        """Sign each tree that has grown. False while the trees are still being read: those prove nothing."""
        async with self._signing:
            if not self.feed.caught_up or self._claim.replaces or self.vault.ending:
                return False
            swept, self._swept = self._swept, (-1, 0)  # whatever fails from here on is done again
            now = (self.feed.readings, self._store.cursor.position)
            if swept[0] == now[0]:
                namespaces = set(grown_since(self._store.db, swept[1]))
            else:
                namespaces = set(self.namespaces()) | self.vault.namespaces
                self._stopped.clear()  # another log may fall short in another way
            # All are judged before the first `await`, during which the store may be emptied.
            verdicts = [self._judge(namespace) for namespace in sorted(namespaces)]
            if not all(extends for _, extends in verdicts) and not await self.feed.has_read_all():
                return False
            for checkpoint, extends in verdicts:
                if extends:
                    self._stopped.pop(checkpoint.namespace, None)
                elif checkpoint.namespace not in self._stopped:
                    await self._name_loss(checkpoint)
            with suppress(Refused):  # the next sweep tries again
                await self._claim.tell(self._stopped)
            for checkpoint, extends in verdicts:
                if extends:
                    await self._sign(checkpoint)
            if not self._stopped and self.feed.readings == now[0]:
                self._trees.forget_former()
                self._covered_at = monotonic()
            self._swept = now
            return True

    def namespaces(self) -> list[str]:
        return grown_since(self._store.db, 0)

    async def unproven(self) -> list[str]:
        """The namespaces whose tree does not extend their checkpoint. It need not wait for the log's end."""
        await self.feed.confirm()
        db, signed = self._store.db, self.vault.signed
        found = [name for name in self.vault.namespaces if not Tree(db, name).extends(signed(name))]
        if found and (problem := (await self.feed.status()).problem):  # so its trees do not grow
            raise Unreachable(f"the notary cannot check the log: {problem}")
        return found

    def _judge(self, namespace: str) -> tuple[Checkpoint, bool]:
        tree, signed = Tree(self._store.db, namespace), self.vault.signed(namespace)
        return signed._replace(size=tree.size, root=tree.root()), tree.extends(signed)

    async def _sign(self, checkpoint: Checkpoint) -> None:
        if checkpoint != self.vault.signed(checkpoint.namespace):
            try:
                await asyncio.to_thread(self.vault.promise, checkpoint)
            except OSError as error:
                raise self._cannot_write(error) from None
        self._disk_fault = None
        self._stopped.pop(checkpoint.namespace, None)

    def _cannot_write(self, error: OSError) -> Refused:
        """Only the log has the file's name: it is that of a namespace, and any other may hear the refusal."""
        fault = f"the notary cannot keep what it signs ({error.strerror}); check its disk and rights"
        if fault != self._disk_fault:
            log.error("%s: %s", fault, error)
        self._disk_fault = fault
        return storage_refusal(error, fault)

    async def _name_loss_again(self, namespace: str) -> None:
        """A log that was still being put back lacked more than it does now. Asking reads the whole tree."""
        async with self._signing:
            if namespace in self._stopped and self.feed.caught_up:
                found, extends = self._judge(namespace)
                then = self._size_at_stop[namespace]
                if not extends and then < min(found.size, self.vault.signed(namespace).size):
                    await self._name_loss(found)

    async def _name_loss(self, found: Checkpoint) -> None:
        signed = self.vault.signed(found.namespace)
        self._size_at_stop[found.namespace] = found.size
        missing = await asyncio.to_thread(self._trees.missing, signed)
        lost = f" Lost or changed: {', '.join(missing)}." if missing else ""
        self._stopped[found.namespace] = problem = (
            f"the notary stopped signing the namespace {found.namespace!r} on finding that "
            f"{shortfall(signed, found.size)}.{lost} It takes no events meanwhile. "
            "Put the log back, or accept it as it is with "
            f"`attestream epoch --namespace {found.namespace} --reason TEXT`"
        )
        log.error("%s", problem)

    async def newest(self, namespace: str, after: str | None = LATEST) -> tuple[Checkpoint, str | None]:
        """The last checkpoint, and why it does not reach `after`, if it does not."""
        await self.feed.confirm()
        await self.feed.wait_for(after)
        try:
            if not await self._sweep():
                raise _reading_again()
        except Refused as refusal:  # a full disk takes nothing from a namespace that is signed to its end
            if refusal.code != Code.STORAGE_FULL or self._judge(namespace)[0] != self.vault.signed(namespace):
                raise
        if namespace in self._stopped:
            await self._name_loss_again(namespace)
        return self.last(namespace)

    def last(self, namespace: str) -> tuple[Checkpoint, str | None]:
        return self.vault.signed(namespace), self._stopped.get(namespace)

    async def covering(self, namespace: str, after: str | None) -> Checkpoint:
        checkpoint, problem = await self.newest(namespace, after)
        if problem:
            raise Refused(Code.LOG_DIVERGED, problem)
        return checkpoint

    def tree(self, checkpoint: Checkpoint) -> Tree:
        """A tree that extends the checkpoint. It is good only until the caller's next `await`."""
        tree = Tree(self._store.db, checkpoint.namespace)
        if not tree.extends(checkpoint):
            raise _reading_again()
        return tree

    def note(self, checkpoint: Checkpoint) -> str:
        return self.vault.signer.sign(checkpoint.text)

    def keys(self) -> Keys:
        return Keys([str(key) for key in self.vault.keys])

    async def rotate(self) -> Keys:
        async with self._signing:
            try:
                self.vault.rotate()
            except OSError as error:
                raise Unreachable(f"the key was not rotated ({error}); check the notary's disk") from None
        log.info("the notary now signs with %s", self.vault.signer.key)
        return self.keys()

    async def begin_epoch(self, request: NewEpoch) -> Signed:
        namespace = check_namespace(request.namespace)
        if not request.reason.strip():
            raise Refused(Code.BLANK_VALUE, "a new epoch needs a reason; say what happened to the log")
        await self.newest(namespace)
        position = await self._record_epoch(namespace, request.reason, request.by)
        return Signed(self.note(await self.covering(namespace, position)))

    async def _record_epoch(self, namespace: str, reason: str, by: str | None) -> str:
        """Recorded first, so that no epoch begins unrecorded and its every checkpoint covers the record."""
        async with self._signing:
            last = self.vault.signed(namespace)
            epoch, problem = last.epoch + 1, self._stopped.get(namespace)
            data = EpochStarted(epoch, reason, self.note(last), by, problem)
            # A chain of its own: an older one may be among what was lost, and take no more entries.
            event = {"type": "notary.epoch_started", "subject": f"epoch/{epoch}", "source": "notary"}
            (result,) = await self._client.append(namespace, encode(event | {"data": data}), NOTARY)
            if isinstance(result, Rejection):
                raise as_exception(result.error)
            await self.feed.wait_for(result.position)
            await self._sign(last._replace(epoch=epoch, size=0, root=EMPTY_ROOT))
            self._swept = (-1, 0)
            return result.position

    async def _record_replacement(self, done: set[str]) -> None:
        reason = (
            f"The signing key of the ledger {self._claim.replaces} was declared lost. "
            f"The log is signed as it was found, by {self.vault.signer.key}."
        )
        await self._record_epochs(Ending(reason, None), done)
        log.warning("%s Give auditors that key.", reason)
        self._claim.replaces = None

    async def _record_restore(self, ending: Ending, done: set[str]) -> None:
        await self._record_epochs(ending, done)
        self.vault.forget_ending()

    async def _record_epochs(self, ending: Ending, done: set[str]) -> None:
        """Nothing else is signed before this has ended, and a notary that dies in it does it again."""
        await self.feed.wait_for(LATEST)
        for namespace in sorted((ending.namespaces or {*self.namespaces(), *self.vault.namespaces}) - done):
            found, extends = self._judge(namespace)
            if not extends:  # the entry then says what was lost
                await self._name_loss(found)
            await self._record_epoch(namespace, ending.reason, None)
            done.add(namespace)

    async def status(self) -> Status:
        try:
            with self.feed.reading():
                await self.feed.confirm()
                judged = await self._sweep()
            status = await self.feed.status()
        except Refused as refusal:
            gone = isinstance(refusal, BrokerError) and refusal.number == NO_STREAM
            return Status(False, self._all_lost() if gone and self.vault.namespaces else refusal.message)
        except sqlite3.DatabaseError as error:
            cause = f"the notary's store is damaged ({error}); run `attestream rebuild notary`"
            return Status(False, cause, needs_operator=True)
        stopped = judged and bool(self._stopped)
        problem = status.problem or ("; ".join(self._stopped.values()) if stopped else None)
        ready = judged and problem is None
        return Status(ready, problem, status.reached, status.target, needs_operator=stopped)

    def _all_lost(self) -> str:
        lines = sum(self.vault.signed(namespace).size for namespace in self.vault.namespaces)
        return f"the broker has no log, and so has lost the {lines:,} lines that were signed; restore it"


def _reading_again() -> Refused:
    return Refused(Code.BEHIND, "the notary is reading the log again from its start; try again")
