"""Getting checkpoints cosigned. Nothing that signs or appends ever waits for this.

Each namespace has one round at a time. The notary sends it to the witnesses that have a URL, and monitors
come for it.
"""

import asyncio
import logging
import sqlite3
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from math import inf
from time import monotonic, time, time_ns

from attestream.transport.link import Unreachable
from attestream_contracts.api.queries import LATEST, AddCosignature, GetCosigned, GetOffer, GetWitnesses
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.proof import merkle
from attestream_contracts.proof.checkpoint import WITNESS_KEY, Invalid, VerifierKey, read_key, split_note
from attestream_contracts.proof.cosignature import cosignatures_in, verify_cosignatures
from attestream_contracts.proof.policy import Policy, Witness, read_policy
from attestream_contracts.proof.witnessing import Cosigned, Offer, Witnesses, WitnessState
from attestream_contracts.times import format_time
from attestream_services.notary.notary import Notary
from attestream_services.notary.roster import Roster
from attestream_services.notary.rounds import Round, RoundFiles, Search
from attestream_services.notary.witness_client import NotCosigned, WitnessClient

log = logging.getLogger(__name__)

ROUND_S = 10.0
"""Between rounds while a log grows. A witness that leaves one unanswered for this long is away."""
IDLE_ROUND_S = 60.0
"""A log that does not grow is cosigned again, or a period that it spans would have no end."""
ASKED_ROUND_S = 0.5
"""While someone waits for a cosignature."""
TICK_S = 0.05
MAX_OPEN_ROUNDS = 16


@dataclass
class _Standing:
    """Of one witness in one namespace. Times are monotonic."""

    last: Round | None = None
    owes_since: float = inf
    problem: str | None = None
    failed_at: float = -inf
    asking: asyncio.Task[None] | None = None
    fetches_offers: bool = False
    """Then it is sent none, whatever its URL."""

    def is_awaited(self, forgiven_until: float = -inf) -> bool:
        if self.problem and self.failed_at >= forgiven_until:
            return False
        return 0 <= monotonic() - self.owes_since < ROUND_S


class _Namespace:
    def __init__(self, files: RoundFiles) -> None:
        self.files, self.offering = files, asyncio.Lock()
        self.rounds = deque[Round](maxlen=MAX_OPEN_ROUNDS)
        self.offered_at = -inf
        self.standings = defaultdict[VerifierKey, _Standing](_Standing)


