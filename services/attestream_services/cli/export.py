"""`attestream export`. It is apart from `import`, so that neither loads the other's formats."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from attestream_services.cli.common import Common, Namespace, UsageError
from attestream_services.cli.files import streamed_to
from attestream_services.cli.printing import EXIT_REFUSED, complain
from attestream_services.cli.runs import EVERY_RUN, Filters
from attestream_services.ops.export import Format, History, export_content, export_pieces


async def export(
    *,
    format: Format = "jsonl",
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
    filters: Filters = EVERY_RUN,
    content: Annotated[bool | None, Parameter(negative="--no-content")] = None,
    history: History | None = None,
    namespace: Namespace = None,
) -> int:
    """Write the stored lines, the runs or a profile's history out for other tools.

    Args:
        format: jsonl is the stored lines; csv and prov-json are runs; steps is their steps as CSV; cp7 is
            the history of --profile.
        output: Write to this file, which appears only once it is whole.
        content: Give each line of jsonl all its content, private and large fields too. With --label that is
            the default, and other customers' content is left out.
        history: Which of a profile's two histories cp7 writes; else axis.
    """
    if format == "cp7" and (replace(filters, profile=()) != EVERY_RUN or filters.profile[1:]):
        raise UsageError("cp7 is a profile's whole history; of the filters, it takes only --profile, once")
    if format != "cp7" and history:
        raise UsageError("--history goes with --format cp7")
    if format != "jsonl" and content is not None:
        raise UsageError("--content and --no-content go with --format jsonl")
    opens = format == "jsonl" and (bool(filters.label) if content is None else content)
    runs, written, is_whole = filters.query(), 0, True

    def write(piece: bytes) -> None:
        nonlocal written
        written += 1
        send(piece)

    async with Common(namespace=namespace).connect() as session:
        with streamed_to(output, private=opens) as send:
            if opens:
                is_whole = await export_content(session, runs, write, complain)
            else:
                async for piece in export_pieces(session, format, runs, history or "axis", complain):
                    write(piece)
    if not written:
        complain(f"nothing in namespace {session.namespace} matches, so the export is empty")
    return 0 if is_whole else EXIT_REFUSED
