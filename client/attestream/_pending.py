"""Waiting for receipts, which only a strict ledger does."""

import asyncio
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any

from attestream_contracts.wire import Receipt


class Recorded:
    """An event has been taken. Awaiting it is optional, and on a strict ledger waits for its receipt."""

    __slots__ = ("_receipt", "_seen")

    def __init__(self, receipt: Future[Receipt] | None) -> None:
        self._receipt = receipt
        self._seen = False

    def __await__(self) -> Generator[Any, None, None]:
        if self._receipt is not None and not self._seen:
            waiting = asyncio.wrap_future(self._receipt)
            try:
                yield from waiting
            finally:
                self._seen = not waiting.cancelled()

    def _wait(self) -> None:
        if self._receipt is not None and not self._seen:
            self._seen = True
            self._receipt.result()

    @property
    def _is_settled(self) -> bool:
        receipt = self._receipt
        return receipt is None or self._seen or (receipt.done() and receipt.exception() is None)


TAKEN = Recorded(None)
