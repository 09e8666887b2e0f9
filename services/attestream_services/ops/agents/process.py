"""One run of a declared agent, from its start to its stop. It blocks, so it runs in a thread."""

import os
import time
from pathlib import Path
from tempfile import TemporaryFile
from threading import Event
from typing import IO, NamedTuple

from attestream import Ledger, Run
from attestream.transport.link import ignoring
from attestream.transport.settings import RUN_VARIABLE
from attestream_contracts.errors import OUTAGES, Code
from attestream_contracts.jsontext import decode_typed, encode
from attestream_contracts.limits import KIB
from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.runs.bounds import bounds_of, narrowed, overspent
from attestream_contracts.runs.contract import Breach, Call, step_breaches
from attestream_contracts.runs.events import RunStarted
from attestream_contracts.runs.fold import NOT_RUN
from attestream_services.ops.agents.nesting import noted
from attestream_services.ops.process import Group, ending_in_words

GRACE_S = 3.0
"""Between TERM and KILL. A client kills its server about four seconds after it has hung up."""
MAX_OUTPUT_BYTES = 32 * KIB


class Job(NamedTuple):
    command: list[str]
    cwd: Path
    input: str
    timeout_s: float
    abandoned: Event
    """Set once nobody waits for the run."""


def carry_out(ledger: Ledger, run: Run, job: Job) -> int | None:
    """Gives the command's exit code, if it ran. An agent that stops its run itself has the last word."""
    code = None
    with ignoring(Code.RUN_ALREADY_STOPPED), run, TemporaryFile() as given, TemporaryFile() as output:
        given.write(job.input.encode())
        given.seek(0)
        env = os.environ | run.env | {"ATTESTREAM_RUN_ID": run.id}
        try:
            group = Group(job.command, env, cwd=job.cwd, stdin=given, stdout=output)
        except OSError as error:
            run.stop("error", f"cannot run {job.command[0]} in {job.cwd}: {error.strerror}")
            return None
        with noted(group.id, env[RUN_VARIABLE]):
            status, interruption = _supervise(ledger, run, job, group)
        code = status if status >= 0 else 128 - status
        reason, why = _ending(ledger, run, job, status, interruption)
        said = _end_of(output)
        summary = said if reason == "completed" and said else "\n\n".join(filter(None, (why, said)))
        run.stop(reason, summary, result={"exit_code": code})
    return code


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


def _ending(ledger: Ledger, run: Run, job: Job, status: int, interruption: str | None) -> tuple[str, str]:
    if interruption == "timed_out":
        return interruption, f"The command was ended after its timeout_s of {job.timeout_s:g}."
    if interruption or run.cancelled:
        return "user_cancelled", ending_in_words(status)
    breach = _last_refusal(ledger, run.id)
    if breach and breach.stop_reason and (status or breach.stop_reason == "budget_exhausted"):
        return breach.stop_reason, f"{ending_in_words(status)} Its last step was refused: {breach.message}."
    return "error" if status else "completed", ending_in_words(status)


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
