"""The first release, from git's history, and the nats-server that it ran on."""

import os
import subprocess
from contextlib import suppress
from functools import partial

from platformdirs import user_cache_path

from attestream_services.ops.up.download import Unavailable, fetch_debian_package
from attestream_services.ops.up.nats_server import OLDEST_VERSION, cached
from tests.support import REPOSITORY

FIRST_RELEASE = "5d53f61"
PACKAGES = ("client", "contracts", "projections", "services")


def unpack_first_release(folder):
    """The `PYTHONPATH` with which this interpreter imports it. None if git's history does not reach it."""
    try:
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, *PACKAGES], cwd=REPOSITORY)
    except (OSError, subprocess.CalledProcessError):
        return None
    folder.mkdir(exist_ok=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    # It only named its processes with this library, which is no longer installed.
    (folder / "services" / "setproctitle.py").write_text("def setproctitle(title): ...\n")
    return os.pathsep.join(str(folder / name) for name in PACKAGES)


def find_old_nats_server():
    """The 2.10.27 of the first release, which Debian 13 has. None where that cannot be had."""
    fetch = partial(fetch_debian_package, suite="trixie")
    with suppress(Unavailable, OSError):
        return cached(user_cache_path("attestream", appauthor=False), fetch, OLDEST_VERSION)
    return None
