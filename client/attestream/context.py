"""The current run: within a process by `contextvars`, between processes by a header or a variable."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from attestream.transport.settings import RUN_VARIABLE
from attestream_contracts.errors import quoted
from attestream_contracts.log.subjects import NAMESPACE_PATTERN, escape, is_name, unescape
from attestream_contracts.runs.reuse import MARK_CHARS

log = logging.getLogger("attestream")

RUN_HEADER = "Attestream-Run"

_REFERENCE = re.compile(
    rf"({NAMESPACE_PATTERN})/([A-Za-z0-9_~-]+);depth=([0-9]{{1,9}})(?:;left=(-?[0-9]{{1,16}}))?(;.*)?"
)
_PARAMETER = re.compile(r";(\w+)=([^;]*)")
_MARK = re.compile(f"[0-9a-f]{{{MARK_CHARS}}}")


class Reference(NamedTuple):
    """What names a run to another process. As text: `default/r1;depth=0;left=2;bounds=none`."""

    namespace: str
    id: str
    depth: int = 0
    """How many spawned runs lie between it and its root."""
    depth_left: int | None = None
    bounds: str | None = None
    """What it imposes on its children, as `budgets` writes it. None where that is not known."""
    mark: str = ""
    """Tells a run whose id was chosen from an earlier one of that id."""
    private: tuple[str, ...] = ()

    def __str__(self) -> str:
        left = "" if self.depth_left is None else f";left={self.depth_left}"
        bounds = "" if self.bounds is None else f";bounds={self.bounds}"
        mark = self.mark and f";mark={self.mark}"
        private = f";private={','.join(map(escape, self.private))}" if self.private else ""
        return f"{self.namespace}/{escape(self.id)};depth={self.depth}{left}{bounds}{mark}{private}"


def parse_reference(text: str) -> Reference | None:
    found = _REFERENCE.fullmatch(text.strip())
    if not found or not is_name(run_id := unescape(found[2])):
        return None
    left, given = None if found[4] is None else int(found[4]), dict(_PARAMETER.findall(found[5] or ""))
    mark = given["mark"] if _MARK.fullmatch(given.get("mark", "")) else ""
    private = tuple(filter(is_name, map(unescape, re.findall(r"[A-Za-z0-9_~-]+", given.get("private", "")))))
    return Reference(found[1], run_id, int(found[3]), left, given.get("bounds"), mark, private)


def _received(text: str | None, through: str) -> Reference | None:
    reference = parse_reference(text) if text else None
    if text and not reference:
        form = "NAMESPACE/RUN_ID;depth=N, such as default/r1;depth=0"
        log.warning("%s holds %s, which names no run, and is ignored; write %s", through, quoted(text), form)
    return reference


@dataclass(slots=True)
class Scope:
    reference: Reference | None
    outer: "Scope | None" = None
    run: object = None
    """The `Run`, if its block is in this process."""
    void: bool = False
    """A generator opened it in its consumer's context, and could not take it out again."""


scope: ContextVar[Scope | None] = ContextVar("attestream_scope", default=None)


@dataclass(slots=True)
class CallMarker:
    is_open: bool = False


model_call: ContextVar[CallMarker | None] = ContextVar("attestream_model_call", default=None)
"""While it is open, a span that starts here tells of a model call that is being recorded as a step."""


def scopes() -> Iterator[Scope]:
    current = scope.get()
    while current:
        if not current.void:
            yield current
        current = current.outer


def leave(left: Scope, *, dropped: bool) -> None:
    """A dropped generator is closed in any context, and interleaved ones end in any order."""
    left.void = dropped or scope.get() is not left
    if scope.get() is left:
        scope.set(left.outer)


def enclosing() -> Iterator[tuple[Reference, object]]:
    """The runs around this code, innermost first, and last the one that started this process."""
    yield from ((each.reference, each.run) for each in scopes() if each.reference)
    if inherited := _received(os.environ.get(RUN_VARIABLE), RUN_VARIABLE):
        yield inherited, None


@contextmanager
def received(header: str | None) -> Iterator[None]:
    """Handle a request that may carry an `Attestream-Run` header: runs opened here are its children."""
    # Not nested in the present scope: a server's task may have been created inside some earlier run.
    token = scope.set(Scope(_received(header, RUN_HEADER)))
    try:
        yield
    finally:
        scope.reset(token)
