import os
from pathlib import Path


def is_running(pid):
    """False for a zombie too: in a container, nothing may ever collect an orphan."""
    try:
        os.kill(pid, 0)
        return not Path("/proc/self").exists() or "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (ProcessLookupError, FileNotFoundError):
        return False
