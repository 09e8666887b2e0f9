"""The monitor as a C2SP tlog-witness. It answers only for the namespaces that it follows."""

import asyncio
from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any

from litestar import Litestar, Request, Response, get, post
from litestar.params import FromPath

from attestream_contracts.errors import Refused
from attestream_contracts.limits import KIB
from attestream_contracts.proof import merkle
from attestream_contracts.proof.checkpoint import Checkpoint, Invalid, read_origin, split_note, stated_in
from attestream_contracts.proof.cosignature import AddCheckpoint, read_add_checkpoint
from attestream_services.monitor.follower import Alarm, Follower, Outdated, Unsigned

MAX_REQUEST_BYTES = 128 * KIB
MAX_QUEUED_S = 5.0


class _Refusal(Exception):
    def __init__(self, status: int, text: str) -> None:
        self.status, self.text = status, text


def witness_app(followers: Mapping[str, Follower], on_alarm: Callable[[Alarm], object]) -> Litestar:
    @post("/add-checkpoint")
    async def add_checkpoint(request: Request[Any, Any, Any]) -> Response[str]:
        try:
            return _text(200, await _cosign(followers, await request.body()))
        except _Refusal as refusal:
            return _text(refusal.status, f"{refusal.text}\n")
        except (Refused, Unsigned, Outdated, Invalid, TimeoutError) as fault:
            return _text(503, f"the monitor cannot check this now: {str(fault) or 'it is catching up'}\n")
        except Alarm as alarm:
            on_alarm(alarm)
            return _text(422, f"{alarm}\n")

    @get("/{origin_hash:str}/checkpoint")
    async def checkpoint(origin_hash: FromPath[str]) -> Response[str]:
        for follower in followers.values():
            note = follower.mirror.place.cosigned
            if note and sha256(stated_in(note).origin.encode()).hexdigest() == origin_hash:
                return _text(200, note)
        return _text(404, "nothing of that origin is cosigned\n")

    return Litestar(
        [add_checkpoint, checkpoint],
        request_max_body_size=MAX_REQUEST_BYTES,
        openapi_config=None,
        logging_config=None,
    )


def _text(status: int, text: str) -> Response[str]:
    content_type = "text/x.tlog.size" if status == 409 else "text/plain; charset=utf-8"
    return Response(text, status_code=status, media_type="text/plain", headers={"content-type": content_type})


async def _cosign(followers: Mapping[str, Follower], body: bytes) -> str:
    try:
        asked = read_add_checkpoint(body)
        origin = split_note(asked.note)[0].partition("\n")[0]
    except Invalid as fault:
        raise _Refusal(400, f"the request cannot be read: {fault}") from None
    try:
        follower = followers[read_origin(origin)[1]]
    except (Invalid, KeyError):
        raise _Refusal(404, "the monitor does not follow this origin") from None
    try:
        signed = await follower.open(asked.note)
    except Invalid as fault:
        raise _Refusal(403, f"the checkpoint is not taken: {fault}") from None
    await asyncio.wait_for(follower.turn.acquire(), MAX_QUEUED_S)
    try:
        _check_request(follower, asked, signed)
        return await follower.cosign(asked.note, signed)
    finally:
        follower.turn.release()


def _check_request(follower: Follower, asked: AddCheckpoint, signed: Checkpoint) -> None:
    if follower.is_closed(signed):
        raise _Refusal(404, "this origin has given way to another")
    old_size, held = asked.old_size, follower.cosigned_size(signed.origin)
    if signed.origin == follower.mirror.place.origin:  # whatever else is wrong, a fork is not passed over
        follower.compare(asked.note, signed, old_size, asked.proof)
    if old_size > signed.size:
        raise _Refusal(400, "the old size exceeds the checkpoint's")
    if old_size != held:
        raise _Refusal(409, str(held))
    if old_size:
        old_root = follower.mirror.tree.root_at(old_size)
        holds = merkle.proves_consistency(asked.proof, old_size, old_root, signed.size, signed.root)
    else:
        holds = not asked.proof
    if not holds:
        raise _Refusal(422, "the consistency proof does not hold")
