"""Reruns of decorated code, on a ledger in memory. The original is always the run `r1`."""

import pytest


@pytest.fixture
def ran():
    """What has really run."""
    return []


@pytest.fixture
def tool(ledger, ran):
    """Makes a tool that gives its argument back, with the number of real calls so far."""

    def make(name, **options):
        @ledger.tool(name, **options)
        def function(value=None):
            ran.append(name)
            return f"{name} {value} #{len(ran)}"

        return function

    return make


@pytest.fixture
def record(ledger, ran):
    def recorded(code, **contract):
        with ledger.run(id="r1", **contract):
            result = code()
        ran.clear()
        return result

    return recorded


@pytest.fixture
def rerun(ledger):
    def again(code, contract=(), **options):
        with ledger.rerun("r1", **options), ledger.run(id="r1", **dict(contract)):
            return code()

    return again
