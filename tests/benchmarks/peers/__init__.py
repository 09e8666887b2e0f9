"""Other people's programs, in an environment of their own."""

import json
import subprocess
import sys
from pathlib import Path

from tests.benchmarks import Skipped, require
from tests.benchmarks.systems import Burst
from tests.benchmarks.workload import BATCH_EVENTS

HERE = Path(__file__).parent
REQUIREMENTS = HERE / "requirements.txt"
NAMES = ("arize-phoenix", "eventsourcing")


class Peers:
    """`folder` is None where none was named."""

    def __init__(self, folder):
        self._folder = folder and folder.absolute()

    @property
    def python(self):
        return self._folder / "bin/python"

    @property
    def _stamp(self):
        return self._folder / "made-from"

    @property
    def installed(self):
        return (
            bool(self._folder)
            and self._stamp.exists()
            and self._stamp.read_text() == REQUIREMENTS.read_text()
        )

    def install(self):
        if not self.installed:
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", self._folder], check=True)
            pip = [sys.executable, "-m", "pip", "--python", self.python, "--disable-pip-version-check"]
            subprocess.run([*pip, "install", "--quiet", "-r", REQUIREMENTS], check=True, stdout=sys.stderr)
            self._stamp.write_text(REQUIREMENTS.read_text())

    def require(self):
        if not self.installed:
            raise Skipped("The peers are not installed; `--peers FOLDER --install-peers` installs them.")

    def versions(self):
        pins = [line.split(" ")[0].split("==") for line in REQUIREMENTS.read_text().splitlines()]
        return [" ".join(pin) for pin in pins if pin[0] in NAMES and self.installed]

    def save_events(self, database, events):
        command = [self.python, "-I", HERE / "save_events.py", database, str(BATCH_EVENTS)]
        done = subprocess.run(command, input=json.dumps(events), capture_output=True, text=True)
        require(done.returncode == 0, f"eventsourcing failed: {done.stderr}")
        outcome = json.loads(done.stdout)
        require(
            outcome["stored"] == len(events), f"eventsourcing stored {outcome['stored']:,} of {len(events):,}"
        )
        require(outcome["synced"], "eventsourcing does not sync each commit on this SQLite")
        return Burst(len(events), outcome["seconds"])
