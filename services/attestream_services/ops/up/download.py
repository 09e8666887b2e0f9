"""The two sources of a nats-server program: Debian's package, and the makers' release.

Each takes an empty folder, puts the program somewhere inside it, and says where.
"""

import hashlib
import io
import platform
import subprocess
import tarfile
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

VERSION = "v2.15.1"
BASE_URL = "https://github.com/nats-io/nats-server/releases/download"
SILENCE_TIMEOUT_S = 60
GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64", "armv7l": "arm7", "armv6l": "arm6", "i686": "386"}

SUITE = "forky"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
STEP_TIMEOUT_S = 600

# Read after the machine's configuration, so its proxies still apply. Its update hooks expect root.
APT_CONF = """
#clear APT::Update;
APT::Update::Error-Mode "any";
APT::Default-Release "";
Acquire::Languages "none";
"""


class Unavailable(Exception):
    """One route to nats-server failed. Another may still work."""


def fetch_debian_package(scratch: Path, suite: str = SUITE) -> Path:
    """The packages of Debian 12 and 13 are too old. Debian 14's needs only glibc 2.34, and runs on both."""
    return unpack_debian_package("nats-server", scratch, suite) / "usr/sbin/nats-server"


def unpack_debian_package(package: str, scratch: Path, suite: str = SUITE) -> Path:
    """Whichever version a suite has by now, from the machine's own mirror, unpacked without root."""
    # Another vendor's repository can pass for a mirror here, but not the check against Debian's keyring.
    failures = []
    for number, mirror in enumerate(_mirrors()):
        try:
            return _unpack_from(mirror, package, suite, scratch / str(number))
        except Unavailable as error:
            failures.append(str(error))
    raise Unavailable("; ".join(failures) or "apt's sources name no Debian mirror")


def _mirrors() -> list[str]:
    """The repositories that apt reads this release's `main` from, even if it has never been updated."""
    codename = platform.freedesktop_os_release().get("VERSION_CODENAME")
    suites = {codename, "oldstable", "stable", "testing", "unstable", "sid"}
    fields = "$(RELEASE) $(COMPONENT) $(REPO_URI)"
    targets = _run("apt-get", "indextargets", "--no-release-info", "--format", fields)
    rows = (line.split(maxsplit=2) for line in targets.splitlines())
    return list(dict.fromkeys(row[2] for row in rows if row[0] in suites and row[1] == "main"))


def _unpack_from(mirror: str, package: str, suite: str, folder: Path) -> Path:
    apt_get = _private_apt(mirror, suite, folder)
    _run(*apt_get, "update")
    _run(*apt_get, "download", package, cwd=folder)
    _run("dpkg-deb", "--extract", *folder.glob(f"{package}_*.deb"), folder / "root")
    return folder / "root"


def _private_apt(mirror: str, suite: str, folder: Path) -> list[str]:
    """An apt-get command with sources, state and cache of its own, which leaves the machine's alone."""
    for name in ("lists/partial", "cache", "empty"):
        (folder / name).mkdir(parents=True)
    (folder / "apt.conf").write_text(APT_CONF)
    (folder / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror} {suite} main\n")
    (folder / "status").touch()
    places = {
        "Dir::Etc::SourceList": "sources.list",
        "Dir::Etc::SourceParts": "empty",
        "Dir::Etc::PreferencesParts": "empty",
        "Dir::State::Lists": "lists",
        "Dir::State::Status": "status",
        "Dir::Cache": "cache",
    }
    options = [f"--option={key}={folder / name}" for key, name in places.items()]
    return ["apt-get", "--quiet", f"--config-file={folder / 'apt.conf'}", *options]


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(
            command, cwd=cwd, capture_output=True, text=True, errors="replace", timeout=STEP_TIMEOUT_S
        )
    except subprocess.TimeoutExpired as error:
        raise Unavailable(f"{command[0]} did not finish in {STEP_TIMEOUT_S} s") from error
    if done.returncode != 0:
        raise Unavailable(f"{command[0]} failed: {' '.join(done.stderr.split())}")
    return done.stdout


def fetch_release(scratch: Path, base_url: str = BASE_URL) -> Path:
    """The makers' release, checked against the checksums that they publish with it."""
    build = build_name(platform.system(), platform.machine())
    name = f"{build}.tar.gz"
    published = _published_digest(_download(f"{base_url}/{VERSION}/SHA256SUMS"), name)
    archive = _download(f"{base_url}/{VERSION}/{name}")
    actual = hashlib.sha256(archive).hexdigest()
    if actual != published:
        raise Unavailable(f"{name} has the checksum {actual}, but {published} is published")
    program = scratch / "nats-server"
    program.write_bytes(_member(archive, f"{build}/nats-server"))
    program.chmod(0o755)
    return program


def build_name(system: str, machine: str) -> str:
    return f"nats-server-{VERSION}-{system.lower()}-{GO_ARCHITECTURES.get(machine, machine)}"


def _published_digest(checksums: bytes, name: str) -> str:
    for line in checksums.decode(errors="replace").splitlines():
        digest, _, listed = line.partition(" ")
        if listed.lstrip(" *") == name:
            return digest
    raise Unavailable(f"SHA256SUMS does not list {name}")


def _member(archive: bytes, name: str) -> bytes:
    # One member is read into memory, so no path in the archive decides where anything is written.
    try:
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            member = tar.extractfile(name)
            if member is None:
                raise KeyError(name)
            return member.read()
    except (KeyError, tarfile.TarError) as error:
        raise Unavailable(f"the archive holds no readable {name}") from error


def _download(url: str) -> bytes:
    try:
        with urlopen(url, timeout=SILENCE_TIMEOUT_S) as response:
            body: bytes = response.read()
    except (OSError, HTTPException) as error:
        raise Unavailable(f"cannot download {url}: {error}") from error
    return body
