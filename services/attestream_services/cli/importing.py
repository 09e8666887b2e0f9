"""`attestream import`."""

import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from attestream_contracts.subjects import NAME_RULE, is_name
from attestream_services.cli.common import (
    DEFAULTS,
    EXIT_REFUSED,
    Common,
    UsageError,
    complain,
    connect,
    count,
    print_json,
    print_table,
    progress_bar,
    say,
)
from attestream_services.importers.importer import FileReport, Status, run_import
from attestream_services.importers.reading import Options


async def import_files(
    *paths: Path, profile: str = "default", good_prefix: bool = False, common: Common = DEFAULTS
) -> int:
    """Import Tiinex trace files and episteme profile histories. Importing again adds only what is new.

    Parameters
    ----------
    paths
        Files, and folders to search for them.
    profile
        The profile that takes the changes of a history.
    good_prefix
        Of a history whose chain is broken, import the entries before the break.
    """
    if not paths:
        raise UsageError("name the files or folders to import")
    if not is_name(profile):
        raise UsageError(f"--profile must be {NAME_RULE}")
    async with connect(common) as session:
        with progress_bar() as bar:
            task = bar.add_task("")

            def progress(stage: str, done: int, total: int) -> None:
                bar.update(task, description=stage, completed=done, total=total)

            options = Options(profile, good_prefix)
            reports = await run_import(session.client, session.namespace, paths, options, progress)
    totals = _totals(reports)
    if common.json:
        print_json({"files": reports, **totals})
    else:
        _show(reports, totals)
    _complain_of(reports)
    return EXIT_REFUSED if totals["failed"] else 0


def _totals(reports: Sequence[FileReport]) -> dict[str, int]:
    statuses = Counter(report.status for report in reports)
    added = sum(report.added for report in reports)
    return {status: statuses[status] for status in get_args(Status)} | {"added": added}


def _show(reports: Sequence[FileReport], totals: dict[str, int]) -> None:
    print_table(
        ("INTO", "STATUS", "ADDED", "FILE", "NOTES"),
        (
            (report.subject or "-", report.status, report.added, report.path, "; ".join(report.notes))
            for report in reports
        ),
    )
    parts = ", ".join(f"{totals[status]:,} {status}" for status in get_args(Status) if totals[status])
    say("", f"{count(len(reports), 'file')}: {parts}. Added {count(totals['added'], 'event')}.")


def _complain_of(reports: Sequence[FileReport]) -> None:
    sys.stdout.flush()  # so that the causes come last, also in a pipe
    for report in reports:
        for problem in report.problems:
            complain(f"{report.path}: {problem.message}")
