"""The files that arguments name. One that cannot be read or written is wrong usage."""

import os
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copymode
from typing import Annotated
from uuid import uuid4

from cyclopts import Parameter

from attestream_contracts.errors import Refused
from attestream_contracts.text import plain
from attestream_services.cli.common import UsageError
from attestream_services.formats.saved import name_of, read_saved

Output = Annotated[Path | None, Parameter(alias="-o", help="Write to this file.")]
Input = Annotated[Path, Parameter(allow_leading_hyphen=True)]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"cannot read {name_of(path)}: {cause}") from None
    except Refused as refusal:
        raise Refused(refusal.code, f"{name_of(path)}: {refusal.message}") from None


@contextmanager
def writing(path: Path | None) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path or 'standard output'}: {error.strerror}") from None


def read_input(path: Path) -> bytes:
    """A file's text, or standard input's for `-`: inflated, as UTF-8, with no byte order mark."""
    with reading(path):
        return read_saved(path)


def write_output(path: Path, content: bytes) -> None:
    with writing(path):
        path.write_bytes(content)


def print_document(text: str) -> None:
    if sys.stdout.isatty():
        print(plain(text, keep="\n\t"), end="")
    else:  # byte for byte, or a checksum in it would not hold
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())


@contextmanager
def streamed_to(path: Path | None, *, private: bool = False) -> Iterator[Callable[[bytes], object]]:
    """Standard output, or a file that appears only once it is whole. Pieces end between two characters.

    A new file that is `private` is for its owner alone.
    """
    with writing(path):
        if path is None or str(path) == "-":
            sys.stdout.flush()
            yield _show if sys.stdout.isatty() else sys.stdout.buffer.write
        elif path.exists() and not path.is_file():  # a pipe or a device, which must not be replaced
            with path.open("wb") as file:
                yield file.write
        else:
            target = Path(os.path.realpath(path))
            draft = target.with_name(f".{uuid4().hex}.part")
            try:
                draft.touch(0o600 if private else 0o666, exist_ok=False)
                with draft.open("wb") as file:
                    if target.exists():
                        copymode(target, draft)
                    yield file.write
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)


def _show(piece: bytes) -> None:
    print(plain(piece.decode(errors="backslashreplace").replace("\r\n", "\n"), keep="\n"), end="")
