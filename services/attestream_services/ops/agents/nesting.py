"""Which run a server is part of, when an agent has started it.

MCP clients start a server with almost no environment, so `ATTESTREAM_RUN` would be lost on the way, and
`max_depth` with it. So each agent's process is noted in a file, which a server below it finds through /proc.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from attestream.context import parse_reference
from attestream.transport.settings import RUN_VARIABLE

log = logging.getLogger(__name__)


@contextmanager
def noted(pid: int, reference: str) -> Iterator[Path | None]:
    """The note holds the run's id and bounds, and none of its content."""
    note = _write_note(pid, reference)
    try:
        yield note
    finally:
        if note:
            note.unlink(missing_ok=True)


def _write_note(pid: int, reference: str) -> Path | None:
    try:
        note, _ = _note_and_parent(pid)
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        note.write_text(reference)
    except OSError as error:
        log.warning("max_depth reaches a server below this agent only through %s: %s", RUN_VARIABLE, error)
        return None
    return note


def join_enclosing_run() -> None:
    """Put back into the environment what a client has taken out."""
    pid = os.getpid()
    with suppress(OSError):
        while pid and not os.environ.get(RUN_VARIABLE):
            note, pid = _note_and_parent(pid)
            if note.exists() and (reference := parse_reference(note.read_text())):
                os.environ[RUN_VARIABLE] = str(reference)
                os.environ.setdefault("ATTESTREAM_NAMESPACE", reference.namespace)


def _note_and_parent(pid: int) -> tuple[Path, int]:
    """The name holds the process's time of start, so a later one with its id does not take the note."""
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    # Under the user's home, and no XDG folder, because HOME is a variable that clients do pass on.
    return Path.home() / ".cache/attestream/agents" / f"{pid}-{int(fields[19])}", int(fields[1])
