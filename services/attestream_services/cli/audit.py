"""`attestream chain verify`."""

from cyclopts import App

from attestream_contracts.audit import Break, ChainAudit
from attestream_contracts.entry import split_lines
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.queries import ReadLines
from attestream_services.cli.common import (
    DEFAULTS,
    EXIT_REFUSED,
    Common,
    connect,
    count,
    print_json,
    progress_bar,
    say,
)

chain = App(name="chain", help="Audit the ledger.")


@chain.command
async def verify(subject: str | None = None, /, *, common: Common = DEFAULTS) -> int:
    """Recompute every hash here, from the stored lines, and check each link.

    Parameters
    ----------
    subject
        Only this chain, such as run/r1.
    """
    breaks: list[Break] = []
    async with connect(common) as session:
        audit = ChainAudit(session.namespace)
        with progress_bar() as progress:
            bar = progress.add_task("entries", total=None)
            async for page, _ in session.client.pages(session.namespace, ReadLines(subject=subject)):
                breaks += filter(None, map(audit.check, split_lines(page) if page else ()))
                progress.update(bar, completed=audit.lines)
    if subject and not audit.lines:
        raise Refused(Code.NOT_FOUND, f"namespace {session.namespace!r} has no chain {quoted(subject)}")
    if common.json:
        found = [each._asdict() for each in breaks]
        print_json(
            {"intact": not breaks, "entries": audit.lines, "chains": len(audit.heads), "breaks": found}
        )
    else:
        say(*(f"{each.subject or 'log'}, line {each.line}: {each.cause}" for each in breaks))
        size = f"{count(audit.lines, 'entry', 'entries')} in {count(len(audit.heads), 'chain')}"
        say(f"BROKEN: {count(len(breaks), 'break')} among {size}." if breaks else f"INTACT: {size}.")
    return EXIT_REFUSED if breaks else 0
