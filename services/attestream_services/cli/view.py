"""Commands that show one run: `view`, `lineage` and `trace`."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

from attestream.transport.reading import attachments_of
from attestream_contracts.api.queries import GetLineage, GetRun, GetTrace, ListSteps
from attestream_contracts.errors import quoted
from attestream_contracts.jsontext import encode, text_of
from attestream_contracts.runs.cost import cost_in_words
from attestream_contracts.runs.events import CancelRequest
from attestream_contracts.runs.views import Annotation, Lineage, Node, RunView, StepView, UsageTotals
from attestream_contracts.text import count
from attestream_services.cli.common import DEFAULTS, NOT_NEGATIVE, PAGE_SIZE, Common, RunId, UsageError
from attestream_services.cli.files import Output, print_document, write_output
from attestream_services.cli.printing import (
    Part,
    Table,
    brief,
    fact_table,
    outcome_of,
    print_json,
    say,
    verdict_steps,
)
from attestream_services.formats import surfaces
from attestream_services.ops.session import Session

DEFAULT_ITEMS = 8
OVERVIEW_STEPS = 20
MAX_DRAWN_LEVELS = 24
_STEP_KEYS = ("number", "kind", "status", "name", "output")
_NOTHING: tuple[object, ...] = (None, [], ())


async def view(
    run: RunId,
    /,
    *,
    surface: str | None = None,
    max_items: Annotated[int | None, PAGE_SIZE] = None,
    offset: Annotated[int | None, NOT_NEGATIVE] = None,
    common: Common = DEFAULTS,
) -> None:
    """Show one run: its outcome, its contract and its steps, or one surface of it.

    Args:
        surface: summary, outcome, conversation-brief, request-summary, request-contract, timeline,
            status-history, tool-ledger, tool-forensics, tool-summary, file-summary, lineage, carry-handoff,
            latest-carry-package, rendered-output, traceable-markdown or state-json.
        max_items: How many items of a list to show. Default: 8 on a surface, else 20.
        offset: The first item to show, counted from 0. Default: so that the list's last items show.
    """
    if surface is not None and surface not in (known := (*surfaces.SURFACES, *surfaces.FROM_THE_TRACE)):
        raise UsageError(f"the ledger holds no surface {quoted(surface)}; choose from {', '.join(known)}")
    async with common.connect(only_shows=True) as session:
        if surface in surfaces.FROM_THE_TRACE:
            return await _show_from_trace(session, run, surface, common.json)
        if surface:
            return await _show_surface(session, run, surface, offset, max_items or DEFAULT_ITEMS, common.json)
        found = await session.read(GetRun(run=run))
        if common.json:
            return print_json(found)
        steps = (await session.whole(ListSteps(run=run), "steps")).steps
    return say(*overview(found, steps, offset, max_items or OVERVIEW_STEPS))


async def lineage(run: RunId, /, *, common: Common = DEFAULTS) -> None:
    """Draw the whole tree that a run belongs to."""
    tree = await common.read(GetLineage(run=run), only_shows=True)
    return print_json(tree) if common.json else say(*_draw(tree))


async def trace(run: RunId, /, *, output: Output = None, common: Common = DEFAULTS) -> None:
    """Print a run's .trace.md, whether or not the run asked for export."""
    answer = await common.read(GetTrace(run=run), only_shows=True)
    if output:
        return write_output(output, answer.markdown.encode())
    return print_json(answer) if common.json else print_document(answer.markdown)


def overview(
    run: RunView, steps: list[StepView], offset: int | None = None, max_items: int = OVERVIEW_STEPS
) -> Iterator[Part]:
    yield fact_table(_facts(surfaces.run_with_erasures_named(run), steps))
    if shown := _window(len(steps), offset, max_items):
        named = (surfaces.step_with_erasures_named(steps[index]) for index in shown)
        rows = ([brief(text_of(step[key])) if key in step else "" for key in _STEP_KEYS] for step in named)
        yield from ("", Table(("STEP", "KIND", "STATUS", "NAME", "OUTPUT"), rows))
    yield _which(shown, len(steps))


def _annotation(added: Annotation) -> str:
    about = " ".join(filter(None, (added.name, None if added.score is None else f"{added.score:g}")))
    note = added.erased.stand_in if added.erased else brief(added.note or "", 400)
    said = filter(None, (about, *(f"{key}={value}" for key, value in added.labels.items()), note))
    return f"{added.by or added.authid}: {'; '.join(said)}"


