"""Runs `scenarios` in the frameworks' environment: in one process, since importing them takes seconds."""

import os
import shlex
import subprocess

import pytest

from tests.frameworks import HERE, REQUIREMENTS, frameworks_python, frameworks_variables


@pytest.mark.timeout(900)
def test_the_scenarios_pass_on_the_real_frameworks(stack):
    chosen = shlex.split(os.environ.get("SCENARIOS", ""))
    command = [frameworks_python(), "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen]
    env = stack.env | frameworks_variables() | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=HERE / "scenarios", env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_frameworks_are_pinned_and_no_address_is():
    pins = [line for line in REQUIREMENTS.read_text().splitlines() if not line.startswith("#")]
    assert pins
    assert [pin for pin in pins if "==" not in pin.partition(";")[0] or "://" in pin] == []
