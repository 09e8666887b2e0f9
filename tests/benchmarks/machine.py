"""What Linux says about the machine and about processes."""

import os
import platform
import re
import subprocess
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tests.support import REPOSITORY

PROC = Path("/proc")


class Memory(NamedTuple):
    """In MiB. PSS divides a shared page among its users, and RSS counts it for each."""

    pss: float
    rss: float


def family(pid):
    """A process and all its descendants."""
    children = {}
    for stat in PROC.glob("[0-9]*/stat"):
        with suppress(OSError):  # it has ended
            parent = int(stat.read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    found = [pid]
    for member in found:
        found += children.get(member, ())
    return found


def memory(pids):
    text = "".join((PROC / f"{pid}/smaps_rollup").read_text() for pid in pids)
    return Memory(*(_kib(text, name) / 1024 for name in ("Pss", "Rss")))


def _kib(text, name):
    return sum(map(int, re.findall(rf"^{name}: +(\d+) kB", text, re.MULTILINE)))


def cpu_seconds(pid):
    """Of the threads that it has now. `stat` counts in hundredths of a second, which is too coarse."""
    return sum(int(each.read_text().split()[0]) for each in PROC.glob(f"{pid}/task/*/schedstat")) / 1e9


def bytes_under(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _output(*command):
    with suppress(OSError):
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    return ""


def _file_system(folder):
    mounts = [line.split()[1:3] for line in (PROC / "mounts").read_text().splitlines()]
    above = [(len(point), kind) for point, kind in mounts if folder.resolve().is_relative_to(point)]
    return max(above, default=(0, "an unknown file system"))[1]


def describe_machine(folder):
    model = re.search(r"^model name\s*: (.*)", (PROC / "cpuinfo").read_text(), re.MULTILINE)
    gib = _kib((PROC / "meminfo").read_text(), "MemTotal") / 1024**2
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{gib:.0f} GiB, Linux {platform.release()}, data on {_file_system(folder)}, "
        f"load average {os.getloadavg()[0]:.1f} at the start"
    )


def describe_versions(nats_server):
    commit = _output("git", "-C", REPOSITORY, "describe", "--always", "--dirty")
    return [
        f"attestream {version('attestream')}" + (f" ({commit})" if commit else ""),
        f"Python {platform.python_version()}",
        _output(nats_server, "--version").replace(": v", " "),
        *(f"{name} {version(name)}" for name in ("nats-py", "msgspec", "opentelemetry-sdk")),
    ]
