"""What a rerun gives back for a call, and the calls that it cannot answer."""

import asyncio
import dataclasses
import enum
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple, TypedDict

import msgspec
import pydantic
import pytest

from attestream import ApprovalRejected, BoundExceeded, RunCancelled, current_run
from tests.client.rerun.helpers import diverges


def test_each_call_gets_its_own_recorded_answer_and_none_runs(tool, record, rerun, ran):
    poll = tool("poll")
    code = lambda: [poll(1), poll(1), poll(2)]  # noqa: E731
    answers = record(code)
    assert rerun(code) == answers == ["poll 1 #1", "poll 1 #2", "poll 2 #3"]
    assert ran == []


class Sky(enum.Enum):
    CLEAR = "clear"


class Place(NamedTuple):
    name: str
    height: timedelta


class Reading(pydantic.BaseModel):
    taken_at: datetime = pydantic.Field(alias="takenAt")


class Station(msgspec.Struct):
    file: Path


class Row(TypedDict):
    price: Decimal


@dataclasses.dataclass(frozen=True)
class Forecast:
    sky: Sky
    places: tuple[Place, ...]
    readings: dict[int, Reading | None]
    source: Row | Station | str
    hours: set[int]
    image: bytes


def test_an_output_comes_back_as_its_declared_type(ledger, record, rerun):
    reading = Reading(takenAt=datetime(2026, 1, 2, tzinfo=UTC))
    places = (Place("Oslo", timedelta(days=-1, seconds=1.5)),)
    forecast = Forecast(Sky.CLEAR, places, {1: reading, 2: None}, {"price": Decimal("1.10")}, {3}, b"\xff")

    @ledger.tool
    def declared() -> "tuple[Forecast, list[Station]]":
        return forecast, [Station(Path("a/b"))]

    @ledger.tool
    def undeclared():
        return forecast

    record(lambda: (declared(), undeclared()))
    typed, loose = rerun(lambda: (declared(), undeclared()))
    assert typed == (forecast, [Station(Path("a/b"))])
    assert loose.places[0].name == loose["places"][0]["name"] == "Oslo"


class OutageError(ConnectionError):
    def __init__(self, host, port):
        super().__init__(f"{host}:{port} is down")


@pytest.mark.parametrize(
    "error", [ValueError("no"), KeyError("city"), OutageError("a", 1), OSError(2, "gone")]
)
def test_a_failure_is_raised_again(ledger, record, rerun, error):
    @ledger.tool
    def failing():
        raise error

    with pytest.raises(type(error)):
        record(failing)
    with pytest.raises(type(error)) as raised:
        rerun(failing)
    assert raised.value is not error
    assert str(raised.value) == str(error)


async def test_every_kind_of_function_is_answered_in_its_own_shape(async_ledger, ran):
    ledger = async_ledger

    def items() -> Iterator[Sky]:
        ran.append(1)
        yield Sky.CLEAR

    async def async_items() -> AsyncIterator[Sky]:
        ran.append(1)
        yield Sky.CLEAR
        raise TimeoutError("cut")

    async def value() -> Sky:
        ran.append(1)
        return Sky.CLEAR

    async def opens():
        return items()

    @ledger.agent(id="r1")
    async def agent():
        got = [next(stream := ledger.model(items)()), *stream, await ledger.tool(value)()]
        with pytest.raises(TimeoutError, match="cut"):
            async for item in ledger.model(async_items)():
                got.append(item)
        return [*got, Sky(await ledger.tool(lambda: value())()), Sky(next(await ledger.model(opens)()))]

    assert await agent() == [Sky.CLEAR] * 5
    ran.clear()
    async with ledger.rerun("r1"):
        assert await agent() == [Sky.CLEAR] * 5
    assert ran == []


def _in_block(ledger, ran):
    with current_run().tool("t"):
        ran.append("t")


def _returning(value):
    return lambda ledger, ran: ledger.tool("t")(lambda: ran.append("t") or value)()


def _interrupted(ledger, ran):
    @ledger.tool
    def t():
        ran.append("t")
        raise asyncio.CancelledError

    with suppress(asyncio.CancelledError):
        t()


