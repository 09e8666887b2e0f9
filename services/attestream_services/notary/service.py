"""The notary's wiring."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

from prometheus_client.core import Metric

from attestream.transport.link import Link
from attestream.transport.settings import Settings
from attestream_contracts.api import queries
from attestream_contracts.api.wire import Unproven
from attestream_contracts.proof.evidence import Keys, NewEpoch, Signed
from attestream_contracts.proof.witnessing import NewPolicy
from attestream_projections.notary import NotaryProjection
from attestream_services.notary.claim import Claim
from attestream_services.notary.feed import TreeFeed
from attestream_services.notary.manifests import Manifests
from attestream_services.notary.notary import Notary
from attestream_services.notary.prover import Prover
from attestream_services.notary.vault import Vault
from attestream_services.notary.witnessing import Witnessing
from attestream_services.runtime.host import Host, HostClient, open_store
from attestream_services.runtime.jetstream.log import Log
from attestream_services.runtime.metrics import gauge
from attestream_services.runtime.service import Body, Service


async def serve(settings: Settings) -> None:
    await Host("notary", settings, open_notary).run()


@contextmanager
def open_notary(link: Link, settings: Settings) -> Iterator[list[Service]]:
    trees = NotaryProjection(settings.paths.projections)
    with open_store(trees, settings.paths.projections) as store:  # whose lock guards the vault too
        feed, vault, client = TreeFeed(link, store), Vault(settings.paths.notary), HostClient(link, settings)
        claim = Claim(link, vault, settings.lost_notary)
        notary = Notary(vault, claim, trees, store, feed, client)
        service = Service("notary", link, settings, notary.status, claim.make)
        feed.attach(service, notary.namespaces)
        service.work += [claim.keep, feed.scrub, notary.run]
        _route_witnessing(service, Witnessing(notary))
        _route(service, notary, Prover(notary, Log(link)), Manifests(notary, trees, client))
        yield [service]


def _route_witnessing(service: Service, witnessing: Witnessing) -> None:
    service.work.append(witnessing.run)
    service.on_query(queries.GetCosigned, witnessing.cosigned)
    service.on_query(queries.GetWitnesses, witnessing.witnesses)
    service.on_query(queries.GetOffer, witnessing.offer)
    service.on_query(queries.AddCosignature, witnessing.add_cosignature)

    @service.on_admin
    async def witnesses(request: Body[NewPolicy]) -> NewPolicy:
        """Replaces the policy that names the witnesses to which checkpoints are sent."""
        witnessing.set_policy(request.policy)
        return request


def _route(service: Service, notary: Notary, prover: Prover, manifests: Manifests) -> None:
    async def keys(namespace: str, query: queries.GetKeys) -> Keys:
        return notary.keys()

    async def prove(proof: Callable[..., Awaitable[object]], namespace: str, query: object) -> object:
        with notary.feed.reading():
            return await proof(namespace, query)

    service.on_query(queries.GetKeys, keys)
    service.on_query(queries.GetCheckpoint, partial(prove, prover.checkpoint))
    service.on_query(queries.ListInclusions, partial(prove, prover.inclusions))
    service.on_query(queries.ListExcerpts, partial(prove, prover.excerpts))
    service.on_query(queries.GetConsistency, partial(prove, prover.consistency))
    service.on_query(queries.GetManifest, partial(prove, manifests.of_run))
    service.on_query(queries.GetBundleManifest, partial(prove, manifests.of_bundle))

    @service.on_admin
    async def rotate() -> Keys:
        """Makes a new signing key."""
        return await notary.rotate()

    @service.on_admin
    async def epoch(request: Body[NewEpoch]) -> Signed:
        """Begins a new epoch in a namespace whose log has lost history."""
        return await notary.begin_epoch(request)

    @service.on_admin
    async def unproven() -> Unproven:
        """The namespaces whose log is not known to extend their last checkpoint. The ledger holds them."""
        with notary.feed.reading():
            return Unproven(await notary.unproven(), notary.stopped)

    async def age() -> list[Metric]:
        about = "Since the checkpoints last covered all that the notary had read."
        return [gauge("checkpoint_age_seconds", about, notary.checkpoint_age_s)]

    service.meter.gauges.append(age)
