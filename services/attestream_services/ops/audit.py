"""Auditing a log from its stored lines: every hash, link and pin, and the signed root."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from operator import is_not
from typing import NamedTuple, TypeVar

import msgspec

from attestream.transport.reading import attachment_if_kept
from attestream_contracts.api.queries import GetCheckpoint, ReadLines
from attestream_contracts.errors import OUTAGES, Code, Refused, quoted
from attestream_contracts.log.entry import Commit, Linked, entry_hash
from attestream_contracts.proof.audit import Break, ChainAudit, LoosePin, RootAudit, Statement, omissions
from attestream_contracts.proof.checkpoint import Checkpoint, Invalid, VerifierKey, open_checkpoint
from attestream_projections.notary import NotaryProjection, Tree
from attestream_services.formats.exporters.opened import stored_line
from attestream_services.formats.vouching import served_keys
from attestream_services.ops.session import Session

MAX_LISTED_BREAKS = 1000
MAX_HELD_ITEMS = 5000
NEWEST = "the notary's checkpoint"

ValueT = TypeVar("ValueT")
Progress = Callable[[int], None]
Keys = list[VerifierKey]
Notes = dict[str, str]
"""Signed checkpoints, by what to call them."""


class CannotSpill(Exception):
    """The audit's temporary file cannot be written."""


class Named(NamedTuple):
    """An attachment, and where the log names it."""

    line: int
    entry: Linked
    name: str
    digest: str


@dataclass
class Findings:
    namespace: str
    statements: dict[str, Statement] = field(default_factory=dict)
    """What the files say that came with checkpoints, by the same names. After the audit, each is true."""
    signed: dict[str, Checkpoint] = field(default_factory=dict)
    """The checkpoints that hold so far, by what to call them. After the audit, the log extends each."""
    entries: int = 0
    chains: int = 0
    pins: int = 0
    breaks: list[Break] = field(default_factory=list)
    break_count: int = 0
    attachments: dict[str, int] = field(default_factory=lambda: {"intact": 0, "absent": 0, "unread": 0})
    outage: str | None = None
    """Why the notary's checkpoint could not be checked."""
    unsigned: int | None = None
    """Of a file: the lines after the last that a checkpoint covers."""
    is_partial: bool = False
    """The file has only sound chains of runs, and fewer lines than were signed: as an export by a filter.

    Or some of its entries are opened.
    """
    opened: int = 0
    """Entries of an export with content. Only the stored line that each carries can be checked."""
    only_runs: bool = True
    loose_pins: int = 0
    excusable: int = 0
    """The breaks that such an export has."""

    def add(self, found: Break, *, excusable: bool = False) -> None:
        self.break_count += 1
        self.excusable += excusable or isinstance(found, LoosePin)
        if not (found.line or found.subject) or len(self.breaks) < MAX_LISTED_BREAKS:
            self.breaks.append(found)

    def add_of_log(self, cause: str, *, excusable: bool = False) -> None:
        self.add(Break(None, None, None, cause), excusable=excusable)

    def open_notes(self, notes: Notes, keys: Keys) -> None:
        for name, note in notes.items():
            try:
                checkpoint, _ = open_checkpoint(note, keys)
                if checkpoint.namespace != self.namespace:
                    raise Invalid(f"it is about the namespace {checkpoint.namespace!r}, not this one")
                self.signed[name] = checkpoint
            except Invalid as fault:
                self.add_of_log(f"{name} cannot be accepted: {fault}")


def audit_file(pages: Iterable[list[bytes]], findings: Findings, progress: Progress) -> None:
    """Check saved lines, offline, against the checkpoints in `findings`."""
    covered = max((each.size for each in findings.signed.values()), default=0)
    with _auditing(findings, pins=True) as check:
        for lines in pages:
            stored = list(map(stored_line, lines))
            findings.opened += sum(map(is_not, stored, lines))
            findings.attachments["unread"] += len(check(stored))
            progress(findings.entries)
    findings.unsigned = max(0, findings.entries - covered)
    if findings.only_runs and 0 < findings.entries < covered and findings.excusable == findings.break_count:
        findings.is_partial, findings.pins = True, findings.pins - findings.loose_pins
        findings.breaks = [each for each in findings.breaks if not isinstance(each, LoosePin)]
        findings.break_count = 0
    findings.is_partial |= findings.opened > 0 and not findings.break_count


async def audit_ledger(
    session: Session,
    subject: str | None,
    kept: Notes,
    statements: dict[str, Statement],
    keys: Keys,
    attachments: bool,
    progress: Progress,
) -> Findings:
    """Check the links of one chain; or the whole namespace, against `kept` and the notary's checkpoint."""
    findings = Findings(session.namespace, statements)
    if subject is None:  # before the log is read, so that the log must hold all that the checkpoints cover
        await _open_checkpoints(session, kept, keys, findings)
    with _auditing(findings, pins=subject is None) as check:
        async for lines, _ in session.lines(ReadLines(subject=subject)):
            if attachments:
                await _check_attachments(session, check(lines), findings)
            else:
                findings.attachments["unread"] += len(check(lines))
            progress(findings.entries)
    if subject and not findings.entries:
        raise Refused(Code.NOT_FOUND, f"namespace {session.namespace!r} has no chain {quoted(subject)}")
    return findings