def _long_stream(ledger, ran):
    list(ledger.tool("t")(lambda: ran.append("t") or (number for number in range(1002)))())


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (_in_block, "unskippable"),
        (_returning({"password": "hunter2"}), "masked"),
        (_returning([object()]), "cut_short"),
        (_interrupted, "cut_short"),
        (_long_stream, "cut_short"),
    ],
)
def test_a_call_that_cannot_be_answered_runs_only_if_it_is_let(ledger, record, rerun, ran, call, cause):
    record(code := lambda: call(ledger, ran))
    for options in ({}, {"live_from": "divergence"}):
        with diverges(cause, 1, "let_run"):
            rerun(code, **options)
    assert ran == []
    rerun(code, let_run="t")
    assert ran == ["t"]


def test_a_call_that_is_let_run_must_still_match(tool, record, rerun, ran):
    record(lambda: tool("refund")(10))
    with diverges("differs", 1):
        rerun(lambda: tool("refund")(1000), let_run=["refund"])
    assert ran == []


def test_an_output_of_another_type_and_a_stream_that_is_read_further_are_refused(ledger, record, rerun):
    def stream() -> Iterator[Sky]:
        yield from ("clear", "hail", "clear")

    def read(count, function=stream):
        items = ledger.tool("stream")(function)()
        return [next(items) for _ in range(count)], items.close()

    record(lambda: read(2))
    with diverges("wrong_type", 1, "Sky"):
        rerun(lambda: read(2))
    with diverges("cut_short", 1, "not read this far"):
        rerun(lambda: read(3, lambda: (yield)))


def test_a_masked_input_matches_and_an_erased_record_is_refused(ledger, tool, record, rerun, ran):
    @ledger.tool
    def fetch(api_key):
        ran.append("fetch")
        return "page"

    record(lambda: fetch("hunter2"))
    assert rerun(lambda: fetch("hunter2")) == "page"
    ledger.emit("content.erased", "run/r1", {"reason": "asked for"})
    with diverges("erased", 1, "asked for"):
        rerun(lambda: fetch("hunter2"))
    assert ran == []


def test_bounds_refuse_what_they_refused_and_a_call_that_was_refused_does_not_run_now(
    tool, record, rerun, ran
):
    def code():
        with pytest.raises(BoundExceeded):
            tool("refund")()

    record(code, block_tools=["refund"])
    rerun(code, {"block_tools": ["refund"]})
    with diverges("not_run", 1, "is blocked"):
        rerun(tool("refund"))
    assert ran == []


def test_a_budget_runs_out_where_it_did(ledger, rerun):
    with ledger.run(id="r1") as run:
        run.step("m", kind="model", input={}, output="hi", usage={"input_tokens": 60})
    ask = ledger.model("m")(lambda: None)
    with pytest.raises(BoundExceeded, match="max_tokens"):
        rerun(lambda: [ask(), ask()], {"max_tokens": 50})


def test_decisions_are_given_again_and_nobody_is_asked(ledger, tool, ran):
    def code(decide):
        with ledger.run(id="r1", approve_tools=["refund"], approval_wait_s=0):
            for order, verdict in ((1, ledger.approve), (2, ledger.reject)):
                if decide:
                    with suppress(Exception):
                        tool("refund")(order)
                    verdict("r1", ledger.approvals()[0].approval_id, by="ada")
                try:
                    yield tool("refund")(order)
                except ApprovalRejected as rejection:
                    yield str(rejection), rejection.approval.decision.by

    outcomes = list(code(decide=True))
    with ledger.rerun("r1") as rerun:
        assert list(code(decide=False)) == outcomes
    assert (ran, ledger.approvals(rerun.run.id, decided=True)) == (["refund"], [])
    assert ledger.get_run(rerun.run.id).flags == ()


def test_a_cancelled_run_is_cancelled_again(ledger, tool, record, rerun):
    with pytest.raises(RunCancelled):
        record(lambda: [tool("a")(), ledger.cancel("r1"), tool("b")()])
    with pytest.raises(RunCancelled):
        rerun(lambda: [tool("a")(), tool("b")()])
