"""Erasure by command, which also reaches the events that wait in the home's spool."""

from attestream.delivery import damaged_spool, discard_spooled, send_spooled
from attestream.transport.settings import Settings
from attestream_contracts.errors import OUTAGES, Refused
from attestream_contracts.log.erasure import ContentErased
from attestream_services.formats.erasing import Erasing, Plan, Scope
from attestream_services.ops.session import SOURCE, Session, whoami


async def plan_erasure(session: Session, settings: Settings, scope: Scope) -> Plan:
    """It erases nothing."""
    await send_spooled(settings, session.client)
    return await Erasing(session.client, session.namespace).plan(scope)


async def carry_out(session: Session, settings: Settings, scope: Scope, plan: Plan, reason: str) -> None:
    """Record the erasure on each chain, and wait until the content is removed. It can be repeated."""
    erasing, with_children = Erasing(session.client, session.namespace), not (scope.alone or scope.chain)
    await erasing.record(plan, ContentErased(reason, whoami()), SOURCE)
    plan.unsent = await discard_spooled(
        settings, session.client, plan.chains, scope.labels, with_children=with_children
    )
    plan.damaged_spool = damaged_spool(settings)
    try:
        await erasing.until_removed(plan)
    except Refused as refusal:
        if refusal.code not in OUTAGES:
            raise
        raise Refused(
            refusal.code,
            f"the erasure is recorded, but its removal is not confirmed ({refusal}). "
            "The services finish it by themselves; run this again to see that they have",
        ) from refusal
