"""The notary's word on what an evidence file or a bundle must hold, and the claim that puts it on record."""

import asyncio
from hashlib import sha256

from attestream.transport.client import Client
from attestream.transport.link import Unreachable, as_exception
from attestream_contracts.api import queries
from attestream_contracts.api.access import NOTARY
from attestream_contracts.api.wire import Rejection
from attestream_contracts.claims.events import CLAIMED, Claimed, Query, RunQuery
from attestream_contracts.claims.rules import RULE, Answer, chain_of_run
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.proof import evidence
from attestream_contracts.proof.checkpoint import Checkpoint, Invalid, open_checkpoint
from attestream_contracts.proof.completeness import as_of
from attestream_projections.notary import NotaryProjection
from attestream_services.notary.notary import Notary

MAX_BUNDLE_CHAINS = 250_000


class Manifests:
    def __init__(self, notary: Notary, trees: NotaryProjection, client: Client) -> None:
        self._notary, self._trees, self._client = notary, trees, client
        self._answering = asyncio.Lock()
        """An answer takes memory for each of its runs, so they are worked out in turn."""

    async def of_run(self, namespace: str, query: queries.GetManifest) -> evidence.Attested:
        # The lineage is read second, so it knows every run that the checkpoint covers.
        checkpoint = await self._as_of(namespace, query)
        run = (await self._client.ask(namespace, queries.GetRun(run=query.run, after=queries.LATEST))).id
        asked = RunQuery(run, query.tree)
        found = await self._answer(asked, checkpoint)
        if chain_of_run(run) not in found.chains:
            raise Refused(Code.NOT_FOUND, f"the signed log of {namespace!r} has no run {quoted(query.run)}")
        kin = [run]
        if query.tree:
            kin = evidence.kin(await self._client.ask(namespace, queries.GetLineage(run=run)), run)
        runs = {each: subject for each in kin if (subject := chain_of_run(each)) in found.chains}
        unlisted = sorted(found.chains.keys() - runs.values())  # as on a cycle, which the lineage cuts
        runs |= {subject.removeprefix("run/").replace("otel/", "otel-", 1): subject for subject in unlisted}
        manifest = evidence.Manifest(checkpoint.text, run, query.tree, runs, found.chains)
        claim = Claimed(RULE, asked, as_of(checkpoint), found.digest)
        return evidence.Attested(*await self._attest(checkpoint, manifest.text, claim, query))

    async def of_bundle(self, namespace: str, query: queries.GetBundleManifest) -> evidence.Selected:
        checkpoint = await self._as_of(namespace, query)
        if not self._notary.tree(checkpoint).is_readable():
            message = "the log has entries of a newer format, whose labels cannot be read; upgrade the notary"
            raise Unreachable(message)
        found = await self._answer(query.of, checkpoint)
        if len(found.chains) > MAX_BUNDLE_CHAINS:
            message = f"a bundle is limited to {MAX_BUNDLE_CHAINS:,} chains; ask for shorter periods"
            raise Refused(Code.TOO_LARGE, message)
        claim = Claimed(RULE, query.of, as_of(checkpoint), found.digest)
        attested = await self._attest(checkpoint, evidence.bundle_manifest(claim), claim, query)
        return evidence.Selected(*attested, found.chains, found.parts)

    async def _as_of(self, namespace: str, query: queries.Attesting[object]) -> Checkpoint:
        newest = await self._notary.covering(namespace, query.after or queries.LATEST)
        if query.checkpoint is None:
            return newest
        try:
            # Only one that was issued, or any reader could have a run's end cut off under the notary's key.
            checkpoint, _ = open_checkpoint(query.checkpoint, self._notary.vault.keys)
            if checkpoint.origin != newest.origin:
                raise Invalid(f"it is not of {newest.origin}")
        except Invalid as fault:
            raise Refused(Code.INVALID_REQUEST, f"cannot use the checkpoint: {fault}") from None
        return checkpoint

    async def _answer(self, query: Query, checkpoint: Checkpoint) -> Answer:
        async with self._answering:
            found = await asyncio.to_thread(self._trees.answer, query, checkpoint)
        if found is None:
            raise Refused(Code.BEHIND, "the notary is reading the log again from its start; try again")
        return found

    async def _attest(
        self, checkpoint: Checkpoint, manifest: str, claim: Claimed, query: queries.Attesting[object]
    ) -> tuple[str, str, str | None, int]:
        notes = self._notary.note(checkpoint), self._notary.vault.signer.sign(manifest)
        return (*notes, *await self._record(checkpoint, claim)) if query.checkpoint else (*notes, None, 0)

    async def _record(self, checkpoint: Checkpoint, claim: Claimed) -> tuple[str, int]:
        namespace = checkpoint.namespace
        if not self._notary.tree(checkpoint).is_readable():  # a monitor that can read them may disagree
            raise Unreachable("the log has entries of a newer format; upgrade the notary")
        name = sha256(encode(claim)).hexdigest()[:32]  # so a claim that is made again is stored once
        event = {"type": CLAIMED, "subject": f"claim/{name}", "source": NOTARY.authid, "id": name}
        (result,) = await self._client.append(namespace, encode(event | {"data": claim}), NOTARY)
        if isinstance(result, Rejection):
            raise as_exception(result.error)
        return event["subject"], (await self._notary.covering(namespace, queries.LATEST)).size
