"""What a command gives: its exit code, JSON, and output in which a producer's text stays text."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from attestream.transport.broker import without_secrets
from attestream_contracts.api.wire import Rejection, Result
from attestream_contracts.errors import OUTAGES
from attestream_contracts.jsontext import encode
from attestream_contracts.profiles.views import AxisRun
from attestream_contracts.runs.views import Node, RunView
from attestream_contracts.text import CONTROLS, plain, smart_truncate
from attestream_contracts.times import parse_time

if TYPE_CHECKING:  # rich is imported where it draws, so that other commands start without it
    from rich.progress import Progress

EXIT_REFUSED, EXIT_USAGE, EXIT_UNREACHABLE = 1, 2, 3
_UNLIMITED_WIDTH = 100_000


class Table(NamedTuple):
    """The first column is never folded or cut, because it holds what the next command will be given."""

    columns: Sequence[str]
    rows: Iterable[Sequence[object]]
    empty: str = ""
    """What to say in place of a table with no rows."""


class Indented(NamedTuple):
    """Text of several lines, none of which can pass for one of ours."""

    text: str


Part = str | Table | Indented | None
"""A string is one line, and None is left out."""


def say(*parts: Part) -> None:
    for part in parts:
        match part:
            case str():
                print(plain(part))
            case Table():
                _draw(part)
            case Indented(text):
                for line in text.replace("\r\n", "\n").rstrip("\n").split("\n"):
                    print(plain(f"    {line}", keep="\t"))


def report(as_json: bool, answer: object, *parts: Part) -> None:
    """Print the answer for a program, or the parts for a person."""
    return print_json(answer) if as_json else say(*parts)


def complain(first: str, *more: str) -> None:
    sys.stdout.flush()  # so that it follows what was printed before, also in a pipe
    for line in (f"attestream: {first}", *more):
        print(plain(without_secrets(line)), file=sys.stderr)


def print_json(value: Any, indent: int = 2) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(escape_controls(msgspec.json.format(encode(value), indent=indent)) + b"\n")


def escape_controls(json: bytes) -> bytes:
    # Outside strings JSON has none of these characters, and inside them an escape means the same.
    text = CONTROLS.sub(lambda found: "\n" if found[0] == "\n" else f"\\u{ord(found[0]):04x}", json.decode())
    return text.encode()


def _draw(given: Table) -> None:
    from rich import console, table, text

    grid = table.Table(*given.columns or [""], box=None, pad_edge=False, show_header=bool(given.columns))
    for row in given.rows:
        grid.add_row(*(text.Text("" if cell is None else plain(str(cell))) for cell in row))
    if given.empty and not grid.rows:
        return say(given.empty)
    for number, column in enumerate(grid.columns):
        column.no_wrap, column.overflow = number == 0, "fold"
    terminal = console.Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH)
    with terminal.capture() as drawn:
        terminal.print(grid)
    return print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def fact_table(facts: Iterable[tuple[str, str | None]]) -> Table:
    return Table((), (fact for fact in facts if fact[1]))


def offer_more(cursor: str | None, before: str = "") -> Part:
    return f"{before}For more, add --cursor {cursor}" if cursor else None


def brief(text: str, limit: int = 60) -> str:
    line = " ".join(text.split())
    return line if len(line) <= limit else f"{smart_truncate(line, limit - 1)}…"


def short_time(time: str | None) -> str:
    return parse_time(time).key[:19].replace("T", " ") if time else ""


def tallied(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts.items())


def outcome_of(run: RunView | Node | AxisRun) -> str:
    return f"{run.stop_reason} ({run.completion_claim})" if run.stop_reason else run.state or "not seen yet"


def verdict_steps(run: RunView) -> str:
    named = (
        f"{it.kind} {it.name} (step {it.number or it.step_id}) {it.why}" for it in run.verdict_steps or ()
    )
    return ", ".join(named)


def progress_bar() -> "Progress":
    """On standard error, only on a terminal, and gone when the work is done."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    label, console = TextColumn("{task.description}", markup=False), Console(stderr=True)
    columns, hidden = (label, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()), not sys.stderr.isatty()
    return Progress(*columns, console=console, transient=True, disable=hidden, redirect_stdout=False)


@contextmanager
def counting(what: str, total: int | None = None) -> Iterator[Callable[..., None]]:
    """A progress bar, as a function that takes how many are done and, once that is known, of how many."""
    with progress_bar() as progress:
        bar = progress.add_task(what, total=total)
        yield lambda done, total=None: progress.update(bar, completed=done, total=total)


def exit_code(results: Iterable[Result]) -> int:
    codes = {result.error.code for result in results if isinstance(result, Rejection)}
    return EXIT_UNREACHABLE if codes & OUTAGES else EXIT_REFUSED if codes else 0


def confirmed(question: str) -> bool:
    sys.stdout.flush()
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
