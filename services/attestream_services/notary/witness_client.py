"""Asking a witness for its cosignature (C2SP tlog-witness), and saying what it needs if it refuses."""

import asyncio
import re
from collections.abc import Callable
from urllib.parse import urlsplit

from attestream.transport.http import FAILURES, Origin, Request, proxy_for
from attestream_contracts.errors import quoted
from attestream_contracts.limits import KIB
from attestream_contracts.proof.checkpoint import Invalid, VerifierKey, stated_in
from attestream_contracts.proof.cosignature import AddCheckpoint

TIMEOUT_S = 10.0
MAX_ANSWER_BYTES = 64 * KIB
MAX_OPEN_REQUESTS = 8
"""At one witness, however many namespaces there are."""


class NotCosigned(Exception):
    """The message says why, of "it", the witness."""


class WitnessClient:
    def __init__(self, url: str) -> None:
        self._url, self._origin = url, Origin(url, None, proxy_for(urlsplit(url)), None)
        self._turns = asyncio.Semaphore(MAX_OPEN_REQUESTS)

    async def add_checkpoint(
        self, note: str, key: VerifierKey, old_size: int, prove: Callable[[int], list[bytes]]
    ) -> str:
        """Its signature lines, unverified. `old_size` is a guess, which it corrects."""
        checkpoint = stated_in(note)
        for _ in range(2):
            status, answer = await self._post(AddCheckpoint(old_size, prove(old_size), note))
            if status != 409 or not re.fullmatch(r"[0-9]{1,18}\n?", answer) or int(answer) == old_size:
                break
            if (old_size := int(answer)) > checkpoint.size:
                raise NotCosigned(
                    f"it has cosigned {old_size:,} lines of {checkpoint.origin}, and this checkpoint has "
                    f"{checkpoint.size:,}; if lines were lost, put them back or run `attestream epoch`"
                )
        match status:
            case 200:
                return answer
            case 404:
                raise NotCosigned(
                    f"it does not know the origin; have its owner register {checkpoint.origin} with the "
                    f"key {key}, or check the URL {self._url}"
                )
            case 403:
                raise NotCosigned(
                    f"it does not trust the key; have its owner add {key} for the origin {checkpoint.origin}"
                )
            case 409 | 422:
                raise NotCosigned(
                    f"it refuses the history of {checkpoint.origin} ({quoted(answer.strip(), 200)}); if "
                    "lines were lost, put them back or run `attestream epoch`"
                )
        raise NotCosigned(f"it answers with the status {status}, {quoted(answer.strip(), 200)}")

    async def _post(self, body: AddCheckpoint) -> tuple[int, str]:
        headers, answer = {"User-Agent": "attestream"}, b""
        request = Request("POST", "/add-checkpoint", headers, str(body).encode(), TIMEOUT_S)
        try:
            async with self._turns, asyncio.timeout(TIMEOUT_S), self._origin.exchange(request) as connection:
                async for chunk in connection.chunks():
                    if len(answer := answer + chunk) > MAX_ANSWER_BYTES:
                        raise Invalid("its answer is too long")
                return connection.head.status, answer.decode(errors="replace")
        except (*FAILURES, Invalid) as error:
            raise NotCosigned(f"it cannot be reached at {self._url} ({str(error) or 'timed out'})") from None

    def close(self) -> None:
        self._origin.close()
