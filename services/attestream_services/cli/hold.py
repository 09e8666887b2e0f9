"""`attestream hold`."""

from typing import Annotated

from cyclopts import App, Parameter

from attestream_contracts.api.queries import ListHolds
from attestream_contracts.holds.fold import Hold
from attestream_contracts.text import count
from attestream_services.cli.common import (
    DEFAULTS,
    FIRST_PAGE,
    Common,
    Page,
    Repeated,
    UsageError,
    require_name,
)
from attestream_services.cli.printing import brief, short_time
from attestream_services.ops.holds import place_hold
from attestream_services.ops.session import whoami

hold = App(name="hold")


@hold.command
async def place(
    run: str | None = None, /, *, id: str, reason: str, label: Repeated = (), common: Common = DEFAULTS
) -> None:
    """Keep `erase` and age from removing anything of a run and all below it, or of every run with a label.

    Args:
        run: The run's id.
        id: A name for the hold, such as a case number.
        reason: Why.
        label: KEY=VALUE, or a key alone. Of several, a run must have all. Runs that start later are held too.
    """
    if (run is None) == (not label):
        raise UsageError("name a run, or --label")
    require_name("--id", id)
    receipt, held = await common.run(place_hold, id, run, label, reason)
    so_far = (
        f"It holds {count(held, 'run')} so far." if held else "No run has that label yet; check its spelling."
    )
    common.show(receipt, f"Placed hold {id}. {so_far}")


@hold.command
async def release(id: str, /, *, reason: str, common: Common = DEFAULTS) -> None:
    """End a hold. What only it kept, and is older than erase_after_days, is then erased.

    Args:
        id: The hold's id.
        reason: Why.
    """
    require_name("ID", id)
    await common.record("hold.released", id, {"reason": reason, "by": whoami()}, f"Released hold {id}")


@hold.command(name="list")
async def list_holds(
    *,
    released: Annotated[bool, Parameter(help="Also those that have been released.")] = False,
    page: Page = FIRST_PAGE,
    common: Common = DEFAULTS,
) -> None:
    """List the holds that are in force."""
    found = await common.read(page.of(ListHolds(released=released)))
    columns = ("HOLD", "STATE", "COVERS", "PLACED (UTC)", "BY", "REASON")
    common.show_page(found, columns, map(_row, found.holds), "holds")


def _row(hold: Hold) -> tuple[str, ...]:
    covers, placed = " and ".join(hold.labels) or f"run {hold.run}", hold.placed
    return hold.id, hold.state, covers, short_time(placed.at), placed.by or "", brief(placed.reason or "")