class Witnessing:
    def __init__(self, notary: Notary) -> None:
        self._notary, self._folder = notary, notary.vault.folder / "cosigned"
        self._roster = Roster(notary.vault.folder / "witnesses.json")
        self._namespaces: dict[str, _Namespace] = {}
        self._clients: dict[str, WitnessClient] = {}
        self._asking: set[asyncio.Task[None]] = set()

    def has_witnesses(self, namespace: str) -> bool:
        return bool(self._roster.policy(namespace).witnesses)

    def _of(self, namespace: str) -> _Namespace:
        if namespace not in self._namespaces:
            self._namespaces[namespace] = _Namespace(RoundFiles(self._folder / namespace))
        return self._namespaces[namespace]

    async def run(self) -> None:
        try:
            while True:
                for namespace in sorted(self._notary.vault.namespaces | self._roster.monitors.keys()):
                    if self.has_witnesses(namespace):
                        with suppress(Refused, sqlite3.DatabaseError):  # the notary's status says why
                            await self._begin_round_if_due(namespace)
                await asyncio.sleep(ASKED_ROUND_S)
        finally:
            for task in self._asking:
                task.cancel()
            for client in self._clients.values():
                client.close()

    def set_policy(self, text: str) -> None:
        policy = _policy_of(text)
        if unreachable := [each.name for each in policy.witnesses if not each.url and not each.is_monitor]:
            message = f"the notary needs a URL for the witness {quoted(unreachable[0])}; add it after the key"
            raise Refused(Code.INVALID_REQUEST, message)
        try:
            self._roster.set(policy)
        except OSError as error:
            raise _cannot_write(error) from None
        for state in self._namespaces.values():
            state.offered_at = -inf
            state.standings.clear()

    def _is_due(self, namespace: str, *, asked: bool) -> bool:
        state = self._of(namespace)
        if (age := monotonic() - state.offered_at) >= IDLE_ROUND_S:
            return True
        if age < ROUND_S:  # two slow witnesses might never cosign the same round, were they not waited for
            return asked and age >= ASKED_ROUND_S and not self._awaited(namespace)
        return asked or self._notary.vault.signed(namespace).text != state.rounds[-1].text

    def _awaited(self, namespace: str, forgiven_until: float = -inf) -> bool:
        return any(each.is_awaited(forgiven_until) for each in self._of(namespace).standings.values())

    async def _begin_round_if_due(self, namespace: str, *, asked: bool = False) -> None:
        state = self._of(namespace)
        async with state.offering:
            if not self._is_due(namespace, asked=asked):
                return
            # The latest, since a cosignature also says that there was no later line at its time.
            with self._notary.feed.reading():
                checkpoint = await self._notary.covering(namespace, LATEST)
            state.rounds.append(Round(time_ns() // 1000, checkpoint.text))
            state.offered_at = monotonic()
            for witness in self._roster.policy(namespace).witnesses:
                standing = state.standings[witness.key]
                standing.owes_since = min(standing.owes_since, state.offered_at)
                if witness.url and not (standing.asking or standing.fetches_offers):
                    standing.asking = task = asyncio.create_task(self._ask(state, witness, witness.url))
                    self._asking.add(task)
                    task.add_done_callback(self._asking.discard)

    async def _ask(self, state: _Namespace, witness: Witness, url: str) -> None:
        """Until it has been asked for the newest round."""
        standing, asked = state.standings[witness.key], None
        client = self._clients[url] = self._clients.get(url) or WitnessClient(url)
        try:
            while asked is not state.rounds[-1]:
                asked = state.rounds[-1]
                try:
                    self._take(state, asked, witness.key, await self._send(client, asked, standing.last))
                except (NotCosigned, Invalid, Refused, sqlite3.DatabaseError) as fault:
                    if str(fault) != standing.problem:
                        log.warning("the witness %s does not cosign: %s", quoted(witness.name), fault)
                    standing.problem, standing.failed_at, standing.owes_since = str(fault), monotonic(), inf
        finally:
            standing.asking = None

    async def _send(self, client: WitnessClient, offered: Round, last: Round | None) -> str:
        checkpoint, notary = offered.checkpoint, self._notary

        def prove(old_size: int) -> list[bytes]:
            nodes = notary.tree(checkpoint).nodes
            return merkle.consistency_proof(nodes, old_size, checkpoint.size) if old_size else []

        held = last.checkpoint.size if last and last.checkpoint.origin == checkpoint.origin else 0
        return await client.add_checkpoint(notary.note(checkpoint), notary.vault.signer.key, held, prove)

    def _take(self, state: _Namespace, cosigned: Round, key: VerifierKey, lines: str) -> None:
        line, standing = _verified_line(cosigned, key, lines), state.standings[key]
        if not cosignatures_in(cosigned.signatures, [key]):
            cosigned.cosignatures.append(line)
            try:
                state.files.keep(cosigned)
            except OSError as error:
                log.error("%s", _cannot_write(error))
        standing.last, standing.problem = cosigned, None
        standing.owes_since = inf if cosigned is state.rounds[-1] else state.offered_at

    async def offer(self, namespace: str, query: GetOffer) -> Offer:
        await self._begin_round_if_due(namespace, asked=self._has_new_origin(namespace))
        offered = self._of(namespace).rounds[-1]
        return Offer(offered.id, self._notary.note(offered.checkpoint))

    def _has_new_origin(self, namespace: str) -> bool:
        rounds = self._of(namespace).rounds
        return bool(rounds) and rounds[-1].checkpoint.origin != self._notary.vault.signed(namespace).origin

    async def add_cosignature(self, namespace: str, query: AddCosignature) -> Cosigned:
        state = self._of(namespace)
        cosigned = next((each for each in state.rounds if each.id == query.offer), None)
        if cosigned is None:
            raise Refused(Code.NOT_FOUND, "that offer is no longer open; cosign the newest")
        try:
            key = read_key(query.key, WITNESS_KEY)
            _verified_line(cosigned, key, query.cosignature)
            self._roster.enrol(namespace, key)
        except Invalid as fault:
            raise Refused(Code.INVALID_REQUEST, f"the cosignature is not taken: {fault}") from None
        except OSError as error:
            raise _cannot_write(error) from None
        self._take(state, cosigned, key, query.cosignature)
        state.standings[key].fetches_offers = True
        return Cosigned(self._note(cosigned))

    def _note(self, cosigned: Round) -> str:
        """Signed anew, by today's key, and only if this log still extends it."""
        with self._notary.feed.reading():
            self._notary.tree(cosigned.checkpoint)
        return self._notary.note(cosigned.checkpoint) + "".join(cosigned.cosignatures)

    async def cosigned(self, namespace: str, query: GetCosigned) -> Cosigned:
        policy = _policy_of(query.policy) if query.policy else self._roster.policy(namespace)
        search = Search(query, policy, self._notary.vault.signed(namespace).origin)
        if not policy.witnesses:
            remedy = "see `attestream monitor` and `attestream witness set`"
            return Cosigned(None, f"nobody witnesses the namespace {namespace!r}; {remedy}")
        try:
            kept = await asyncio.to_thread(search.in_files, self._of(namespace).files)
        except OSError as error:
            raise Unreachable(f"the notary cannot read its cosignatures ({error.strerror})") from None
        if search.may_come_by(time() + query.wait) and self.has_witnesses(namespace):
            await self._wait(namespace, search, kept, query.wait)
        found = search.best(kept, self._of(namespace).rounds)
        faults = [] if found and search.is_met_by(found) else ["no such checkpoint has a quorum"]
        signers = {key for key, _ in cosignatures_in(found.signatures, policy.keys)} if found else set()
        for witness in () if query.before else policy.witnesses:
            if witness.key not in signers and (found or search.may_come_by(time())):
                why = self._of(namespace).standings.get(witness.key, _Standing()).problem
                faults.append(f"{quoted(witness.name)} has not cosigned" + (f": {why}" if why else ""))
        return Cosigned(self._note(found) if found else None, "; ".join(faults) or None)

    async def _wait(self, namespace: str, search: Search, kept: Round | None, wait_s: float) -> None:
        """Until the search is met and nobody who is there still owes a cosignature, or it cannot be met."""
        state, began = self._of(namespace), monotonic()
        while monotonic() - began < wait_s:
            found = search.best(kept, state.rounds)
            if found and search.is_met_by(found):
                if not (state.rounds and found is state.rounds[-1] and self._awaited(namespace)):
                    return
            elif state.offered_at < began or not search.could_be(state.rounds[-1]):
                await self._begin_round_if_due(namespace, asked=True)
            elif not self._awaited(namespace, forgiven_until=began):
                return
            await asyncio.sleep(TICK_S)

    def _states(self, namespace: str) -> list[WitnessState]:
        standings = self._of(namespace).standings
        return [_state_of(each, standings[each.key]) for each in self._roster.policy(namespace).witnesses]

    async def witnesses(self, namespace: str, query: GetWitnesses) -> Witnesses:
        origin = self._notary.vault.signed(namespace).origin
        policy = replace(self._roster.policy(namespace), logs=self._notary.vault.keys, origins=[origin])
        return Witnesses(origin, self._states(namespace), str(policy))


def _state_of(witness: Witness, standing: _Standing) -> WitnessState:
    size = dated = None
    if standing.last:
        (cosignature,) = cosignatures_in(standing.last.signatures, [witness.key])
        size, dated = (
            standing.last.checkpoint.size,
            format_time(datetime.fromtimestamp(cosignature.time, UTC)),
        )
    problem = standing.problem
    if not problem and monotonic() - standing.owes_since >= ROUND_S:
        problem = "it does not answer; check that it runs"
    return WitnessState(witness.name, str(witness.key), witness.url, witness.is_monitor, size, dated, problem)


def _verified_line(cosigned: Round, key: VerifierKey, lines: str) -> str:
    text, signatures = split_note(f"{cosigned.text}\n{lines}")
    for signature in signatures:
        if verify_cosignatures(text, [signature], [key]):
            return str(signature)
    raise Invalid(f"it cosigns with another key than {key}")


def _policy_of(text: str) -> Policy:
    try:
        return read_policy(text)
    except Invalid as fault:
        raise Refused(Code.INVALID_REQUEST, f"cannot use the policy: {fault}") from None


def _cannot_write(error: OSError) -> Refused:
    return Unreachable(f"the notary cannot keep what witnesses say ({error.strerror}); check its disk")
