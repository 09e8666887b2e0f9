"""The row about auditing: the CPU time of `attestream chain verify --file`, and of `attestream monitor`."""

import time
from hashlib import sha256

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import ReadLines
from attestream_contracts.log.entry import split_lines
from attestream_contracts.proof.checkpoint import FIRST_EPOCH, Checkpoint
from attestream_services.formats.saved import stored_lines
from attestream_services.monitor.follower import Trust
from attestream_services.monitor.monitor import load_key, open_monitor
from attestream_services.ops.audit import Findings, audit_file
from tests.benchmarks import require
from tests.benchmarks.figures import Figure, Target, by_turns
from tests.benchmarks.systems import NAMESPACE
from tests.benchmarks.workload import BATCH_EVENTS, lanes
from tests.support.forging import root_of


async def _stored_lines(lab):
    async with lab.ledger_alone() as system:
        await system.append(lanes(lab.size(50_000), size=BATCH_EVENTS, at_once=4))
        return b"".join([page async for page, _ in system.client.pages(NAMESPACE, ReadLines())])


async def _monitor(lab):
    """Over HTTP, from the log's first line, with all that it writes to disk."""
    async with lab.own_stack() as (stack, system):
        events = (await system.append(lanes(lab.size(50_000), size=BATCH_EVENTS, at_once=4))).events
        await system.settle()

        async def following(_):
            folder = lab.new_folder()
            async with Client.for_user(Settings(home=folder, url=stack.http_url)) as client:
                with open_monitor(client, folder, load_key(folder, None), [NAMESPACE], Trust()) as monitor:
                    began = time.process_time()
                    size = (await monitor.once(*monitor.followers)).size
                    seconds = time.process_time() - began
            require(size == events, f"{events} events were sent, and the monitor checked {size}")
            return size / seconds

        (ours,) = await by_turns(lab.rounds, following, warm_up=False)
    what = "a monitor's checks, for each second of its CPU time"
    return Figure("verify-monitor", what, "/s", ours, target=Target(7000, of_ratio=False))


async def verify(lab):
    file = lab.new_folder() / "log.jsonl"
    file.write_bytes(await _stored_lines(lab))
    lines = split_lines(file.read_bytes())
    checkpoint = Checkpoint("bench", NAMESPACE, FIRST_EPOCH, len(lines), root_of(lines))

    async def auditing(_):
        began, findings = time.process_time(), Findings(NAMESPACE, signed={"the checkpoint": checkpoint})
        audit_file(stored_lines(file), findings, lambda _: None)
        fault = findings.breaks
        seconds = time.process_time() - began
        require(
            not fault and findings.entries == checkpoint.size == len(lines),
            f"the log does not verify: {fault}",
        )
        return len(lines) / seconds

    async def hashing(_):
        began = time.process_time()
        for line in lines:
            sha256(line).digest()
        return len(lines) / (time.process_time() - began)

    ours, theirs = await by_turns(lab.rounds, auditing, hashing)
    what = "checking chains and root, from a file of stored lines"
    return [
        Figure("verify", what, "/s", ours, "`hashlib.sha256` alone over the same lines", theirs, Target(0.2)),
        await _monitor(lab),
    ]
