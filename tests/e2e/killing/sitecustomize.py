"""On `PYTHONPATH`, it kills the projectors once at each step of an erasure, while `KILLS` is a folder."""

import os
import signal
import sys
from inspect import iscoroutinefunction
from pathlib import Path


def die_once(step):
    try:
        Path(os.environ["KILLS"], step).touch(exist_ok=False)
    except OSError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def kill_after(owner, name, step):
    real = getattr(owner, name)

    def plain(*args, **options):
        result = real(*args, **options)
        die_once(step)
        return result

    async def awaited(*args, **options):
        result = await real(*args, **options)
        die_once(step)
        return result

    setattr(owner, name, awaited if iscoroutinefunction(real) else plain)


if "projectors" in sys.orig_argv:
    from attestream_projections import projection, store
    from attestream_projections.tracefile.files import TraceFiles
    from attestream_services.runtime.jetstream import blobs
    from attestream_services.runtime.sealed.keys import Keys

    kill_after(projection, "apply_erasure", "rows blanked")
    kill_after(TraceFiles, "write", "file replaced")
    kill_after(store, "_rewrite", "store rewritten")
    kill_after(Keys, "_first", "old page left beside the new")
    kill_after(blobs, "call", "object half removed")
