"""Measures attestream and its baselines by turns, and prints medians, ranges and ratios."""

import argparse
import math
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop

from attestream.transport.settings import Settings
from attestream_services.ops.up.nats_server import find_nats_server
from attestream_services.runtime.startup import CannotStart
from tests.benchmarks import Unsound, appends, audit, footprint, growth, history, machine, report, sdk, spans
from tests.benchmarks.figures import tell
from tests.benchmarks.lab import Lab
from tests.benchmarks.peers import Peers

# Rows that name the same function are measured together.
TABLE = {
    "single": appends.single,
    "chains": appends.chains,
    "batch": appends.batch,
    "ledger": appends.ledger,
    "otlp": spans.otlp,
    "agents": history.agents,
    "step": sdk.step,
    "verify": audit.verify,
    "notice": appends.notice,
    "rebuild": appends.rebuild,
    "disk": appends.rebuild,
    "history": history.history,
    "start": footprint.start,
    "memory": footprint.start,
}
GROWTH = {"size": growth.size, "long": growth.long_run}
ROWS = TABLE | GROWTH


def _positive(kind):
    def number(text):
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError(text)
        return value

    number.__name__ = f"positive {kind.__name__}"
    return number


def _parser():
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"{', '.join(TABLE)}; only if named: {', '.join(GROWTH)}")
    add("--rounds", type=_positive(int), default=5, metavar="N", help="samples of each side (5)")
    add("--scale", type=_positive(float), default=1, metavar="X", help="multiplies every size (1)")
    add("--in-flight", type=_positive(int), default=8, metavar="N", help="requests of 100 events at once (8)")
    add(
        "--peers",
        type=Path,
        default=os.environ.get("BENCH_PEERS") or None,
        metavar="FOLDER",
        help="the peers' environment (BENCH_PEERS)",
    )
    add("--install-peers", action="store_true", help="first install the peers there, unless they are")
    add("--data", type=Path, metavar="FOLDER", help="where to keep data meanwhile (the temporary folder)")
    add("--json", action="store_true", help="print JSON, with every sample")
    return parser


def _options():
    parser = _parser()
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    if options.install_peers and not options.peers:
        parser.error("--install-peers needs --peers FOLDER")
    if options.data and not options.data.is_dir():
        parser.error(f"--data: {options.data} is not a folder")
    if not machine.PROC.joinpath("self/smaps_rollup").exists():
        parser.error("the benchmark reads /proc, so it needs Linux")
    return options


async def _measure(lab, names):
    figures = []
    try:
        for trial in dict.fromkeys(ROWS[name] for name in names):
            began = time.monotonic()
            measured = await trial(lab)
            tell("\n".join([*map(report.row, measured), f"  ({time.monotonic() - began:.0f} s)"]))
            figures += measured
    finally:
        await lab.stop_shared()
    return figures


def _run(options):
    nats_server, peers = find_nats_server(Settings().nats_server), Peers(options.peers)
    for name in [name for name in os.environ if name.upper().startswith(("ATTESTREAM_", "OTEL_"))]:
        del os.environ[name]  # none of the load may reach a ledger or a collector of the user's
    if options.install_peers:
        tell(f"Installing the peers in {options.peers}")
        peers.install()
    os.environ["no_proxy"] = "127.0.0.1"
    with TemporaryDirectory(prefix="attestream-bench-", dir=options.data) as folder:
        setting = {
            "command": shlex.join(["./run", "bench", *sys.argv[1:]]),
            "machine": machine.describe_machine(Path(folder)),
            "versions": ", ".join([*machine.describe_versions(nats_server), *peers.versions()]),
            "samples": f"medians of {options.rounds}, with the least and the most in brackets",
        }
        lab = Lab(options, Path(folder).absolute(), nats_server, peers)
        figures = uvloop.run(_measure(lab, options.rows or TABLE))
    if mean := lab.mean_entry_bytes():
        setting["entries"] = f"{mean:.0f} stored bytes on average"
    print((report.as_json if options.json else report.as_markdown)(figures, setting))


def main():
    options = _options()
    for number in (signal.SIGINT, signal.SIGTERM):  # asyncio's own handler would wait for a blocking row
        signal.signal(number, lambda *heard: signal.default_int_handler(*heard))
    try:
        _run(options)
    except (Unsound, CannotStart, subprocess.CalledProcessError) as fault:
        sys.exit(f"bench: {fault}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
