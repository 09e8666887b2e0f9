import pytest

from attestream_services.runtime.jetstream.streams import UnsafeStream, check_replicas
from attestream_services.runtime.startup import CannotStart


def test_replicas_are_refused_on_servers_that_can_fork_a_chain():
    check_replicas(1, (2, 10, 22))
    check_replicas(3, (2, 10, 23))
    with pytest.raises(UnsafeStream, match=r"2\.10\.22 can fork a chain; upgrade"):
        check_replicas(3, (2, 10, 22))


async def test_a_ledger_that_is_told_to_replicate_on_one_server_says_so(services):
    services.settings = services.settings.changed(replicas=3)
    with pytest.raises(CannotStart, match="is a single server; set it to 1"):
        await services.start("ledger")
    with pytest.raises(CannotStart):
        await services.stop()
