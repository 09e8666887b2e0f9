"""Commands that give and check proof: `evidence`, `verify`, `checkpoint`, `keys` and `epoch`."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from attestream import verify as verifier
from attestream.verifying import CannotUse, keys_in, policy_in
from attestream_contracts.api.queries import GetCheckpoint, GetEvidence, GetKeys
from attestream_contracts.claims.events import LabelQuery
from attestream_contracts.errors import quoted
from attestream_contracts.limits import MAX_INLINE_FIELD_BYTES, MAX_LABEL_FILTERS
from attestream_contracts.proof import checkpoint as notes
from attestream_contracts.proof.checkpoint import VerifierKey, stated_in
from attestream_contracts.proof.evidence import Keys, NewEpoch, Signed
from attestream_contracts.proof.verification import RunSummary
from attestream_contracts.proof.wording import period_of
from attestream_contracts.text import count
from attestream_contracts.times import absolute, parse_time
from attestream_services.cli.common import DEFAULTS, Common, Json, Repeated, RunId, UsageError, as_usage
from attestream_services.cli.files import Input, Output, streamed_to, write_output
from attestream_services.cli.printing import EXIT_UNREACHABLE, complain, escape_controls, print_json, say
from attestream_services.formats.bundle import BundleWriter
from attestream_services.formats.evidence import EvidenceWriter
from attestream_services.formats.vouching import Vouching
from attestream_services.ops.session import whoami


async def evidence(
    run: RunId | None = None,
    /,
    *,
    output: Output = None,
    tree: bool = False,
    label: Repeated = (),
    since: str | None = None,
    until: str | None = None,
    content: Annotated[bool | None, Parameter(negative="--no-content")] = None,
    attachments: bool = False,
    policy: Path | None = None,
    common: Common = DEFAULTS,
) -> int:
    """Write one file with which anyone can check a run, or all the runs with a label, offline.

    Args:
        tree: The run's ancestors and descendants too.
        label: In place of a run: a bundle of every run with this KEY=VALUE. May be repeated.
        since: Of a bundle: the runs that began at or after this time, and those below them.
        until: Of a bundle: the runs that began before this time, and those below them.
        content: What was said. A run's evidence has it, and a bundle has not, unless you ask otherwise.
        attachments: Large and private fields too. A later erasure cannot reach the file.
        policy: The auditor's policy file. Nothing is written unless it passes under that.
    """
    if (run is None) != bool(label) or (label and tree) or (run and (since or until)):
        raise UsageError("name a run, with or without --tree; or give --label, with any --since and --until")
    if attachments and content is False:
        raise UsageError("attachments are content; leave out --attachments or --no-content")
    query = _label_query(label, since, until) if label else None
    with as_usage(CannotUse):
        auditors = policy_in(policy) if policy else None
    to_stdout = output is None or str(output) == "-"
    summary = RunSummary() if common.json and not to_stdout else None
    async with common.connect() as session:
        vouching = Vouching(session.client, session.namespace, auditors)
        writer: BundleWriter | EvidenceWriter
        if query:
            writer = BundleWriter(vouching, query, content=bool(content or attachments))
        else:
            asked = GetEvidence(
                run=run or "", tree=tree, attachments=attachments, content=content is not False
            )
            writer = EvidenceWriter(session.client, session.namespace, asked, summary, vouching)
        with streamed_to(output) as write:
            async with aclosing(writer.pieces()) as pieces:
                async for piece in pieces:
                    write(escape_controls(piece) if to_stdout else piece)
    if summary:
        print_json(writer.proven if isinstance(writer, BundleWriter) else summary.proven(writer.checks))
    elif not to_stdout:
        say(*_written(writer, output, attachments))
    if vouching.problem and not policy:
        complain(f"the file lacks cosignatures, and may fail under a policy: {vouching.problem}")
        return EXIT_UNREACHABLE
    return 0


def _label_query(options: Sequence[str], since: str | None, until: str | None) -> LabelQuery:
    labels: dict[str, str] = {}
    for option in options:
        key, sign, value = option.encode(errors="backslashreplace").decode().partition("=")
        if not (key and sign):
            raise UsageError(f"--label {quoted(option)} must be KEY=VALUE, such as customer=c-1")
        if labels.setdefault(key, value) != value:
            raise UsageError(f"no run has two values of the label {quoted(key)}; write a bundle for each")
    if len(labels) > MAX_LABEL_FILTERS:
        raise UsageError(f"a bundle is limited to {MAX_LABEL_FILTERS} labels")
    with as_usage(before="--since or --until: "):
        since, until = (
            None if each is None else parse_time(absolute(each, datetime.now(UTC))).key
            for each in (since, until)
        )
    if since and until and since >= until:
        raise UsageError("--since must be before --until")
    return LabelQuery(labels, since, until)


def _written(writer: EvidenceWriter | BundleWriter, output: Path | None, attachments: bool) -> Iterator[str]:
    if isinstance(writer, BundleWriter):
        bundle = writer.proven
        entries, runs, size, origin = bundle.entries, bundle.run_count, bundle.size, bundle.origin
    else:
        checks = writer.checks
        entries, runs = checks.entries, len(checks.manifest.runs)
        size, origin = checks.checkpoint.size, checks.checkpoint.origin
    held = f"{count(entries, 'entry', 'entries')} of {count(runs, 'run')}"
    yield f"Wrote {output}: {held}, as of line {size:,} of {origin}."
    if isinstance(writer, BundleWriter):
        yield f"It covers the period {period_of(bundle)}."
        if bundle.content.withheld and not writer.content:
            yield "It has no content; --content adds it."
    elif writer.left_out:
        why = ", erased, lost or another run's" if attachments else "; --attachments adds them"
        yield f"Left out {count(writer.left_out, 'attachment')}{why}."


def verify(
    file: Input,
    /,
    *,
    key: Repeated = (),
    policy: Path | None = None,
    checkpoint: Annotated[tuple[Path, ...], Parameter(show_default=False)] = (),
    not_before: str | None = None,
    html: Path | None = None,
    json: Json = False,
) -> int:
    """Check an evidence file or a bundle. It needs no broker, network or home.

    Args:
        file: What `attestream evidence` wrote, or - for standard input.
        key: A verifier key that you trust, or a file of them. May be repeated.
        policy: A file that names the keys, witnesses and monitors that you trust.
        checkpoint: One that you kept: evidence from before it is refused. May be repeated.
        not_before: Refuse evidence that was witnessed before this time.
        html: Also write a report for people to this file.
    """
    with as_usage(CannotUse):
        return verifier.run(file, key, policy, checkpoint, not_before, html, json)


def trusted_keys(options: Sequence[str]) -> list[VerifierKey]:
    with as_usage(CannotUse):
        return [key for option in options for key in keys_in(option)]


async def checkpoint(*, output: Output = None, common: Common = DEFAULTS) -> None:
    """Print a signed checkpoint that covers every write so far. Keep it out of the operator's reach."""
    signed = await common.read(GetCheckpoint())
    stated = stated_in(signed.checkpoint)
    what = f"{count(stated.size, 'line')} of {stated.origin}"
    _hand_over(common, signed.checkpoint, _as_json(signed), output, what)


