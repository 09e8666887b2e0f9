"""Recording a command as a run. It has a process group of its own, so that ending it ends all it started."""

import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from attestream import Ledger, Run
from attestream.transport.link import Unreachable, ignoring
from attestream_contracts.errors import Code, Refused, quoted
from attestream_services.ops.session import Warn

POLL_S = 0.02
START_WAIT_S = 1.0
"""A command may record into its run at once, so the run's start is sent first, if that is quick."""
EXIT_CANNOT_RUN, EXIT_NOT_FOUND = 126, 127
_TYPED = (signal.SIGINT, signal.SIGQUIT)
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGTSTP)


def start_run(ledger: Ledger, command: Sequence[str], contract: dict[str, Any]) -> Run:
    if (run_id := contract["id"]) is not None:  # the command's steps and ending must not land in another run
        try:
            ledger.get_run(run_id)
        except Refused as refusal:
            if refusal.code != Code.NOT_FOUND and not isinstance(refusal, Unreachable):
                raise
        else:
            message = f"run {quoted(run_id)} already exists; give --run a new id"
            raise Refused(Code.RUN_ALREADY_STARTED, message)
    run = ledger.run(shlex.join(command), **contract)
    ledger.flush(START_WAIT_S)
    return run


def run_command(run: Run, command: Sequence[str], grace_s: float, warn: Warn) -> int:
    """Run the command, stop the run as the command ended, and give the exit code that a shell would."""
    with run:
        try:
            group = Group(command, os.environ | run.env | {"ATTESTREAM_RUN_ID": run.id})
        except OSError as error:
            warn(message := f"cannot run {command[0]}: {error.strerror}")
            run.stop("error", message)
            return EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else EXIT_CANNOT_RUN
        status = group.wait(lambda: run.cancelled, grace_s)
        if run.cancelled or group.interrupted_by in _TYPED or status == -signal.SIGINT:
            reason = "user_cancelled"
        else:  # another signal may come from a user, a deployment or a timeout
            reason = "unknown" if group.interrupted_by else "error" if status else "completed"
        return stop_with_status(run, status, reason, ending_in_words(status))


def stop_with_status(run: Run, status: int, reason: str, summary: str, claim: str | None = None) -> int:
    """Gives the exit code that a shell would. A command that has stopped its run has the last word."""
    code = status if status >= 0 else 128 - status
    run._expect_another_stop()
    with ignoring(Code.RUN_ALREADY_STOPPED):
        run.stop(reason, summary, claim=claim, result={"exit_code": code})
    return code


def ending_in_words(status: int) -> str:
    how = f"exited with {status}" if status >= 0 else f"was ended by signal {-status}"
    return f"The command {how}."


class Group:
    """`options` are those of `Popen`. Raises `OSError` if the command cannot be run."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str], **options: Any) -> None:
        self.interrupted_by: signal.Signals | None = None
        self._process = subprocess.Popen(command, env=env, process_group=0, **options)
        self.id = self._process.pid

    def wait_in_background(self, must_end: Callable[[], bool], grace_s: float) -> int:
        """Like `wait`, in any thread. It gets no terminal or signal of ours, and leaves nothing behind."""
        try:
            while self._process.poll() is None and not must_end():
                time.sleep(POLL_S)
        finally:
            status = self._end(grace_s)
        return status

    def wait(self, must_end: Callable[[], bool], grace_s: float) -> int:
        """The exit code, or minus the signal that ended it. Meanwhile our signals are passed on to it."""
        with ExitStack() as restore:
            for number in _PASSED_ON:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    restore.callback(signal.signal, number, signal.signal(number, self._pass_on))
            restore.callback(_move_terminal, self.id, os.getpgrp())
            while (status := self._poll()) is None:
                if must_end():
                    return self._end(grace_s)
                time.sleep(POLL_S)
            return status

    def _pass_on(self, number: int, _: object) -> None:
        if number != signal.SIGTSTP:
            self.interrupted_by = signal.Signals(number)
        self._signal(number)

    def _end(self, grace_s: float) -> int:
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)
        deadline = time.monotonic() + grace_s
        while time.monotonic() < deadline and (self._process.poll() is None or self._signal(0)):
            time.sleep(POLL_S)
        self._signal(signal.SIGKILL)
        return self._process.wait()

    def _signal(self, number: int) -> bool:
        """Whether any of the group is left."""
        try:
            os.killpg(self.id, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def _poll(self) -> int | None:
        pid, status = os.waitpid(self.id, os.WNOHANG | os.WUNTRACED)
        if pid and os.WIFSTOPPED(status):
            self._resume(os.WSTOPSIG(status))
        elif pid:
            self._process.returncode = os.waitstatus_to_exitcode(status)
        return self._process.returncode

    def _resume(self, stopped_by: int) -> None:
        """Do for the group what a shell would: lend it the terminal when it asks, and pause with it."""
        if stopped_by == signal.SIGSTOP:
            return  # whoever stopped it will continue it
        if stopped_by == signal.SIGTSTP or not _move_terminal(os.getpgrp(), self.id):
            _move_terminal(self.id, os.getpgrp())
            signal.raise_signal(signal.SIGSTOP)
        self._signal(signal.SIGCONT)


def _move_terminal(holder: int, receiver: int) -> bool:
    """Make `receiver` the terminal's foreground group, if `holder` is that now."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    try:
        with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            if os.tcgetpgrp(terminal.fileno()) == holder:
                os.tcsetpgrp(terminal.fileno(), receiver)
                return True
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
