"""Trace files on disk. A reader sees the old file or the new one, never a part of either."""

import errno
import os
from pathlib import Path, PurePosixPath


class TraceFiles:
    """Paths are relative to the home, and begin with the trace root, which itself may be a link."""

    def __init__(self, home: Path) -> None:
        self._home = home

    def write(self, path: str, text: str, *, final: bool) -> None:
        file, draft = self._locate(path)
        file.parent.mkdir(parents=True, exist_ok=True)
        # The draft's name is fixed, so the write that follows a crash also clears up after it.
        draft.unlink(missing_ok=True)
        try:
            with draft.open("xb") as stream:
                stream.write(text.encode())
                if final:  # no later write would mend what a power cut did to it
                    stream.flush()
                    os.fsync(stream.fileno())
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)

    def remove(self, path: str, *, written: bool) -> None:
        file, draft = self._locate(path)
        draft.unlink(missing_ok=True)
        if written:
            file.unlink(missing_ok=True)

    def _locate(self, path: str) -> tuple[Path, Path]:
        """The file and its draft. Neither is ever opened through a link: one is replaced, one is new."""
        root, *folders, name = PurePosixPath(path).parts
        folder = Path(os.path.realpath(self._home / root), *folders)
        if Path(os.path.realpath(folder)) != folder:
            raise OSError(errno.ELOOP, "a folder on the way is a symbolic link", str(folder))
        return folder / name, folder / f".{name}.tmp"
