"""`attestream chain verify`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from attestream.verifying import CannotUse, kept_in
from attestream_contracts.claims.checking import describe
from attestream_contracts.proof.audit import Statement, read_statement
from attestream_contracts.proof.checkpoint import FIRST_EPOCH, stated_in
from attestream_contracts.text import count
from attestream_services.cli.common import DEFAULTS, Common, Repeated, UsageError, as_usage
from attestream_services.cli.files import reading
from attestream_services.cli.printing import EXIT_REFUSED, EXIT_UNREACHABLE, counting
from attestream_services.cli.proof import trusted_keys
from attestream_services.formats.saved import stored_lines
from attestream_services.ops.audit import NEWEST, CannotSpill, Findings, audit_file, audit_ledger

chain = App(name="chain")


@chain.command
async def verify(
    subject: str | None = None,
    /,
    *,
    checkpoint: Annotated[tuple[Path, ...], Parameter(show_default=False)] = (),
    key: Repeated = (),
    attachments: bool = False,
    file: Annotated[Path | None, Parameter(allow_leading_hyphen=True)] = None,
    common: Common = DEFAULTS,
) -> int:
    """Recompute every hash here, from the stored lines, and check each link, each pin and the signed root.

    Args:
        subject: Only the links of this chain, such as run/r1.
        checkpoint: A checkpoint that you kept: the log must extend it. Or an evidence file or a bundle, which
            must also lack nothing that the log holds. May be repeated.
        key: A verifier key that you trust, or a file of them. Without it, the notary is asked for its keys.
        attachments: Also fetch every attachment, and check it against its digest.
        file: Check a saved answer of GET /log, or - for standard input, offline. Needs --checkpoint and
            --key.
    """
    if subject is not None and (checkpoint or key):
        raise UsageError("a checkpoint covers a whole namespace; leave out the subject")
    if file and (attachments or not (checkpoint and key)):
        raise UsageError("--file needs --checkpoint and --key, and holds no attachments to check")
    (kept, statements), keys = _read_kept(checkpoint), trusted_keys(key)
    with as_usage(CannotSpill, after="; set TMPDIR to a folder with room"), counting("entries") as progress:
        if file:
            namespace = common.namespace or stated_in(next(iter(kept.values()))).namespace
            findings = Findings(namespace, statements)
            findings.open_notes(kept, keys)
            with reading(file):
                audit_file(stored_lines(file), findings, progress)
        else:
            findings = await common.run(audit_ledger, subject, kept, statements, keys, attachments, progress)
    common.show(_as_json(findings), *_as_text(findings))
    if findings.break_count or findings.is_partial:
        return EXIT_REFUSED
    return EXIT_UNREACHABLE if findings.outage else 0


def _read_kept(paths: tuple[Path, ...]) -> tuple[dict[str, str], dict[str, Statement]]:
    """The signed checkpoints, and what the evidence among the files says. No signature is checked."""
    notes, statements = {}, {}
    for path in paths:
        with as_usage(CannotUse), kept_in(path) as (note, head, rest):
            notes[name := f"the checkpoint in {path}"] = note
            if head:
                statements[name] = read_statement(head, rest)
    return notes, statements


def _as_json(findings: Findings) -> dict[str, object]:
    return {
        "intact": not (findings.break_count or findings.outage or findings.is_partial),
        "partial": findings.is_partial,
        "opened": findings.opened,
        "entries": findings.entries,
        "chains": findings.chains,
        "pins": findings.pins,
        "attachments": findings.attachments,
        "extends": [{"origin": each.origin, "size": each.size} for each in findings.signed.values()],
        "breaks": [] if findings.is_partial else [each._asdict() for each in findings.breaks],
        "break_count": findings.break_count,
        "incomplete": findings.outage,
    } | ({} if findings.unsigned is None else {"unsigned": findings.unsigned})


def _as_text(findings: Findings) -> Iterator[str]:
    for each in findings.breaks:
        yield f"{each.subject or 'log'}{f', line {each.line}' if each.line else ''}: {each.cause}"
    if (unlisted := findings.break_count - len(findings.breaks)) > 0:
        yield f"…and {count(unlisted, 'more break')}."
    yield from _remarks(findings)
    size = f"{count(findings.entries, 'entry', 'entries')} in {count(findings.chains, 'chain')}"
    if findings.break_count:
        yield f"BROKEN: {count(findings.break_count, 'break')} among {size}."
    elif findings.opened and not findings.excusable:
        yield f"PARTIAL: the stored lines of {size} are intact, and the content beside them is not checked."
    elif findings.is_partial:
        yield f"Checked: every link within these chains, and {count(findings.pins, 'pin')} between them."
        yield (
            f"Not checked: the signed root, where each chain ends, and {count(findings.loose_pins, 'pin')} "
            "of other chains. For those, save all of GET /log, or use `attestream evidence --label`."
        )
        yield f"PARTIAL: {size}, linked without a break. It is a filtered export, or a log that lost lines."
    else:
        yield f"INCOMPLETE: no break among {size}." if findings.outage else f"INTACT: {size}."


def _remarks(findings: Findings) -> Iterator[str]:
    for name, each in findings.signed.items():
        if name != NEWEST:
            yield f"The log extends {name}, of {count(each.size, 'line')}."
        elif each.epoch != FIRST_EPOCH:
            yield f"This is epoch {each.epoch}; the chain epoch/{each.epoch} says why an operator began it."
    for name, stated in findings.statements.items():
        yield f"The evidence with {name} lists all that the log then held of {describe(stated.query)}."
    if findings.unsigned:
        yield f"No checkpoint covers the last {count(findings.unsigned, 'line')}."
    if findings.opened:
        entries = count(findings.opened, "entry", "entries")
        yield f"Of {entries} with content, only the line in `stored` was checked; evidence proves content."
    if findings.outage:
        yield f"The signed root was not checked: {findings.outage}."
    intact, absent, unread = findings.attachments.values()
    if intact or absent:
        yield f"Attachments: {intact:,} intact, {absent:,} erased or lost."
    if unread:
        how = "--attachments does" if findings.unsigned is None else "a file holds only their digests"
        yield f"Did not read {count(unread, 'attachment')}; {how}."
