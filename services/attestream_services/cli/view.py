"""`attestream view`."""

from collections.abc import Iterator

from attestream_contracts.jsontext import text_of
from attestream_contracts.queries import GetRun, ListSteps
from attestream_contracts.views import RunView, StepView
from attestream_services.cli.common import DEFAULTS, Common, brief, connect, print_json, print_table, say
from attestream_services.cli.runs import outcome


async def view(run: str, /, *, common: Common = DEFAULTS) -> None:
    """Show one run: its outcome, its contract and its steps."""
    async with connect(common) as session:
        found = await session.read(GetRun(run=run))
        if common.json:
            return print_json(found)
        page = await session.read(ListSteps(run=run))
    print_table(("", ""), (row for row in _facts(found) if row[1]), header=False)
    if page.steps:
        say("")
        print_table(("STEP", "KIND", "STATUS", "NAME", "OUTPUT"), map(_step_row, page.steps))
    if page.next:
        say(f"The first {len(page.steps):,} of {page.total:,} steps.")
    return None


def _facts(run: RunView) -> Iterator[tuple[str, str | None]]:
    yield "run", run.id
    yield "outcome", outcome(run)
    yield "trace status", run.trace_status
    yield (
        "reported",
        f"reason {run.reported.reason!r}, claim {run.reported.claim!r}" if run.reported else None,
    )
    yield "summary", run.summary and brief(run.summary, 400)
    yield "missing", ", ".join(item.label for item in run.missing)
    yield "flags", ", ".join(run.flags)
    yield "started", run.started_at
    yield "stopped", run.stopped_at
    yield "trace file", run.trace_file
    for name, value in run.contract.items():
        yield name, brief(text_of(value), 200) + ("  (inherited)" if name in run.inherited else "")


def _step_row(step: StepView) -> list[str]:
    return [
        brief(text_of(step[name])) if name in step else ""
        for name in ("number", "kind", "status", "name", "output")
    ]
