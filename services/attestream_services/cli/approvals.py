"""`attestream approvals`, `approve` and `reject`."""

from collections.abc import Iterator
from typing import Annotated

from cyclopts import Parameter

from attestream_contracts.api.queries import ListApprovals
from attestream_contracts.runs.approvals import Approval, described, exact_json
from attestream_contracts.runs.views import NULL
from attestream_services.cli.common import DEFAULTS, FIRST_PAGE, Common, Page, Reason, RunId
from attestream_services.cli.printing import offer_more, short_time
from attestream_services.ops.session import whoami

ApprovalId = Annotated[str, Parameter(help="The approval's id, as `attestream approvals` lists it.")]


async def approvals(
    run: str | None = None, /, *, decided: bool = False, page: Page = FIRST_PAGE, common: Common = DEFAULTS
) -> None:
    """List the calls that wait for a person, each with its exact arguments.

    Args:
        run: Only this run's.
        decided: Also those that were approved, rejected or withdrawn, with who did that.
    """
    found = await common.read(page.of(ListApprovals(run=run, decided=decided)))
    lines = [line for each in found.approvals for line in _lines(each)]
    common.show(
        found, *lines or ["No approvals." if decided else "No approval is pending."], offer_more(found.next)
    )


def _lines(approval: Approval) -> Iterator[str]:
    yield f"{approval.run}  {approval.approval_id}  {approval.tool} {_arguments(approval)}"
    if decision := approval.decision:
        used = f"; step {approval.step} ran on it" if approval.step else ""
        yield f"    {described(approval.state, decision)}{used}" + (
            f": {decision.reason!r}" if decision.reason else ""
        )
    else:
        since, until = map(short_time, (approval.requested_at, approval.expires_at))
        yield f"    pending since {since}, until {until} UTC"


def _arguments(approval: Approval) -> str:
    """Never cut short, since what is cut off would be approved unseen."""
    attached = approval.attachments.get("input")
    if erased := approval.erased or (attached and attached.erased):
        return erased.stand_in
    if attached and approval.input == NULL:
        return f"[{attached.size:,} bytes, in the attachment {attached.digest}]"
    return exact_json(approval.input)


async def approve(run: RunId, id: ApprovalId, /, *, reason: Reason = None, common: Common = DEFAULTS) -> None:
    """Let a call run once, with exactly the arguments that it asked with."""
    await _decide(common, run, id, "approve", reason)


async def reject(run: RunId, id: ApprovalId, /, *, reason: Reason = None, common: Common = DEFAULTS) -> None:
    """Keep a call from running. Its agent is told the reason."""
    await _decide(common, run, id, "reject", reason)


async def _decide(common: Common, run: str, approval_id: str, decision: str, reason: str | None) -> None:
    query = ListApprovals(run=run, approval_id=approval_id, decided=True)
    data = {"approval_id": approval_id, "decision": decision, "by": whoami(), "reason": reason}
    async with common.connect() as session:
        await session.read(query)  # it says so if there is no such run
        await session.append("run.approval_decided", f"run/{run}", data)
        (decided,) = (await session.read(query)).approvals
    common.show(decided, *_lines(decided))
