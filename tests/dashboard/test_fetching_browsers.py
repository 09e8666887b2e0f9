"""A machine without a browser gets one from apt. Here apt's only source is a folder of small packages."""

import hashlib
import shutil
import subprocess

import pytest

from tests.support.debian import FONTS, NotFetched, fetched_program

pytestmark = pytest.mark.skipif(not shutil.which("apt-get"), reason="needs apt")

BROWSER = '#!/bin/sh\ncat "$LD_LIBRARY_PATH/libpaint.so" && echo "$@"\n'
PACKAGES = {
    "browser": ("Depends: libpaint\n", "usr/lib/browser/start", BROWSER),
    "libpaint": ("", "usr/lib/any-linux-gnu/libpaint.so", "painted "),
    FONTS: ("", "usr/share/fonts/sans.ttf", ""),
}


def build(source, name, depends, path, content):
    """Gives the package's record for the source's index."""
    control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: -\n{depends}Description: -\n"
    for file, text in {"DEBIAN/control": control, path: content}.items():
        (written := source / name / file).parent.mkdir(mode=0o755, parents=True)
        written.write_text(text)
        written.chmod(0o755)
    subprocess.run(["dpkg-deb", "--build", source / name], check=True, capture_output=True)
    archive = (source / f"{name}.deb").read_bytes()
    digest = hashlib.sha256(archive).hexdigest()
    return f"{control}Filename: {name}.deb\nSize: {len(archive)}\nSHA256: {digest}\n"


@pytest.fixture
def source(tmp_path, monkeypatch):
    folder = tmp_path / "source"
    records = [build(folder, name, *parts) for name, parts in PACKAGES.items()]
    (folder / "Packages").write_text("\n".join(records))
    (folder / "sources.list").write_text(f"deb [trusted=yes] copy:{folder} ./\n")
    (folder / "status").touch()
    (folder / "apt.conf").write_text(f'Dir::Etc "{folder}";\nDir::State::Status "{folder}/status";\n')
    monkeypatch.setenv("APT_CONFIG", str(folder / "apt.conf"))
    return folder


def test_a_browser_is_fetched_once_and_runs_with_the_libraries_that_it_needs(source, tmp_path):
    launcher = fetched_program("browser", "usr/lib/browser/start", tmp_path / "a cache")
    assert subprocess.check_output([launcher, "a page"], text=True) == "painted a page\n"
    (source / "browser.deb").unlink()
    assert fetched_program("browser", "usr/lib/browser/start", tmp_path / "a cache") == launcher


@pytest.mark.parametrize(
    ("package", "cause"), [("absent", "apt-get failed.*absent"), ("browser", "has no bin/x")]
)
def test_a_fetch_that_fails_says_why_and_leaves_nothing_to_be_taken_for_a_browser(
    source, tmp_path, package, cause
):
    with pytest.raises(NotFetched, match=cause):
        fetched_program(package, "bin/x", tmp_path / "cache")
    assert list((tmp_path / "cache").iterdir()) == []
