"""`attestream-sdk`, really installed. The first test needs the package index."""

import json
import os
import subprocess
import sys
import tarfile
import tomllib
import venv
from zipfile import ZipFile

from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from tests.support import REPOSITORY

SERVICE = """
import asyncio, sys
from fastapi import FastAPI
from faststream.nats import NatsBroker, TestNatsBroker
import attestream.asgi, attestream.faststream, attestream.research, attestream.testing
from attestream import Ledger

ledger, broker = Ledger(url=sys.argv[1]), NatsBroker(middlewares=[attestream.faststream.RunMiddleware])
FastAPI().add_middleware(attestream.asgi.RunMiddleware)

@broker.subscriber("jobs")
@ledger.agent
async def work(job: str):
    return job

async def main():
    async with TestNatsBroker(broker), ledger.run(id="r"):
        await broker.publish("job", "jobs")

asyncio.run(main())
with Ledger(nats_url=sys.argv[2]) as over_nats:
    assert ledger.flush()
    print(*(run.role for run in over_nats.runs(parent="r")))
"""
AUDITOR = """
import sys, pathlib, attestream
print(attestream.verify_evidence(sys.argv[1], pathlib.Path(sys.argv[2])).runs[0].id)
"""


def build(builder, source, folder):
    (built,) = builder(str(source)).build(directory=str(folder), versions=["standard"])
    return built


def modules_of(wheel):
    with ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


def test_it_records_beside_other_pins_and_verifies_with_its_extra(tmp_path, stack, namespace, cli):
    wheel = build(WheelBuilder, REPOSITORY / "client", tmp_path)
    venv.create(tmp_path / "clean", symlinks=True)
    python = tmp_path / "clean/bin/python"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env["ATTESTREAM_HOME"] = str(tmp_path / "home")

    def run(*command):
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True)

    def install(*wanted):
        pip = sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check"
        return json.loads(run(*pip, "install", "-qq", "--no-compile", "--report=-", *wanted))["install"]

    assert len(install(f"{wheel}[verify]")) <= 10
    install(wheel, "fastapi==0.115.*", "faststream[nats]==0.6.*")
    assert run(python, "-c", SERVICE, stack.http_url, stack.nats_url) == "work\n"

    assert cli("evidence", "r", "--output", str(tmp_path / "evidence.json")).code == 0
    (tmp_path / "keys").write_text(cli("keys").out)
    assert run(python, "-c", AUDITOR, "evidence.json", "keys") == "r\n"
    files = REPOSITORY / "tests/contracts/evidence"
    given = files / "bundle.jsonl", "--policy", files / "policy.txt", "--html", "report.html"
    assert "checked by a monitor" in run(python, "-m", "attestream.verify", *given)
    assert "Who vouches for it" in (tmp_path / "report.html").read_text()


def test_both_distributions_hold_the_same_modules_so_that_they_can_be_installed_together(tmp_path):
    with tarfile.open(build(SdistBuilder, REPOSITORY / "client", tmp_path)) as sdist:
        sdist.extractall(tmp_path / "source", filter="data")
    thin = modules_of(build(WheelBuilder, next((tmp_path / "source").iterdir()), tmp_path))
    whole = modules_of(build(WheelBuilder, REPOSITORY, tmp_path))
    shared = ("attestream/", "attestream_contracts/")
    assert thin == {name: content for name, content in whole.items() if name.startswith(shared)}
    projects = (REPOSITORY / folder / "pyproject.toml" for folder in (".", "client"))
    assert len({tomllib.loads(path.read_text())["project"]["version"] for path in projects}) == 1
