"""One part of the long round: `python -m tests.faults`. `CONTRIBUTING.md` explains it."""

import argparse
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

from attestream_services.ops.up.nats_server import find_nats_server
from tests.faults.checker import CHECKS, check
from tests.faults.round.play import Round
from tests.faults.round.schedule import schedule
from tests.faults.round.system import Release, System
from tests.faults.round.totals import add_up, line_of
from tests.support import REPOSITORY
from tests.support.first_release import find_old_nats_server, unpack_first_release

SHOWN_FINDINGS = 5
say = partial(print, file=sys.stderr)


def read_options():
    about = "Play one part of the round of faults, and print its line of totals."
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=about)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: a new one")
    parser.add_argument("--faults", type=int, default=100, help="at least this many; default: 100")
    parser.add_argument("--events", type=int, default=1_000_000, help="at least this many; default: 1000000")
    parser.add_argument("--rate", type=int, default=3000, help="events offered a second; default: 3000")
    parser.add_argument(
        "--upgrade", action="store_true", help="begin on the first release, and upgrade under load"
    )
    parser.add_argument(
        "--add", type=argparse.FileType(), metavar="FILE", help="only add up a file of totals"
    )
    return parser.parse_args()


def first_release(folder):
    release = Release(find_old_nats_server(), unpack_first_release(folder / "first-release"))
    if not all(release):
        sys.exit("--upgrade needs git's history back to the first release, and Debian's nats-server 2.10")
    return release


def judge(seen):
    failures = check(seen)
    for name in (each.__name__ for each in CHECKS):
        findings = failures.get(name, [])
        say(f"{name:<20} {f'FAILED, {len(findings):,} times' if findings else 'ok'}")
        for finding in findings[:SHOWN_FINDINGS]:
            say(f"    {finding}")
    assert not failures, f"these checks failed: {', '.join(failures)}"


def play_part(options):
    """Whether it passed."""
    folder, began = Path(tempfile.mkdtemp(prefix="attestream-faults-")), time.monotonic()
    describe = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = subprocess.run(
        describe, cwd=REPOSITORY, capture_output=True, text=True, check=False
    ).stdout.strip()
    say(f"Seed {options.seed}. The stores and logs are in {folder}, and stay there if the part fails.")
    today = find_nats_server()
    system = System(first_release(folder) if options.upgrade else Release(today), folder)
    played, verdict = Round(system, seed=options.seed, rate=options.rate, say=say), "FAILED"
    try:
        with system:
            acts = schedule(options.seed, options.faults)
            judge(played.run(acts, options.events, today if options.upgrade else None))
        verdict = "PASSED"
        shutil.rmtree(folder)
    except Exception:  # a part that cannot finish has failed, and has its line too
        traceback.print_exc()
    print(
        line_of(played, seed=options.seed, commit=commit, seconds=time.monotonic() - began, verdict=verdict)
    )
    return verdict == "PASSED"


def main():
    options = read_options()
    if options.add:
        line, passed = add_up(options.add)
        print(line)
    else:
        passed = play_part(options)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
