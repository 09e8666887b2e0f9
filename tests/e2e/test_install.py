import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests.support import REPOSITORY
from tests.support.stack import Stack


def install_wheel(folder):
    """An environment that holds the built wheel, and borrows its dependencies from this one."""
    (wheel,) = WheelBuilder(str(REPOSITORY)).build(directory=str(folder), versions=["standard"])
    venv.create(folder, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    subprocess.run([*pip, "install", "--quiet", "--no-index", "--no-deps", wheel], check=True)
    # Python does not read the .pth files of a folder that a .pth file adds, so the checkout stays unseen.
    (site_packages,) = folder.glob("lib/python*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


def test_a_wheel_installed_outside_the_checkout_runs_up(tmp_path, nats_server, monkeypatch):
    environment = tmp_path / "environment"
    install_wheel(environment)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    where = "import attestream_services; print(attestream_services.__file__)"
    imported = subprocess.check_output([environment / "bin/python", "-c", where], text=True)
    assert Path(imported.strip()).is_relative_to(environment)

    with Stack(tmp_path, nats_server, command=[environment / "bin/attestream"]) as stack:
        assert stack.http.get("/readyz").status_code == 200
        assert stack.cli("runs").returncode == 0
        assert stack.stop() == 0
