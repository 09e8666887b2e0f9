"""One run of a declared agent, from its start to its stop. It blocks, so it runs in a thread."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from threading import Event
from typing import IO, NamedTuple

from attestream import Ledger, Run
from attestream.transport.link import ignoring
from attestream.transport.reading import RunRecord
from attestream.transport.settings import RUN_VARIABLE, STEP_BUDGET_VARIABLE
from attestream_contracts.errors import OUTAGES, Code
from attestream_contracts.jsontext import decode_typed, encode
from attestream_contracts.limits import KIB
from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.runs.bounds import bounds_of, narrowed, overspent
from attestream_contracts.runs.contract import Breach, Call, step_breaches
from attestream_contracts.runs.events import RunStarted
from attestream_contracts.runs.fold import NOT_RUN
from attestream_services.ops.agents.nesting import noted
from attestream_services.ops.process import Group, ending_in_words, stop_with_status

GRACE_S = 3.0
"""Between TERM and KILL. A client kills its server about four seconds after it has hung up."""
MAX_OUTPUT_BYTES = 32 * KIB
# `read` returns once the pipe's other end is closed, which the kernel does however this process dies.
_WATCHDOG = 'read -r _; rm -f -- "$3"; kill -s TERM -- "-$1" && sleep "$2" && kill -s KILL -- "-$1"'


class Job(NamedTuple):
    command: list[str]
    cwd: Path
    input: str
    timeout_s: float
    abandoned: Event
    """Set once nobody waits for the run."""


class Ending(NamedTuple):
    reason: str
    why: str
    claim: str | None = None


def carry_out(ledger: Ledger, run: Run, job: Job) -> int | None:
    """Gives the command's exit code, if it ran. An agent that stops its run itself has the last word."""
    with ignoring(Code.RUN_ALREADY_STOPPED), run, TemporaryFile() as given, TemporaryFile() as output:
        given.write(job.input.encode())
        given.seek(0)
        env = os.environ | run.env | {"ATTESTREAM_RUN_ID": run.id} | _step_budget(run)
        try:
            group = Group(job.command, env, cwd=job.cwd, stdin=given, stdout=output)
        except OSError as error:
            run.stop("error", f"cannot run {job.command[0]} in {job.cwd}: {error.strerror}")
            return None
        with noted(group.id, env[RUN_VARIABLE]) as note, _parent_watchdog(group, note):
            status, interruption = _supervise(ledger, run, job, group)
        reason, why, claim = _ending(ledger, run, job, status, interruption)
        said = _end_of(output)
        summary = said if reason == "completed" and said else "\n\n".join(filter(None, (why, said)))
        return stop_with_status(run, status, reason, summary, claim)
    return None


def _step_budget(run: Run) -> dict[str, str]:
    budget = run.contract.get("budget") or {}
    steps = {name: budget[name] for name in ("max_steps", "max_tool_calls") if name in budget}
    return {STEP_BUDGET_VARIABLE: encode(steps).decode()} if steps else {}


@contextmanager
def _parent_watchdog(group: Group, note: Path | None) -> Iterator[None]:
    """Ends the group and removes its note if this process is killed, since nothing else would bound it."""
    with subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, "attestream-watchdog", str(group.id), f"{GRACE_S:g}", note or ""],
        env={"PATH": os.defpath},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # a client kills its server's whole group
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _supervise(ledger: Ledger, run: Run, job: Job, group: Group) -> tuple[int, str | None]:
    """The process's status, and why it was ended, if it was."""
    deadline, interruption = time.monotonic() + job.timeout_s, None

    def must_end() -> bool:
        nonlocal interruption
        if run.cancelled or job.abandoned.is_set():
            interruption = "user_cancelled"
        elif time.monotonic() > deadline:
            interruption = "timed_out"
        return interruption is not None

    status = group.wait_in_background(must_end, GRACE_S)
    if interruption == "user_cancelled" and not run.cancelled:
        with ignoring(Code.FORBIDDEN, *OUTAGES):  # a producer may stop its run, though not ask for that
            ledger.emit(
                "run.cancel_requested", f"run/{run.id}", {"via": "mcp", "reason": "The call was ended."}
            )
    return status, interruption


def _ending(ledger: Ledger, run: Run, job: Job, status: int, interruption: str | None) -> Ending:
    if interruption == "timed_out":
        return Ending(interruption, f"The command was ended after its timeout_s of {job.timeout_s:g}.")
    exited = ending_in_words(status)
    if interruption or run.cancelled:
        return Ending("user_cancelled", exited)
    breach = _last_refusal(ledger, run.id)
    if breach and breach.stop_reason and (status or breach.stop_reason == "budget_exhausted"):
        return Ending(breach.stop_reason, f"{exited} Its last step was refused: {breach.message}.")
    opened = _runs_in_place_of_steps(ledger, run.id)
    if opened and (reason := opened[0].stop_reason) != "completed":
        how = f"stopped as {reason}" if reason else "has not stopped"
        return Ending(reason or ("error" if status else "unknown"), f"{exited} Its last run {how}.")
    if status:
        return Ending("error", exited)
    return Ending("completed", exited, opened[0].completion_claim if len(opened) == 1 else None)


def _runs_in_place_of_steps(ledger: Ledger, run_id: str) -> list[RunRecord]:
    """The last two, newest first, of an agent that opens runs. Its exit code does not say how they ended."""
    with ignoring(Code.FORBIDDEN, *OUTAGES):  # a producer's token may not list runs
        return [] if ledger.get_run(run_id).step_count else ledger.runs(parent=run_id, limit=2)
    return []


def _last_refusal(ledger: Ledger, run_id: str) -> Breach | None:
    """The bound that kept the last step from running. An exit code cannot tell that from a fault."""
    with ignoring(*OUTAGES):
        steps = ledger.steps(run_id)
        if not steps or (last := steps[-1])["status"] != "skipped":
            return None
        view, ran = ledger.get_run(run_id), [step for step in steps if step["status"] not in NOT_RUN]
        terms = narrowed(decode_typed(encode(view.contract), RunStarted), view.imposed)
        calls = sum(step["kind"] == "tool" for step in ran)
        call = Call(last["name"], last["kind"], last.get("model"), bool(last.get("mutates")), len(ran), calls)
        spent = overspent(bounds_of(terms), view.tree_usage or view.usage, to_the_limit=True)
        return next(step_breaches(terms, call, NamespaceSettings()), None) or next(spent, None)
    return None


def _end_of(output: IO[bytes]) -> str:
    start = output.seek(max(0, output.seek(0, os.SEEK_END) - MAX_OUTPUT_BYTES))
    return "…" * bool(start) + output.read(MAX_OUTPUT_BYTES).decode(errors="replace").strip()
