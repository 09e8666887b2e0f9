"""The stop reason that an exception stands for."""

import asyncio
import concurrent.futures

from attestream._errors import BoundExceeded, RunCancelled
from attestream_contracts.outcome import StopReason

_CANCELLATIONS = (
    RunCancelled,
    KeyboardInterrupt,
    GeneratorExit,
    asyncio.CancelledError,
    concurrent.futures.CancelledError,
)


def reason_for(error: BaseException) -> StopReason:
    if isinstance(error, _CANCELLATIONS):
        return "user_cancelled"
    if isinstance(error, BoundExceeded):
        return error.stop_reason
    if isinstance(error, BaseExceptionGroup):
        reasons = set(map(reason_for, error.exceptions))
        return reasons.pop() if len(reasons) == 1 else "error"
    # Few libraries derive their timeouts from TimeoutError, but all of them use the word.
    return "timed_out" if any("Timeout" in kind.__name__ for kind in type(error).__mro__) else "error"


def is_clean_exit(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
