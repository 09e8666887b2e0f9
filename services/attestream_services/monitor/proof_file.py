"""The file that proves misconduct: a line of JSON, and for a fault of the log, the log up to that fault."""

import os
import sqlite3
from codecs import BOM_UTF8
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

import msgspec

from attestream_contracts.errors import cause_of
from attestream_contracts.jsontext import encode
from attestream_contracts.log.entry import UNREADABLE
from attestream_contracts.proof.checkpoint import Checkpoint, Invalid, VerifierKey
from attestream_contracts.proof.misconduct import MISCONDUCT_FORMAT, Misconduct, Prefix, describe_fork
from attestream_services.monitor.checks import SCHEMA, CannotCheck, Fault, LogChecker


def write_proof(path: Path, sides: list[Prefix], pages: Iterable[Sequence[bytes]] = ()) -> None:
    draft = path.with_suffix(".tmp")
    with draft.open("wb") as file:
        file.write(encode(Misconduct(MISCONDUCT_FORMAT, sides)) + b"\n")
        file.writelines(line + b"\n" for page in pages for line in page)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def check_proof(pages: Iterator[list[bytes]], trusted: Collection[VerifierKey]) -> str:
    """What the file proves, worked out from signed bytes alone. Raises `Invalid` if that is nothing."""
    first, *rest = next(pages, [b""])
    try:
        header = msgspec.json.decode(first.removeprefix(BOM_UTF8), type=Misconduct)
    except UNREADABLE as error:
        raise Invalid(f"it is not a monitor's proof that this version reads ({cause_of(error)})") from None
    sides = [side.open(trusted) for side in header.sides]
    if len(sides) == 2:
        return describe_fork(*sides)
    return _fault_in(filter(None, chain([rest], pages)), sides[0])


def _fault_in(pages: Iterable[list[bytes]], signed: Checkpoint) -> str:
    with closing(sqlite3.connect("")) as db:  # a temporary file
        db.executescript(SCHEMA)
        checker, found = LogChecker(db, signed.origin), list[Exception]()
        for lines in pages:
            checker = LogChecker(db, signed.origin)
            checker.add(lines)
            try:
                checker.check()
            except (Fault, CannotCheck) as fault:
                found.append(fault)
        if (checker.tree.size, checker.tree.root()) != (signed.size, signed.root):
            raise Invalid(f"its lines are not the {signed.size:,} that the ledger signed")
    if not found or isinstance(found[0], CannotCheck):
        raise Invalid(f"this version cannot check {found[0]}" if found else "its lines break no rule")
    return f"the ledger signed a log of {signed.origin}, and {found[0]}"
