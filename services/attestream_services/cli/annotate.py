"""`attestream annotate`."""

from math import isfinite

from attestream_contracts.api.queries import GetRun
from attestream_services.cli.common import DEFAULTS, Common, Repeated, RunId, UsageError
from attestream_services.cli.printing import complain
from attestream_services.ops.session import whoami


async def annotate(
    run: RunId,
    /,
    *,
    note: str | None = None,
    score: float | None = None,
    name: str | None = None,
    label: Repeated = (),
    common: Common = DEFAULTS,
) -> None:
    """Add a note, a score or labels to a run, also after its stop. No outcome changes.

    Args:
        note: What you have to say. It is erased with the run.
        score: A number, on a scale of your own.
        name: What the note or the score is about, such as tone.
        label: KEY=VALUE, by which `runs --label` then finds the run; may be given again.
    """
    if not all("=" in each for each in label):
        raise UsageError("write a label as KEY=VALUE")
    if score is not None and not isfinite(score):
        raise UsageError("--score must be a finite number")
    labels = dict(each.split("=", 1) for each in label)
    data = {"note": note, "score": score, "name": name, "labels": labels or None, "by": whoami()}
    async with common.connect() as session:
        await session.read(GetRun(run=run))  # it says so if there is no such run
        await session.append("run.annotated", f"run/{run}", data)
        after = await session.read(GetRun(run=run))
    for key, value in labels.items():
        if after.labels.get(key, value) != value:
            complain(f"the run's own label {key}={after.labels[key]} stands, and no annotation replaces it")
    common.show(after, f"Annotated {after.id}.")
