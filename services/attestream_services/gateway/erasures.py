"""Erasure over HTTP: a preview, and then the erasure of just what was previewed."""

import asyncio
from hashlib import sha256

import msgspec
from litestar import post

from attestream_contracts.errors import OUTAGES, Code, Refused
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MIB
from attestream_contracts.log.erasure import ContentErased, Eraser, ErasureReason, check_reason
from attestream_services.formats.erasing import Erasing, Plan, Scope
from attestream_services.gateway.access import policy
from attestream_services.gateway.access.policy import allow
from attestream_services.gateway.request import GatewayRequest, read_body
from attestream_services.runtime import requests

SOURCE = "attestream-gateway"
REMOVAL_WAIT_S = 20


class ErasurePreview(msgspec.Struct, frozen=True):
    """What an erasure would do. `fingerprint` stands for the chains that it would touch."""

    plan: Plan
    fingerprint: str


class NewErasure(Scope, frozen=True, kw_only=True):
    """What was previewed, with that preview's `fingerprint`. The reason is recorded for ever."""

    fingerprint: str
    reason: ErasureReason
    by: Eraser | None = None


class ErasureOutcome(msgspec.Struct, frozen=True):
    """The erasure is recorded. Until it is also `removed`, the same request says how far that is."""

    plan: Plan
    removed: bool


def _fingerprint(plan: Plan) -> str:
    return sha256(encode(sorted({*plan.chains, *plan.also_held_by}))).hexdigest()


@post(
    "/erasures/preview",
    summary="What an erasure would remove and leave.",
    status_code=200,
    **allow(policy.OPERATOR),
)
async def preview_erasure(request: GatewayRequest) -> ErasurePreview:
    scope = requests.read_body(Scope, await read_body(request, MIB), "the scope of an erasure")
    plan = await Erasing(request.services, request.namespace).plan(scope)
    return ErasurePreview(plan, _fingerprint(plan))


@post("/erasures", summary="Erases what a preview showed.", status_code=200, **allow(policy.OPERATOR))
async def erase(request: GatewayRequest) -> ErasureOutcome:
    wanted = requests.read_body(NewErasure, await read_body(request, MIB), "an erasure")
    check_reason(wanted.reason)
    erasing = Erasing(request.services, request.namespace)
    plan = await erasing.plan(wanted)
    if _fingerprint(plan) != wanted.fingerprint:
        message = (
            "this would erase other chains than the preview showed, so nothing was erased; preview it again"
        )
        raise Refused(Code.TARGET_CHANGED, message)
    await erasing.record(plan, ContentErased(wanted.reason, wanted.by), SOURCE, request.caller)
    return ErasureOutcome(plan, await _is_removed(erasing, plan))


async def _is_removed(erasing: Erasing, plan: Plan) -> bool:
    try:
        await asyncio.wait_for(erasing.until_removed(plan), REMOVAL_WAIT_S)
    except TimeoutError:
        return False
    except Refused as refusal:
        if refusal.code not in OUTAGES:
            raise
        return False
    return True
