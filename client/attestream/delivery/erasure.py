"""What an erasure does about the home's spool, where events of the erased runs may still wait."""

from collections.abc import Collection, Sequence

import msgspec

from attestream.delivery.destination import Destination
from attestream.delivery.outbox import Dispatcher, home_spool
from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.runs.events import Parent
from attestream_contracts.runs.labels import below, contradicts, has_labels


class _Place(msgspec.Struct):
    parent: Parent | None = None
    labels: dict[str, str] | None = None


class _Start(msgspec.Struct):
    subject: str
    data: _Place = msgspec.field(default_factory=_Place)


async def _identified(settings: Settings, client: Client) -> Destination:
    destination = Destination(settings)
    await destination.identify(client, settings.namespace)
    return destination


async def send_spooled(settings: Settings, client: Client) -> None:
    """Send all that can be sent, so that the ledger can erase it, and keep its outcomes. Raises `Refused`."""
    if settings.namespace in (spool := home_spool(settings)).unsent():
        dispatcher = Dispatcher(client, settings.namespace, lambda _: None)
        await dispatcher.empty([spool], await _identified(settings, client))


async def discard_spooled(
    settings: Settings, client: Client, chains: Collection[str], labels: Sequence[str], *, with_children: bool
) -> int:
    """Drop what still waits for these chains, for runs with these labels, and for runs below either."""
    if not (spool := home_spool(settings)).exists:
        return 0
    ledgers = (await _identified(settings, client)).labels_taken()
    chosen, children = list(chains), dict[str, list[str]]()
    for line in spool.starts(ledgers, settings.namespace):
        start = msgspec.json.decode(line, type=_Start)
        own = start.data.labels or {}
        if labels and has_labels(own, labels):
            chosen.append(start.subject)
        elif start.data.parent and with_children and not contradicts(own, labels):
            children.setdefault(f"run/{start.data.parent.run}", []).append(start.subject)
    return spool.discard(ledgers, settings.namespace, below(chosen, children.get))


def damaged_spool(settings: Settings) -> str | None:
    """The file of a spool that was set aside. Nobody can tell whose content it holds."""
    aside = settings.client_paths.spool_file.with_suffix(".damaged")
    return str(aside) if aside.exists() else None
