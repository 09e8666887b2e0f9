"""`attestream chain verify`."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from attestream._evidence import fetch_content, served_keys
from attestream_contracts.audit import Break, ChainAudit, RootAudit
from attestream_contracts.checkpoint import FIRST_EPOCH, Checkpoint, open_checkpoint
from attestream_contracts.entry import split_lines
from attestream_contracts.errors import OUTAGES, Code, Refused, quoted
from attestream_contracts.queries import GetCheckpoint, ReadLines
from attestream_contracts.signing import Invalid, VerifierKey
from attestream_services.cli.common import (
    DEFAULTS,
    EXIT_REFUSED,
    EXIT_UNREACHABLE,
    Common,
    Session,
    UsageError,
    connect,
    count,
    print_json,
    progress_bar,
    say,
)
from attestream_services.cli.spill import Spill
from attestream_services.cli.trust import kept_note, trusted_keys

MAX_LISTED_BREAKS = 1000
NEWEST = "the notary's checkpoint"

chain = App(name="chain", help="Audit the ledger.")


@dataclass
class Findings:
    breaks: list[Break] = field(default_factory=list)
    break_count: int = 0
    extended: dict[str, Checkpoint] = field(default_factory=dict)
    """The checkpoints that the log was found to extend, by what to call them."""
    attachments: dict[str, int] = field(default_factory=lambda: {"intact": 0, "absent": 0, "unread": 0})
    outage: str | None = None
    """Why the notary's checkpoint could not be checked."""

    def add(self, found: Break) -> None:
        self.break_count += 1
        if found.line is None or len(self.breaks) < MAX_LISTED_BREAKS:
            self.breaks.append(found)

    def add_of_log(self, cause: str) -> None:
        self.add(Break(None, None, None, cause))


@chain.command
async def verify(
    subject: str | None = None,
    /,
    *,
    checkpoint: Annotated[tuple[Path, ...], Parameter(show_default=False)] = (),
    key: Annotated[tuple[str, ...], Parameter(show_default=False)] = (),
    attachments: bool = False,
    common: Common = DEFAULTS,
) -> int:
    """Recompute every hash here, from the stored lines, and check each link, each pin and the signed root.

    Parameters
    ----------
    subject
        Only the links of this chain, such as run/r1.
    checkpoint
        A checkpoint that you kept, or an evidence file: the log must extend it. May be repeated.
    key
        A verifier key that you trust, or a file of them. Without it, the notary is asked for its keys.
    attachments
        Also fetch every attachment, and check it against its digest.
    """
    if subject is not None and (checkpoint or key):
        raise UsageError("a checkpoint covers a whole namespace; leave out the subject")
    kept, keys, findings = {str(path): kept_note(path) for path in checkpoint}, trusted_keys(key), Findings()
    async with connect(common) as session:
        # Before the log is read, so that the log must hold all that they cover.
        signed = await _checkpoints(session, kept, keys, findings) if subject is None else {}
        roots = RootAudit(signed.values())
        audit = await _audit(session, subject, roots, findings, read_attachments=attachments)
    if subject and not audit.lines:
        raise Refused(Code.NOT_FOUND, f"namespace {session.namespace!r} has no chain {quoted(subject)}")
    for name, each in signed.items():
        if fault := roots.fault(each):
            findings.add_of_log(f"against {name}, of epoch {each.epoch}, {fault}")
        else:
            findings.extended[name] = each
    if common.json:
        print_json(_as_json(audit, findings))
    else:
        say(*_as_text(audit, findings))
    return EXIT_REFUSED if findings.break_count else EXIT_UNREACHABLE if findings.outage else 0


