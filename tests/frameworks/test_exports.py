"""The real frameworks export to a real gateway, and the runs say what their programs did."""

import json
import subprocess

from tests.frameworks import frameworks_python, frameworks_variables
from tests.support import REPOSITORY
from tests.support.recordings import told


def test_each_programs_runs_say_what_it_did(stack, api):
    exporter = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{stack.http_url}/v1/traces",
        "OTEL_EXPORTER_OTLP_TRACES_HEADERS": f"Attestream-Namespace={api.namespace}",
    }
    command = [frameworks_python(), "-m", "tests.frameworks.exporting"]
    env = stack.env | frameworks_variables() | exporter
    program = subprocess.run(command, env=env, cwd=REPOSITORY, capture_output=True, text=True)
    assert program.returncode == 0, program.stderr
    truths, found, every = json.loads(program.stdout), {}, api.read("/runs", limit=500)["runs"][::-1]
    for name, truth in truths.items():
        runs = [run for run in every if run["labels"]["scenario"] == name]
        said = told([run | api.read(f"/runs/{run['id']}/steps") for run in runs])
        said |= {"prompt": said["prompts"][0], "user": runs[0]["labels"].get("user")}
        found[name] = {key: said[key] for key in truth}
    assert len(truths) > 45
    assert found == truths