async def _open_checkpoints(session: Session, notes: Notes, keys: Keys, findings: Findings) -> None:
    try:
        newest = await session.client.ask(session.namespace, GetCheckpoint())
        keys = keys or await served_keys(session.client, session.namespace)
    except Refused as refusal:
        if refusal.code not in OUTAGES:
            raise
        findings.outage = refusal.message
    else:
        notes = notes | {NEWEST: newest.checkpoint}
        if newest.problem:
            findings.add_of_log(newest.problem)
    if keys:
        findings.open_notes(notes, keys)


@contextmanager
def _auditing(findings: Findings, *, pins: bool) -> Iterator[Callable[[list[bytes]], list[Named]]]:
    """A function that takes the next lines, and gives the attachments that they name. Roots come last."""

    def check(lines: list[bytes]) -> list[Named]:
        hashes, named = list(map(entry_hash, lines)), []
        roots.add(hashes)
        if lines and index and index.size < needed:
            index.grow([Commit(0, "", b"\n".join(lines) + b"\n")])
        for line, line_hash in zip(lines, hashes, strict=True):
            if found := audit.check(line, line_hash):
                findings.add(found)
            if findings.only_runs and audit.last:
                findings.only_runs = audit.last[0].subject.startswith(("run/", "otel/"))
            if audit.last and audit.last[1].attachments:
                entry, notes = audit.last
                own = ((name, each) for name, each in notes.attachments.items() if not each.inherited)
                named += [Named(audit.lines, entry, name, each.digest) for name, each in own]
        findings.entries, findings.chains, findings.pins = audit.lines, audit.chains, audit.pins
        findings.loose_pins = audit.loose_pins
        return named

    roots, files = RootAudit(findings.signed.values()), ExitStack()
    needed = max((each.checkpoint.size for each in findings.statements.values()), default=0)
    try:
        with files:
            audit = ChainAudit(findings.namespace, lambda kind: Spill(kind, files), pins=pins)
            index = _temporary_tree(findings.namespace, files) if findings.statements else None
            yield check
            _check_roots(findings, roots)
            if index:
                _check_statements(findings, index)
    except sqlite3.OperationalError as error:
        raise CannotSpill(f"cannot write a temporary file ({error})") from None


def _temporary_tree(namespace: str, files: ExitStack) -> Tree:
    db = files.enter_context(closing(sqlite3.connect("")))
    db.executescript(NotaryProjection.schema)
    return Tree(db, namespace)


def _check_roots(findings: Findings, roots: RootAudit) -> None:
    for name, each in list(findings.signed.items()):
        if fault := roots.fault(each):
            cause = f"against {name}, of epoch {each.epoch}, {fault}"
            findings.add_of_log(cause, excusable=findings.entries < each.size)
            del findings.signed[name]


def _check_statements(findings: Findings, index: Tree) -> None:
    """Only under a checkpoint that the log extends."""
    for name, stated in list(findings.statements.items()):
        wrong = list(omissions(stated, index)) if name in findings.signed else None
        for subject, seq, how in wrong or ():
            findings.add(Break(None, subject, seq, f"the evidence with {name} {how}"))
        if wrong != []:
            del findings.statements[name]


async def _check_attachments(session: Session, named: list[Named], findings: Findings) -> None:
    for line, entry, name, digest in named:
        try:
            content = await attachment_if_kept(session.client, session.namespace, digest)
        except Refused as refusal:
            if refusal.code != Code.CHAIN_DAMAGED:
                raise
            cause = f"the attachment {quoted(name)} of entry {entry.seq} does not match its digest"
            findings.add(Break(line, entry.subject, entry.seq, cause))
        else:
            findings.attachments["intact" if content else "absent"] += 1


class Spill(dict[str, ValueT]):
    """A `defaultdict` of any size, so that an audit's memory does not grow with the log.

    The newest items are in memory, and the rest in a temporary file that goes when `files` is closed.
    Change a value before you ask for another: that may move it to the file.
    """

    def __init__(self, kind: type[ValueT], files: ExitStack) -> None:
        self._kind, self._decoder = kind, msgspec.msgpack.Decoder(kind)
        self._db = files.enter_context(closing(sqlite3.connect("")))
        self._db.execute("CREATE TABLE items (key TEXT PRIMARY KEY, value BLOB NOT NULL)")
        self._spilt = False

    def __missing__(self, key: str) -> ValueT:
        if len(self) >= MAX_HELD_ITEMS:
            self._spill()
        row = self._spilt and self._db.execute("SELECT value FROM items WHERE key = ?", (key,)).fetchone()
        value = self[key] = self._decoder.decode(row[0]) if row else self._kind()
        return value

    def _spill(self) -> None:
        rows = ((key, msgspec.msgpack.encode(self[key])) for key in sorted(self))
        with self._db:
            self._db.executemany("REPLACE INTO items VALUES (?, ?)", rows)
        self.clear()
        self._spilt = True
