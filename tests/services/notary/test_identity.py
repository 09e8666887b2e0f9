"""No other notary takes the real one's place while it is down, unless an operator says that it is lost."""

import asyncio
import json
import shutil
from contextlib import closing

import pytest

from attestream.delivery.destination import Destination
from attestream_contracts.api.queries import GetCheckpoint, GetKeys
from attestream_contracts.errors import Refused
from attestream_services.notary import service
from attestream_services.notary.vault import Vault
from attestream_services.runtime.jetstream.streams import TOKENS
from attestream_services.runtime.startup import CannotStart
from tests.support import async_wait_until
from tests.support.backups import backup, restore
from tests.support.broker import ProcessBroker
from tests.support.history import started
from tests.support.services import Services


def ledger_id(scene):
    return scene.signed.split("/")[1]


async def refusal(settings, **changes):
    with pytest.raises(CannotStart) as refused:
        await asyncio.wait_for(service.serve(settings.changed(**changes)), 30)
    return str(refused.value)


@pytest.fixture(params=["recorded", "older than the record"])
async def holder(request, scene):
    """The notary is down. Gives the name under which the broker knows it."""
    await scene.services.record(started("r"), namespace="other")
    await scene.services.stop("notary")
    if request.param == "recorded":
        return ledger_id(scene)
    await scene.jetstream.purge_stream(TOKENS)
    return "unknown"


async def test_a_notary_on_an_empty_home_is_refused_and_the_real_one_returns(scene, holder, tmp_path):
    for lost in (None, "0123456789abcdef"):
        said = await refusal(scene.services.settings, home=tmp_path / "empty", lost_notary=lost)
        assert ("has no key" in said, f"ATTESTREAM_LOST_NOTARY={holder}:" in said) == (True, True)
    assert not (tmp_path / "empty/notary").exists()
    await scene.services.start("notary")
    assert await scene.checkpoint() == scene.signed
    await scene.services.stop("notary")
    Vault(tmp_path / "empty/notary").create()
    said = await refusal(scene.services.settings, home=tmp_path / "empty")
    assert f"this is the ledger {ledger_id(scene)}" in said


async def test_a_lost_key_is_replaced_once_and_every_namespace_records_it(scene, holder, tmp_path):
    services = scene.services
    shutil.copytree(scene.home / "notary", tmp_path / "found again/notary")
    shutil.rmtree(scene.home / "notary")
    services.settings = services.settings.changed(lost_notary=holder)
    await services.start("notary")
    await services.restart("notary")
    (key,) = (await services.client.ask("default", GetKeys())).keys
    for namespace in ("default", "other"):
        (record,) = map(json.loads, await services.lines("epoch/2", namespace))
        assert f"ledger {holder} was declared lost" in record["data"]["reason"]
        assert (await scene.checkpoint(namespace)).startswith(f"{key.split('+')[0]}/{namespace}/2\n")
    code, out, _ = await scene.cli("chain", "verify")
    assert (code, out.startswith("This is epoch 2")) == (0, True)
    # What was spooled under the lost notary's id is still for this ledger, if the broker knew that id.
    destination = Destination(services.settings)
    await destination.identify(services.client, "default")
    assert (ledger_id(scene) in destination.labels_taken()) == (holder != "unknown")

    await services.stop("notary")
    assert "has no key" in await refusal(services.settings, home=tmp_path / "empty")
    assert "has the key of" in await refusal(services.settings, home=tmp_path / "found again")


async def test_a_replacement_signs_nothing_until_it_is_recorded_even_after_a_restart(scene):
    services, usual = scene.services, scene.services.settings
    await services.stop()
    shutil.rmtree(scene.home / "notary")
    services.settings = usual.changed(lost_notary=ledger_id(scene))
    services.launch("notary")

    async def puts_off():
        with pytest.raises(Refused) as refused:
            await services.client.ask("default", GetCheckpoint())
        return refused.value.code == "behind"

    await async_wait_until(puts_off)
    await services.stop()
    services.settings = usual
    services.launch("ledger")
    await services.start("notary")
    assert len(await services.lines("epoch/2")) == 1


@pytest.mark.parametrize("signing_key", [True, False])
async def test_a_restored_ledger_takes_only_the_restored_notary(scene, nats_server, tmp_path, signing_key):
    source, archive = scene.services, tmp_path / "archive"
    await source.start("attachments")
    await backup(source, archive, signing_key=signing_key)
    with closing(ProcessBroker(nats_server, tmp_path)) as broker:
        broker.start()
        async with Services(broker.url, tmp_path / "trial") as trial:
            await trial.start("ledger", "notary")
        async with Services(broker.url, tmp_path / "restored") as restored:
            await restore(archive, restored.settings)
            for home in ("empty", "trial"):
                assert ledger_id(scene) in await refusal(restored.settings, home=tmp_path / home)
            await restored.start("notary", "ledger")
            signed = await restored.client.ask("default", GetCheckpoint(after="latest"))
    assert signed.checkpoint.split("\n")[:3] == scene.signed.split("\n")[:3]
