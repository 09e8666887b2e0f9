"""What goes into a reader, and what comes out."""

from pathlib import PurePath
from typing import NamedTuple

import msgspec

from attestream_contracts.submission import Event
from attestream_services.importers.file_run import FileRun


class Source(NamedTuple):
    path: PurePath
    """Absolute. A reader never opens it."""
    content: bytes
    """Recoded as UTF-8, with no byte order mark. It may still hold bytes that are not valid."""


class Options(NamedTuple):
    profile: str = "default"
    good_prefix: bool = False


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    message: str
    line: int | None = None
    """In the file, from 1."""
    index: int | None = None
    """Among the entries of a chain, from 0. Blank lines have none."""
    check: str | None = None
    """The check that a chain failed, or the code with which the ledger refused an event."""


class Unreadable(Exception):
    """Nothing can be taken from the file. The message says why, and what to do."""


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    events: list[Event] = []
    """Ready to send. Each has an id that its content decides, so sending it again adds nothing."""
    lines: dict[str | None, int] = {}
    """The line that an event came from, by its id, in formats that have one for each."""
    run: FileRun | None = None
    """A run whose id and parent cannot be told from its file alone."""
    notes: list[str] = []
    """What was skipped, and whatever else the user should know."""
    problem: Problem | None = None
