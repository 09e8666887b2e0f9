import asyncio
import functools
import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
from litestar.response import Stream
from starlette.responses import StreamingResponse

from attestream import BoundExceeded, current_run
from tests.client.reading import only_run, statuses


def plain(a, b=2):
    """Adds."""
    return a + b


async def coroutine(a, b=2):
    await asyncio.sleep(0)
    return a + b


def generator(a, b=2):
    yield a + b


async def async_generator(a, b=2):
    yield a + b


@functools.wraps(coroutine)
def behind_a_plain_wrapper(*args, **kwargs):
    return coroutine(*args, **kwargs)


class AsyncCallable:
    async def __call__(self, a, b=2):
        return a + b


KINDS = [plain, coroutine, generator, async_generator, behind_a_plain_wrapper, AsyncCallable()]


async def drained(value):
    if inspect.isasyncgen(value):
        return [item async for item in value]
    if inspect.isgenerator(value):
        return list(value)
    return await value if inspect.isawaitable(value) else value


@pytest.mark.parametrize("function", KINDS)
async def test_an_agent_is_a_run_with_its_arguments_and_result(ledger, function):
    result = await drained(ledger.agent(function)(1, b=4))
    run = only_run(ledger)
    assert result in (5, [5])
    assert (run.contract["input"], run.result) == ({"a": 1, "b": 4}, result)
    assert (run.stop_reason, run.completion_claim) == ("completed", "unresolved")
    assert current_run() is None


@pytest.mark.parametrize("function", KINDS)
async def test_an_agent_that_raises_is_an_error(ledger, function):
    with pytest.raises(TypeError):
        await drained(ledger.agent(function)(None))
    assert only_run(ledger).stop_reason == "error"


@pytest.mark.parametrize("function", KINDS)
@pytest.mark.parametrize(("decorator", "kind"), [("tool", "tool"), ("step", "note"), ("model", "model")])
async def test_a_call_is_a_step_of_the_current_run(ledger, function, decorator, kind):
    decorated = getattr(ledger, decorator)("add")(function)
    outside = await drained(decorated(1))
    alone = only_run(ledger)
    assert (alone.flags, alone.stop_reason, alone.step_count) == (("no_current_run",), "completed", 1)
    async with ledger.run() as run:
        assert await drained(decorated(1)) == outside
    [step] = ledger.steps(run.id)
    assert (step["name"], step["kind"], step["input"], step["output"]) == ("add", kind, {"a": 1}, outside)


@pytest.mark.parametrize("function", [plain, coroutine, generator, async_generator])
def test_a_function_keeps_its_kind_name_and_signature(ledger, function):
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    for look in (*kinds, inspect.signature, inspect.getdoc, lambda each: each.__name__):
        assert look(ledger.tool(function)) == look(function)


def test_methods_are_recorded_without_their_object(ledger):
    class Agent:
        @ledger.agent(block_tools=["remove"])
        def answer(self, question):
            self.look(question)
            self.remove()

        @classmethod
        @ledger.tool
        def look(cls, word):
            return word.upper()

        @staticmethod
        @ledger.tool(mutates=True)
        def remove():
            pytest.fail("the body ran")

    with pytest.raises(BoundExceeded):
        Agent().answer("why")
    run = only_run(ledger)
    assert (run.role, run.contract["input"]) == ("answer", {"question": "why"})
    assert ledger.steps(run.id)[0]["input"] == {"word": "why"}


def test_a_generator_takes_what_is_sent_and_thrown_and_its_consumer_is_outside_its_run(ledger):
    @ledger.agent
    def echo():
        try:
            yield (yield current_run())
        except KeyError:
            yield "caught"
        return "end"

    talk = echo()
    assert next(talk).id == only_run(ledger).id
    assert current_run() is None
    assert (talk.send("hello"), talk.throw(KeyError())) == ("hello", "caught")
    with pytest.raises(StopIteration, match="end"):
        next(talk)


def test_a_generator_that_is_dropped_half_way_is_not_completed(ledger):
    next(ledger.agent(generator)(1))
    assert only_run(ledger).stop_reason == "unknown"


def test_an_async_generator_left_to_the_end_of_its_loop_cleans_up_once(ledger, caplog):
    cleaned, kept = [], []

    @ledger.agent
    async def stream():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            cleaned.append(True)

    async def main():
        kept.append(stream())
        await anext(kept[0])

    asyncio.run(main())
    assert (only_run(ledger).stop_reason, cleaned, caplog.text) == ("unknown", [True], "")


def test_a_long_stream_is_cut_short_in_the_record_only(ledger):
    @ledger.agent
    def count():
        yield from range(1005)

    assert len(list(count())) == 1005
    assert only_run(ledger).result[-2:] == [999, "<5 more>"]


def test_a_call_in_a_thread_pool_is_held_to_the_namespaces_rules(ledger):
    ledger.emit("namespace.configured", "settings/namespace", {"changes": {"blocked_models": ["old"]}})
    with ThreadPoolExecutor() as pool, pytest.raises(BoundExceeded):
        pool.submit(ledger.model("old")(lambda: pytest.fail("the body ran"))).result()
    assert (only_run(ledger).stop_reason, only_run(ledger).flags) == ("policy_stop", ("no_current_run",))


@pytest.mark.parametrize("is_kept", [False, True])
@pytest.mark.parametrize("function", [generator, async_generator, lambda a: generator(a)])
async def test_a_tool_whose_reader_stops_early_has_not_failed(ledger, function, is_kept):
    with ledger.run() as run:
        rows = ledger.tool(function)(1)
        await anext(rows) if inspect.isasyncgen(rows) else next(rows)
        if not is_kept:
            del rows
        run.finish("Found one.")
    rows = None
    await asyncio.sleep(0)
    [step] = ledger.steps(run.id)
    assert (step["status"], step["output"], step["left_early"]) == ("completed", [3], True)
    assert (only_run(ledger).trace_status, len(ledger.events("run.step"))) == ("trace-supported", 2)


async def test_a_run_lasts_as_long_as_the_response_that_it_streams(ledger):
    @ledger.model
    async def words():
        yield "The refund "
        raise ConnectionError

    @ledger.agent
    async def chat():
        return StreamingResponse(words())

    response = await chat()
    assert (only_run(ledger).state, current_run()) == ("running", None)
    with pytest.raises(ConnectionError):
        await drained(response.body_iterator)
    run = only_run(ledger)
    assert (run.stop_reason, statuses(ledger, run)) == ("error", [("model", "failed")])


class ProvidersStream:
    @functools.cached_property
    def _iterator(self):
        return generator(1)


@pytest.mark.parametrize(
    ("respond", "name"), [(ProvidersStream, "_iterator"), (lambda: Stream(generator(1)), "iterator")]
)
def test_a_stream_in_a_returned_object_is_the_calls_output_and_one_never_read_ends_its_run(
    ledger, respond, name
):
    with ledger.run() as run:
        assert list(getattr(ledger.model(respond)(), name)) == [3]
    assert ledger.steps(run.id)[0]["output"] == [3]
    ledger.agent(id="unread")(respond)()
    assert ledger.get_run("unread").stop_reason == "unknown"
