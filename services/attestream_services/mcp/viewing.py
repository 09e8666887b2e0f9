"""The tool `view_run`."""

from collections.abc import AsyncIterator
from typing import Annotated, TypeVar

from msgspec import Meta
from msgspec.structs import replace

from attestream.transport.reading import collect
from attestream_contracts.api.queries import GetLineage, GetTrace, ListSteps, Query, ReadLines
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import raw, text_of
from attestream_contracts.limits import MAX_NAME_BYTES, MAX_PAGE_ITEMS, MIB
from attestream_contracts.runs.cost import known_cost
from attestream_contracts.runs.views import RunView, StepPage, UsageTotals
from attestream_services.formats import surfaces
from attestream_services.formats.surfaces import Shown, Sources, Surface
from attestream_services.mcp import tool
from attestream_services.mcp.tool import Access, Answer, Arguments, Item, Offset, PageSize, RunId

MAX_HELD_BYTES = 64 * MIB
"""Of one run's steps, once their values are cut."""
TEXT_CHARS = 8000
_KEPT_CHARS = 2000
"""At least, since a surface may look into a value before it is cut for the answer."""
_STEP_KEYS = ("number", "kind", "name", "status", "input", "output", "error", "not_run", "flags")
_NAMES = ["overview", *surfaces.SURFACES, *surfaces.FROM_THE_TRACE]

AnswerT = TypeVar("AnswerT")
ValueChars = Annotated[
    int, Meta(ge=MAX_NAME_BYTES, le=tool.MAX_VALUE_CHARS, description="Where to cut a value.")
]


def outcome_of(run: RunView) -> Item:
    """The ledger's verdict, with what a reader must know to trust it."""
    names = ("id", "role", "state", "stop_reason", "completion_claim", "trace_status", "flags", "summary")
    return {name: getattr(run, name) for name in names} | {"erased": run.erased or None}


def spending(usage: UsageTotals) -> Item:
    """Nothing of what no call has reported, since 0 would read as free."""
    if usage == UsageTotals():
        return {}
    tokens = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
    tokens = tokens if any(tokens.values()) else {}
    return tokens | {"cost_usd": known_cost(usage), "unpriced_calls": usage.unpriced_calls or None}


def _facts(sources: Sources) -> Shown:
    run = sources.run
    facts = outcome_of(run) | {name: run.contract.get(name) for name in ("input", "task")}
    facts |= {name: getattr(run, name) for name in ("result", "missing", "cancel", "parent", "trace_file")}
    facts |= {name: getattr(run, name) or None for name in ("error_type", "verdict_steps", "closing_note")}
    return Shown(facts | spending(run.tree_usage or run.usage) | {"total": run.step_count})


class ViewRun(Arguments, frozen=True, kw_only=True):
    """Show one surface of a run. `overview` has its outcome and its last steps; `tool-forensics` the tools'
    inputs and outputs; `request-contract` its bounds; `rendered-output` its whole trace, as pages of text.
    A list shows its last items unless `offset` is given."""

    run: RunId
    surface: Annotated[str, Meta(extra_json_schema={"enum": _NAMES})] = "overview"
    max_items: PageSize = 8
    offset: Offset | None = None
    max_chars: ValueChars | None = None


class _Cutting:
    """Cuts steps' values as their pages come, so that a long run is never held whole."""

    def __init__(self, access: Access, value_chars: int) -> None:
        self._access, self._chars, self._room = access, max(value_chars + 1, _KEPT_CHARS), MAX_HELD_BYTES

    def lines(self, query: ReadLines) -> AsyncIterator[tuple[list[bytes], str]]:
        return self._access.lines(query)

    async def read(self, query: Query[AnswerT]) -> AnswerT:
        answer = await self._access.read(query)
        for step in answer.steps if isinstance(answer, StepPage) else ():
            for name, value in step.items():
                text = text_of(value) if len(value) > self._chars and name != "attachments" else ""
                # A copy, because a Raw keeps alive the whole page that it was cut from.
                step[name] = raw(text[: self._chars]) if len(text) > self._chars else value.copy()
            self._room -= sum(map(len, step.values()))
        if self._room < 0:
            message = "the run has too many steps for this surface; `overview` pages through any number"
            raise Refused(Code.TOO_LARGE, message)
        return answer


async def view_run(access: Access, asked: ViewRun) -> Answer:
    if asked.surface in surfaces.FROM_THE_TRACE:
        return await _from_the_trace(access, asked)
    if asked.surface == "overview":
        return await _overview(access, asked)
    if (surface := surfaces.SURFACES.get(asked.surface)) is None:
        message = f"there is no surface {quoted(asked.surface)}; choose from {', '.join(_NAMES)}"
        raise Refused(Code.INVALID_REQUEST, message)
    value_chars = asked.max_chars or tool.DEFAULT_VALUE_CHARS
    facts, items = await surfaces.read_surface(_Cutting(access, value_chars), asked.run, surface)
    if items is None:
        return Answer(facts, None, value_chars)
    last = 0 if surface.from_first else max(0, len(items) - asked.max_items)
    page = tool.paged(items, last if asked.offset is None else asked.offset, asked.max_items, facts)
    return page._replace(value_chars=value_chars)


async def _overview(access: Access, asked: ViewRun) -> Answer:
    """Only the steps that are shown are held, and have their attachments fetched."""
    facts, _ = await surfaces.read_surface(access, asked.run, Surface(_facts))
    total = facts["total"]
    offset = max(0, total - asked.max_items) if asked.offset is None else asked.offset
    items = []
    if offset < total:
        query = await _steps_from(access, asked.run, offset)
        steps = await collect(access.read, query, "steps", asked.max_items)
        named = map(surfaces.step_with_erasures_named, steps)
        items = [{key: step.get(key) for key in _STEP_KEYS} for step in named]
    place = tool.place_of(offset, asked.max_items, total)
    return Answer(facts | place, items, asked.max_chars or tool.DEFAULT_VALUE_CHARS)


async def _steps_from(access: Access, run_id: str, offset: int) -> ListSteps:
    query = ListSteps(run=run_id)
    while offset > 0:
        page = await access.client.ask(access.namespace, replace(query, limit=min(offset, MAX_PAGE_ITEMS)))
        if page.next is None:
            break
        query, offset = replace(query, cursor=page.next), offset - len(page.steps)
    return query


async def _from_the_trace(access: Access, asked: ViewRun) -> Answer:
    """`offset` counts characters here."""
    text = (await access.read(GetTrace(run=asked.run))).markdown
    if asked.surface == "state-json":
        text = bytes(surfaces.state_in(text)).decode()
    elif asked.surface == "traceable-markdown":
        nodes = (await access.read(GetLineage(run=asked.run))).nodes
        text += "\n## Lineage\n\n" + "".join(
            f"- {each.id!r}, depth {each.depth}: {each.stop_reason or each.state}\n" for each in nodes
        )
    start, size = asked.offset or 0, asked.max_chars or TEXT_CHARS
    return Answer(tool.place_of(start, size, len(text)) | {"text": text[start : start + size]}, None, size)
