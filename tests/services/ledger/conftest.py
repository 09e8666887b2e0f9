import pytest


@pytest.fixture
async def ledger(services):
    await services.start("ledger")
    return services
