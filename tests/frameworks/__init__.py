"""The agent frameworks, in an environment of their own: their pins must not decide the product's."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
REQUIREMENTS = HERE / "requirements.txt"

_NO_UPLOADS = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LOGFIRE_SEND_TO_LOGFIRE": "false",
}


def frameworks_python():
    """The environment's interpreter. It is made once, inside the environment that runs the tests."""
    folder = Path(os.environ.get("FRAMEWORKS_ENV") or Path(sys.prefix, "frameworks")).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    python, stamp, wanted = folder / "bin/python", folder / "made-from", REQUIREMENTS.read_text()
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != wanted:
            stamp.unlink(missing_ok=True)
            subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
            sync = [sys.executable, "-m", "uv", "pip", "sync", "--quiet", "--python", python, REQUIREMENTS]
            subprocess.run(sync, check=True)
            stamp.write_text(wanted)
    return python


def frameworks_variables(model_url=None):
    """For a program in that environment: this checkout's SDK, a mock model, and no upload to a vendor."""
    paths = (REPOSITORY / "client", REPOSITORY / "contracts", REPOSITORY)
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONDONTWRITEBYTECODE": ""}
    variables |= {"OPENAI_API_KEY": "mock", "NO_PROXY": "127.0.0.1"}
    return variables | _NO_UPLOADS | ({"OPENAI_BASE_URL": model_url} if model_url else {})
