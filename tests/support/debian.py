"""A program from the machine's own Debian sources, with the libraries and fonts it lacks, without root."""

import shlex
import subprocess
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

STEP_TIMEOUT_S = 900
FONTS = "fonts-liberation"
LIBRARIES = ("lib/*-linux-*", "usr/lib/*-linux-*", "usr/lib/*-linux-*/pulseaudio")

# The machine's hooks expect root. Its list of installed packages is read, and never written.
APT_CONF = """
#clear APT::Update;
#clear DPkg::Pre-Invoke;
#clear DPkg::Post-Invoke;
Debug::NoLocking "true";
Acquire::Languages "none";
"""
FONTS_CONF = """<fontconfig>
<dir prefix="relative">usr/share/fonts</dir>
<alias><family>monospace</family><prefer><family>Liberation Mono</family></prefer></alias>
<match><edit name="family" mode="append_last"><string>Liberation Sans</string></edit></match>
<cachedir prefix="xdg">fontconfig</cachedir>
</fontconfig>
"""


class NotFetched(Exception):
    pass


def fetched_program(package, program, cache, beside=()):
    """A script that starts `program`, a path inside the package. It is fetched into `cache` on first use.

    The packages `beside` it are fetched even if they are installed, for a program that looks next to itself.
    """
    folder = cache / package
    if not folder.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache, prefix="fetch-") as scratch:
            root = _unpack([package, *beside, FONTS], Path(scratch))
            if not (root / program).exists():
                raise NotFetched(f"the package {package} has no {program}")
            _write_launcher(root, folder, program)
            with suppress(OSError):  # another process was first
                root.rename(folder)
    return folder / "launch"


def _unpack(packages, scratch):
    for name in ("lists/partial", "archives/partial"):
        (scratch / name).mkdir(parents=True)
    (scratch / "apt.conf").write_text(APT_CONF)
    apt_get = ["apt-get", "--quiet", f"--config-file={scratch / 'apt.conf'}"]
    apt_get += [f"--option=Dir::State::Lists={scratch / 'lists'}", f"--option=Dir::Cache={scratch}"]
    with suppress(NotFetched):  # if an unrelated source fails, the download may still work
        _run(*apt_get, "update")
    _run(*apt_get, "install", "--download-only", "--reinstall", "--no-install-recommends", "--yes", *packages)
    for archive in (scratch / "archives").glob("*.deb"):
        # A newer C library would not fit the machine's loader, and the installed one is of the same release.
        if not archive.name.startswith("libc6_"):
            _run("dpkg-deb", "--extract", archive, scratch / "root")
    return scratch / "root"


def _write_launcher(root, folder, program):
    libraries = [folder / each.relative_to(root) for place in LIBRARIES for each in root.glob(place)]
    settings = {"LD_LIBRARY_PATH": ":".join(map(str, libraries)), "FONTCONFIG_FILE": folder / "fonts.conf"}
    command = shlex.join(
        ["env", *(f"{name}={value}" for name, value in settings.items()), str(folder / program)]
    )
    (root / "fonts.conf").write_text(FONTS_CONF)
    (root / "launch").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (root / "launch").chmod(0o755)


def _run(*command):
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=STEP_TIMEOUT_S
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NotFetched(str(error)) from error
    if done.returncode != 0:
        raise NotFetched(f"{command[0]} failed: {' '.join(done.stderr.split())}")
