"""A stream of bytes, to standard output or to a file that appears only once it is whole."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copymode
from uuid import uuid4

from attestream_services.cli.common import UsageError, plain

Write = Callable[[bytes], object]


@contextmanager
def streamed_to(path: Path | None) -> Iterator[Write]:
    """Each piece must end between two characters."""
    try:
        if path is None or str(path) == "-":
            sys.stdout.flush()
            yield _show if sys.stdout.isatty() else sys.stdout.buffer.write
        elif path.exists() and not path.is_file():  # a pipe or a device, which must not be replaced
            with path.open("wb") as file:
                yield file.write
        else:
            with _replacing(Path(os.path.realpath(path))) as write:
                yield write
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot write {path or 'standard output'}: {error.strerror}") from None


def _show(piece: bytes) -> None:
    print(plain(piece.decode(errors="backslashreplace").replace("\r\n", "\n"), keep="\n"), end="")


@contextmanager
def _replacing(path: Path) -> Iterator[Write]:
    draft = path.with_name(f".{uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():
                copymode(path, draft)
            yield file.write
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