async def keys(*, rotate: bool = False, output: Output = None, common: Common = DEFAULTS) -> None:
    """Print the ledger's verifier keys, newest first. They serve every namespace.

    Args:
        rotate: First make a new signing key, and destroy the old one. What it signed still verifies.
    """
    async with common.connect(broker_for="keys --rotate" if rotate else None) as session:
        answer = await (session.tell_notary("rotate", {}, Keys) if rotate else session.read(GetKeys()))
    text = "".join(f"{key}\n" for key in answer.keys)
    _hand_over(common, text, answer, output, count(len(answer.keys), "key"))


async def epoch(*, reason: str, common: Common = DEFAULTS) -> None:
    """Have the notary sign a namespace's log as it is now, under a new origin. This cannot be undone.

    Args:
        reason: What happened to the log. It is recorded there, for every auditor to read.
    """
    if not 0 < len(reason.strip()) <= MAX_INLINE_FIELD_BYTES:
        raise UsageError("--reason must say, in a few sentences, what happened to the log")
    reason, by = (text.encode(errors="backslashreplace").decode() for text in (reason, whoami()))
    async with common.connect(broker_for="epoch") as session:
        signed = await session.tell_notary("epoch", NewEpoch(session.namespace, reason, by), Signed)
    stated = stated_in(signed.checkpoint)
    common.show(
        _as_json(signed),
        f"Began epoch {stated.epoch} of the namespace {stated.namespace}, with {count(stated.size, 'line')}.",
        f"The reason is recorded on epoch/{stated.epoch}. Auditors need a new checkpoint.",
    )


def _hand_over(common: Common, text: str, answer: object, output: Path | None, what: str) -> None:
    """Byte for byte, whatever the terminal's encoding: a signature covers it."""
    if output:
        write_output(output, text.encode())
    if output or common.json:
        common.show(answer, f"Wrote {output}: {what}.")
    else:
        sys.stdout.buffer.write(text.encode())


def _as_json(signed: Signed) -> dict[str, object]:
    stated = stated_in(signed.checkpoint)
    facts = {"origin": stated.origin, "epoch": stated.epoch, "size": stated.size}
    return {**facts, "root": notes.to_base64(stated.root), "checkpoint": signed.checkpoint}