def _facts(run: RunView, steps: list[StepView]) -> Iterator[tuple[str, str | None]]:
    yield "run", run.id
    yield "outcome", outcome_of(run)
    yield "trace status", run.trace_status
    yield "because of", verdict_steps(run)
    yield "error type", run.error_type
    yield "closed", run.closing_note and brief(run.closing_note, 400)
    if run.reported:
        yield "reported", f"reason {run.reported.reason!r}, claim {run.reported.claim!r}"
    yield "summary", run.summary and brief(run.summary, 400)
    yield "cancel", _asked(run.cancel) if run.cancel else None
    yield "missing", ", ".join(item.label for item in run.missing)
    yield "flags", ", ".join(run.flags)
    yield "tokens", _tokens(run.usage)
    yield "cost (USD)", cost_in_words(run.usage)
    if run.tree_usage and run.tree_usage != run.usage:
        yield "tree's tokens", _tokens(run.tree_usage)
        yield "tree's cost (USD)", cost_in_words(run.tree_usage)
    yield "started", run.started_at
    yield "last sign of life", run.updated_at if "lost" in (run.state, run.stop_reason) else None
    yield "stopped", run.stopped_at
    yield "trace file", run.trace_file
    for name, value in run.contract.items():
        yield name, brief(text_of(value), 200) + ("  (inherited)" if name in run.inherited else "")
    for each in run.annotations or ():
        yield "annotation", _annotation(each)
    groups = (run.attachments, *map(attachments_of, steps))
    fields = Counter(item.erased for group in groups for item in group.values() if item.erased)
    gone = {erased: count(number, "field") for erased, number in fields.items()}
    for erased, what in (gone | ({run.erased: "its content"} if run.erased else {})).items():
        by = f" by {erased.by}" if erased.by else ""
        yield "erased", f"{what} at {erased.at}{by}: {erased.reason}"


def _tokens(usage: UsageTotals) -> str | None:
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    reasoning = f" ({usage.reasoning_tokens:,} reasoning)" if usage.reasoning_tokens else ""
    both = f"{usage.input_tokens:,} in{cached}, {usage.output_tokens:,} out{reasoning}"
    return both if usage.input_tokens or usage.output_tokens else None


def _asked(request: CancelRequest) -> str:
    parts = {"by": request.by, "via": request.via, "of": request.origin, "at": request.requested_at}
    asked = " ".join(f"{word} {value}" for word, value in parts.items() if value)
    return f"requested {asked}" + (f": {request.reason}" if request.reason else "")


async def _show_surface(
    session: Session, run: str, name: str, offset: int | None, max_items: int, as_json: bool
) -> None:
    facts, items = await surfaces.read_surface(session, run, surfaces.SURFACES[name])
    total = len(items or ())
    shown = _window(total, 0 if offset is None and surfaces.SURFACES[name].from_first else offset, max_items)
    page = (items or [])[shown.start : shown.stop]
    if as_json:
        listed = {} if items is None else {"items": page, "offset": shown.start, "total": total}
        return print_json({"run": run, "surface": name, **facts, **listed})
    rows = [(key.replace("_", " "), _cell(value, 400)) for key, value in facts.items() if value or value == 0]
    if rows:
        say(Table((), rows))
    if page:
        columns = [key for key in page[0] if any(item[key] not in _NOTHING for item in page)]
        cells = ([_cell(item[key], 120) for key in columns] for item in page)
        say("" if rows else None, Table([key.replace("_", " ").upper() for key in columns], cells))
    elif not rows and not items:
        say(f"The run has nothing on the surface {name}.")
    return say(_which(shown, total))


def _cell(value: Any, limit: int) -> str:
    text = value if isinstance(value, str) else encode(value).decode()
    return "" if value in _NOTHING else brief(text, limit)


def _window(total: int, offset: int | None, max_items: int) -> range:
    start = max(0, total - max_items) if offset is None else offset
    return range(min(start, total), min(start + max_items, total))


def _which(shown: range, total: int) -> Part:
    which = f"Items {shown.start + 1:,} to {shown.stop:,}" if shown else "No item"
    return f"{which} of {total:,}. --offset and --max-items show others." if len(shown) < total else None


async def _show_from_trace(session: Session, run: str, name: str, as_json: bool) -> None:
    markdown = (await session.read(GetTrace(run=run))).markdown
    if name == "state-json":
        return print_json(surfaces.state_in(markdown))
    tree = await session.read(GetLineage(run=run)) if name == "traceable-markdown" else None
    if as_json:
        answer = {"run": run, "surface": name, "markdown": markdown}
        return print_json({**answer, "lineage": tree} if tree else answer)
    print_document(markdown)
    return say("", *_draw(tree)) if tree else None


def _draw(tree: Lineage) -> Iterator[str]:
    """Very deep levels are numbered in place of indented, so that a long line of runs stays readable."""
    last_children = {node.parent: node.id for node in tree.nodes}
    rails: list[str] = []
    for node in tree.nodes:
        is_last = last_children[node.parent] == node.id
        del rails[max(0, node.depth - 2) :]
        indent = "".join(rails[:MAX_DRAWN_LEVELS])
        if len(rails) > MAX_DRAWN_LEVELS:
            indent += f"({node.depth}) "
        if node.depth > 1:
            indent += "└── " if is_last else "├── "
            rails.append("    " if is_last else "│   ")
        yield indent + _describe(node)
    yield f"{count(sum(not node.placeholder for node in tree.nodes), 'run')}, depth {tree.depth}"


def _describe(node: Node) -> str:
    details = (node.label and f"[{node.label}]", node.relation, brief(node.role or "", 30), outcome_of(node))
    flags = f"flags: {', '.join(node.flags)}" if node.flags else None
    return "  ".join(filter(None, (node.id, *details, flags)))