async def _checkpoints(
    session: Session, kept: dict[str, str], keys: list[VerifierKey], findings: Findings
) -> dict[str, Checkpoint]:
    notes = {f"the checkpoint in {path}": note for path, note in kept.items()}
    try:
        newest = await session.client.ask(session.namespace, GetCheckpoint())
        keys = keys or await served_keys(session.client, session.namespace)
    except Refused as refusal:
        if refusal.code not in OUTAGES:
            raise
        findings.outage = refusal.message
    else:
        notes[NEWEST] = newest.checkpoint
        if newest.problem:
            findings.add_of_log(newest.problem)
    signed = {}
    for name, note in notes.items() if keys else ():
        try:
            checkpoint, _ = open_checkpoint(note, keys)
            if checkpoint.namespace != session.namespace:
                raise Invalid(f"it is about the namespace {checkpoint.namespace!r}, not this one")
            signed[name] = checkpoint
        except Invalid as fault:
            findings.add_of_log(f"{name} cannot be accepted: {fault}")
    return signed


async def _audit(
    session: Session, subject: str | None, roots: RootAudit, findings: Findings, *, read_attachments: bool
) -> ChainAudit:
    try:
        with closing(Spill()) as memory, progress_bar() as progress:
            audit = ChainAudit(session.namespace, memory, pins=subject is None)
            bar = progress.add_task("entries", total=None)
            async for page, _ in session.client.pages(session.namespace, ReadLines(subject=subject)):
                for line in split_lines(page) if page else ():
                    roots.add(line)
                    if found := audit.check(line):
                        findings.add(found)
                    await _check_attachments(session if read_attachments else None, audit, findings)
                progress.update(bar, completed=audit.lines)
    except sqlite3.OperationalError as error:
        raise UsageError(
            f"cannot write a temporary file ({error}); set TMPDIR to a folder with room"
        ) from None
    return audit


async def _check_attachments(session: Session | None, audit: ChainAudit, findings: Findings) -> None:
    """Those of the last line. Without a session they are only counted."""
    if audit.last is None:
        return
    entry, notes = audit.last
    for name, attachment in notes.attachments.items():
        if attachment.inherited:
            continue
        try:
            content = session and await fetch_content(session.client, session.namespace, attachment.digest)
        except Refused as refusal:
            if refusal.code != Code.CHAIN_DAMAGED:
                raise
            cause = f"the attachment {quoted(name)} of entry {entry.seq} does not match its digest"
            findings.add(Break(audit.lines, entry.subject, entry.seq, cause))
        else:
            findings.attachments["intact" if content else "absent" if session else "unread"] += 1


def _as_json(audit: ChainAudit, findings: Findings) -> dict[str, object]:
    return {
        "intact": not (findings.break_count or findings.outage),
        "entries": audit.lines,
        "chains": audit.chains,
        "pins": audit.pins,
        "attachments": findings.attachments,
        "extends": [{"origin": each.origin, "size": each.size} for each in findings.extended.values()],
        "breaks": [each._asdict() for each in findings.breaks],
        "break_count": findings.break_count,
        "incomplete": findings.outage,
    }


def _as_text(audit: ChainAudit, findings: Findings) -> Iterator[str]:
    for each in findings.breaks:
        yield f"{each.subject or 'log'}{f', line {each.line}' if each.line else ''}: {each.cause}"
    if unlisted := findings.break_count - len(findings.breaks):
        yield f"…and {count(unlisted, 'more break')}."
    yield from _remarks(findings)
    size = f"{count(audit.lines, 'entry', 'entries')} in {count(audit.chains, 'chain')}"
    if findings.break_count:
        yield f"BROKEN: {count(findings.break_count, 'break')} among {size}."
    else:
        yield f"INCOMPLETE: no break among {size}." if findings.outage else f"INTACT: {size}."


def _remarks(findings: Findings) -> Iterator[str]:
    for name, each in findings.extended.items():
        if name != NEWEST:
            yield f"The log extends {name}, of {count(each.size, 'line')}."
        elif each.epoch != FIRST_EPOCH:
            yield f"This is epoch {each.epoch}; the chain epoch/{each.epoch} says why an operator began it."
    if findings.outage:
        yield f"The signed root was not checked: {findings.outage}."
    intact, absent, unread = findings.attachments.values()
    if intact or absent:
        yield f"Attachments: {intact:,} intact, {absent:,} erased or lost."
    if unread:
        yield f"Did not read {count(unread, 'attachment')}; --attachments does."
