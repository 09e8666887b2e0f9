"""`attestream stats`, `roles` and `models`."""

from collections.abc import Sequence
from typing import Annotated, Literal

from cyclopts import Parameter

from attestream_contracts.api.queries import GetStats
from attestream_contracts.runs.cost import cost_in_words
from attestream_contracts.runs.views import Tally, UsageTotals
from attestream_services.cli.common import DEFAULTS, Common, Repeated
from attestream_services.cli.printing import Table, brief, tallied

_OF_RUNS = ("RUNS", "OUTCOMES", "TOKENS IN", "TOKENS OUT", "COST (USD)", "MEAN TIME")
_OF_TOOLS = ("CALLS", "FAILED", "UNENDED", "P50", "P95", "MEAN TIME")


async def stats(
    *,
    by: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    label: Repeated = (),
    since: str | None = None,
    until: str | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Tally outcomes, tokens and durations, of runs or of tool calls.

    Args:
        by: Any of day, hour, minute, role, model, error, tool and label:KEY. Default: day, role and model.
        label: Only runs that have or inherit this label: KEY=VALUE, or a key alone.
        since: What started, or by error failed, at or after this time, such as 24h. It is rounded down to its
            day, hour or minute.
        until: Before this time, rounded up likewise.
    """
    chosen = dict.fromkeys(",".join(by or ["day", "role", "model"]).split(","))
    bucket = next((size for size in ("minute", "hour", "day") if size in chosen), None)
    groups = tuple(name for name in chosen if name not in ("minute", "hour", "day"))
    query = GetStats(bucket=bucket, by=groups, label=label, since=since, until=until)
    answer = await common.read(query, only_shows=True)
    if not answer.tallies:
        what = "tool calls" if "tool" in groups else "failed runs" if "error" in groups else "runs"
        match = " match" * bool(label or since or until)
        return common.show(answer, f"No {what} in namespace {common.settings().namespace}{match}.")
    names, numbers = (_OF_TOOLS, _of_tools) if "tool" in groups else (_OF_RUNS, _of_runs)
    keys = ([f"{bucket.upper()} (UTC)"] if bucket else []) + [
        each.removeprefix("label:").upper() for each in groups
    ]
    tallies = answer.tallies if set(groups) <= {"role", "model"} else sorted(answer.tallies, key=_worst_first)
    rows = [_keys(each, bucket, groups) + numbers(each) for each in tallies]
    rows.append(["total", *[""] * (len(keys) - 1), *numbers(answer.total)])
    return common.show(answer, Table((*keys, *names), rows))


async def roles(*, common: Common = DEFAULTS) -> None:
    """List the roles that runs have had."""
    await _list_seen("role", common)


async def models(*, common: Common = DEFAULTS) -> None:
    """List the models that runs and their steps have named."""
    await _list_seen("model", common)


async def _list_seen(name: Literal["role", "model"], common: Common) -> None:
    tallies = (await common.read(GetStats(by=(name,)), only_shows=True)).tallies
    seen = [each for each in tallies if getattr(each, name)]
    empty = f"No run in namespace {common.settings().namespace} has named a {name}."
    rows = ([getattr(each, name), *_of_runs(each)] for each in seen)
    common.show({f"{name}s": seen}, Table((name.upper(), *_OF_RUNS), rows, empty))


def _worst_first(tally: Tally) -> tuple[str, float, float]:
    """Within a bucket: the tool that fails or hangs most, the commonest error, or the dearest label."""
    if tally.usage is None:
        return tally.start or "", -(tally.failed or 0) - (tally.unended or 0), -(tally.p95_ms or 0)
    return tally.start or "", -(tally.runs or 0) if tally.error else 0, -tally.usage.cost_usd


def _keys(tally: Tally, bucket: str | None, groups: Sequence[str]) -> list[str]:
    start = [tally.start[: 10 if bucket == "day" else 16].replace("T", " ")] if tally.start else []
    labels = {f"label:{key}": value for key, value in (tally.labels or {}).items()}
    return start + [
        brief((labels[name] if name in labels else getattr(tally, name)) or "-", 60) for name in groups
    ]


def _of_runs(tally: Tally) -> list[str]:
    usage = tally.usage or UsageTotals()
    spent = f"{usage.input_tokens:,}", f"{usage.output_tokens:,}", cost_in_words(usage) or ""
    mean = "" if tally.mean_duration_ms is None else f"{tally.mean_duration_ms / 1000:,.1f} s"
    return [f"{tally.runs:,}", tallied(tally.outcomes), *spent, mean]


def _of_tools(tally: Tally) -> list[str]:
    calls, failed = tally.calls or 0, tally.failed or 0
    times = (tally.p50_ms, tally.p95_ms, tally.mean_duration_ms)
    shown = (f"{ms:,.{int(0 < ms < 10)}f} ms" if isinstance(ms, int | float) else "" for ms in times)
    return [
        f"{calls:,}",
        f"{failed:,} ({failed / calls:.1%})" if failed else "0",
        f"{tally.unended:,}",
        *shown,
    ]
