"""A disk for each process, which the round can fill and wipe.

Each is a tmpfs, in a mount namespace that ends with the round. Where the system allows none, they are plain
folders, and cannot be filled.
"""

import errno
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.faults.cluster import wait_until

ROOMY = "size=50%"
FILLER_BYTES = 2**20


class Disks:
    def __init__(self, folder, *, mounted=True):
        self.folder, self.prefix, self._holder, self._root = folder, [], None, Path("/")
        folder.mkdir()
        if mounted:
            with suppress(OSError, subprocess.CalledProcessError):
                self._make_namespace()

    def _make_namespace(self):
        unshare = ["unshare", "--map-root-user", "--mount"]
        subprocess.run(
            [*unshare, "mount", "-t", "tmpfs", "tmpfs", self.folder], check=True, capture_output=True
        )
        subprocess.run(["nsenter", "--version"], check=True, capture_output=True)
        self._holder = subprocess.Popen(
            [*unshare, "sh", "-c", "echo; exec cat"],  # which ends with the pipe, however the round does
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._holder.stdout.readline()
        self._root = Path(f"/proc/{self._holder.pid}/root")
        self.prefix = [
            "nsenter",
            f"--target={self._holder.pid}",
            "--user",
            "--mount",
            "--preserve-credentials",
        ]

    @property
    def can_fill(self):
        return self._holder is not None

    def add(self, name):
        """Its path, for a command that runs behind `prefix`."""
        (self.folder / name).mkdir()
        if self.can_fill:
            assert self._mount(name, ROOMY)
        return self.folder / name

    def of(self, name):
        """Its path for this process."""
        return self._root / (self.folder / name).relative_to("/")

    def _mount(self, name, options):
        command = [
            "mount",
            "-t",
            "tmpfs",
            "-o",
            options,
            "--options-mode=ignore",
            "tmpfs",
            self.folder / name,
        ]
        return subprocess.run([*self.prefix, *command], capture_output=True, check=False).returncode == 0

    def wipe(self, name, keep=()):
        for path in self.of(name).iterdir():
            if path.name not in keep:
                (shutil.rmtree if path.is_dir() else os.remove)(path)

    @contextmanager
    def full(self, name):
        def has_shrunk():  # which fails if more than that was written meanwhile
            return self._mount(name, f"remount,size={shutil.disk_usage(self.of(name)).used + FILLER_BYTES}")

        wait_until(has_shrunk)
        with (filler := self.of(name) / "filler").open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(4096))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        yield
        assert self._mount(name, f"remount,{ROOMY}")
        filler.unlink()

    def keep(self):
        """Copy them to where they are mounted, so that they outlast the round."""
        if self.can_fill:
            shutil.copytree(self.of("."), self.folder, dirs_exist_ok=True)

    def close(self):
        if self._holder:
            self._holder.communicate()
