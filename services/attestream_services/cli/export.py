"""`attestream export`."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from attestream_contracts.entry import Damage, Head, NotAnEntry, Record, check_link, read_record, split_lines
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.events import AxisChanged, PolicyChanged
from attestream_contracts.profile import AXES, DEFAULT_PROFILE, how_to_declare
from attestream_contracts.queries import ReadLines
from attestream_contracts.subjects import chain_name
from attestream_services.cli.common import Common, Session, complain, connect, count
from attestream_services.cli.output import streamed_to
from attestream_services.exporters.cp7 import HistoryWriter
from attestream_services.importers import cp7

History = Literal["axis", "policy"]


async def export(
    *,
    format: Literal["cp7"],
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    profile: str = DEFAULT_PROFILE,
    history: History = "axis",
    namespace: str | None = None,
) -> None:
    """Write history out for other tools.

    Parameters
    ----------
    format
        cp7 is a profile's history as episteme keeps it.
    output
        Write to this file, which appears only once it is whole.
    profile
        The profile's id.
    history
        Which of a profile's two histories cp7 writes.
    namespace
        The namespace; else ATTESTREAM_NAMESPACE, else default.
    """
    async with connect(Common(namespace=namespace)) as session:
        with streamed_to(output) as write:
            async for piece in _history(session, profile, history):
                write(piece)


async def _history(session: Session, profile: str, history: History) -> AsyncIterator[bytes]:
    kind, other = (cp7.AXIS, "policy") if history == "axis" else (cp7.POLICY, "axis")
    writer, written, left_out, own_axes = HistoryWriter(kind), 0, 0, set[str]()
    async for record in _verified(session, f"profile/{profile}"):
        if isinstance(record.event, kind.data):
            yield writer.lines(record)
            written += 1
            if isinstance(record.event, AxisChanged) and record.event.axis_name not in AXES:
                own_axes.add(record.event.axis_name)
        elif isinstance(record.event, AxisChanged | PolicyChanged):
            left_out += 1
    for_the_rest = f"--history {other} exports its {count(left_out, f'{other} change')}"
    if not written:
        remedy = for_the_rest if left_out else "check --profile and --namespace"
        raise Refused(Code.NOT_FOUND, f"profile {quoted(profile)} has no {history} history; {remedy}")
    if left_out:
        complain(f"this is the {history} history of the profile; {for_the_rest}")
    if own_axes:
        complain(
            "the history has axes of your own, which episteme does not know. Before you import it into "
            "another namespace, declare them there, beside any that it has: "
            f"{how_to_declare(sorted(own_axes))}"
        )


async def _verified(session: Session, subject: str) -> AsyncIterator[Record]:
    """An export is hashed anew, which must not make a damaged chain look whole."""
    name, head = chain_name(session.namespace, subject), Head()
    async for page, _ in session.client.pages(session.namespace, ReadLines(subject=subject)):
        for line in split_lines(page) if page else ():
            try:
                record = read_record(line)
                check_link(name, head, record.entry)
            except NotAnEntry as stray:  # as the ledger does; the next link shows if an entry is missing
                complain(f"left out a line of {quoted(subject)}: {stray}; run `attestream chain verify`")
                continue
            except Damage as damage:
                message = f"{quoted(subject)} is damaged: {damage}; run `attestream chain verify`"
                raise Refused(Code.CHAIN_DAMAGED, message) from None
            head = record.head
            yield record
