"""Which runs and chains an erasure or an access request concerns."""

from collections.abc import Sequence

from attestream_contracts.api.queries import SelectRuns
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.runs.selection import Selection
from attestream_services.ops.session import Session


async def select_runs(
    session: Session, *, runs: Sequence[str] = (), labels: Sequence[str] = (), alone: bool = False
) -> Selection:
    """The runs with all below them, unless `alone`; or those that have or inherit all the labels.

    A child with another value of its own for a label is another customer's, so that label does not select it.
    """
    selection = await session.read(SelectRuns(runs=tuple(runs), label=tuple(labels), alone=alone))
    if not selection.chains:
        fault = f"no run of namespace {session.namespace!r} has the label {' and '.join(map(quoted, labels))}"
        raise Refused(Code.NOT_FOUND, f"{fault}; `attestream runs --label` finds the same runs")
    return selection
