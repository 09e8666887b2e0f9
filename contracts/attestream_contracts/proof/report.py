"""A verifier's result as one page of HTML, for a reader who is no engineer. It loads and runs nothing."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from html import escape

from attestream_contracts.errors import Refused
from attestream_contracts.proof import wording
from attestream_contracts.proof.bundle import OPEN, BundledRun, ProvenBundle
from attestream_contracts.proof.evidence import NotProven
from attestream_contracts.proof.summary import ProvenRun
from attestream_contracts.text import count, plain
from attestream_contracts.times import parse_time

_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Evidence report</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
body { color: #1b1f24; background: white; overflow-wrap: anywhere }
.verdict { padding: .8rem 1rem; border-left: .4rem solid #9a6700; background: #fff8e1 }
.checked { border-color: #1a7f37; background: #e9f7ec } .failed { border-color: #b42318; background: #fdecea }
table { border-collapse: collapse; width: 100%; font-size: .9rem }
th, td { text-align: left; padding: .3rem .6rem .3rem 0; border-bottom: 1px solid #d0d7de }
th, td + td { overflow-wrap: normal }
li::first-letter { text-transform: uppercase } .small { font-size: .8rem }
</style>
<h1>Evidence report</h1>
"""
_MEANINGS = {
    "checked": (
        "A monitor is a program that reads the whole log on a machine of its own. It worked out for itself "
        "which records belong here, and found exactly these."
    ),
    "on_record": (
        "The operator stated which records belong here, and independent witnesses saw that statement enter "
        "the log. It can never be withdrawn, but nobody has yet compared it with the log."
    ),
    "asserted": (
        "The operator of the system signed these records, and they have not been changed since. "
        "Nobody else vouches that they are all."
    ),
}
_OUTCOMES = {
    OPEN: "had not ended",
    "completed": "ran to its end",
    "unknown": "ended, and it is not known how",
    "error": "failed",
    "user_cancelled": "was cancelled",
    "budget_exhausted": "used up its budget",
    "awaiting_input": "paused for input",
}


def _text(value: object) -> str:
    return escape(plain(str(value)))


def _list(items: Iterable[str], style: str = "") -> str:
    return f'<ul class="{style}">{"".join(f"<li>{_text(item)}</li>" for item in items)}</ul>\n'


def _row(cells: Iterable[object], tag: str = "td") -> str:
    return f"<tr>{''.join(f'<{tag}>{_text(cell)}</{tag}>' for cell in cells)}</tr>\n"


def _in_words(name: str) -> str:
    return _OUTCOMES.get(name) or name.replace("_", " ")


def _outcome_of(run: ProvenRun) -> str:
    return run.outcome.stop_reason if run.outcome else OPEN


def _began(run: ProvenRun) -> str:
    with suppress(Refused):
        return wording.moment(parse_time(run.started or "").key[:19])
    return "not known"


def _remarks(run: ProvenRun) -> Iterator[str]:
    if run.outcome and run.outcome.stop_reason == "completed" and run.outcome.completion_claim != "complete":
        yield f"its work is {run.outcome.completion_claim}"
    yield from (flag.replace("_", " ") for flag in run.flags)
    if run.rerun_of:
        yield wording.describe_rerun(run.rerun_of)
    yield from wording.approvals_of(run)
    if isinstance(run, BundledRun):
        if run.outside:
            yield "dated outside the period"
        if run.late:
            yield "logged after the period"
        yield from (
            f"content {fate}" for fate in ("erased", "lost", "withheld") if getattr(run.content, fate)
        )


def report(result: wording.Result, runs: Iterable[ProvenRun]) -> Iterator[str]:
    """The page, in pieces, so that it may list any number of runs."""
    yield _HEAD
    yield f"<p>About {_text(wording.subject_of(result))}.</p>\n"
    yield f'<p class="verdict {result.completeness}"><strong>{_text(wording.verdict(result))}</strong><br>'
    yield f"{_MEANINGS[result.completeness]}</p>\n"
    if isinstance(result, ProvenBundle):
        yield f"<h2>The period</h2>\n<p>Runs that began {_text(wording.period_of(result))}, and all that "
        yield "they started under the same labels. A run is one piece of work by an agent.</p>\n"
        if result.completeness != "asserted":
            yield "<p>A run that entered the log in or near the period is here too, whatever its date.</p>\n"
    yield "<h2>Who vouches for it</h2>\n"
    who = [f"The operator, whose key is named {result.key.partition('+')[0]}"]
    who += (f"The witness {name}, which saw that the log has only ever grown" for name in result.witnesses)
    who += (f"The monitor {name}, which checked that nothing is missing" for name in result.monitors)
    yield _list(who if len(who) > 1 else [*who, "Nobody else"])
    yield "<h2>What is not proven</h2>\n" + _list(wording.not_proven(result))
    outcomes = result.outcomes if isinstance(result, ProvenBundle) else Counter(map(_outcome_of, result.runs))
    yield "<h2>The runs and their outcomes</h2>\n"
    if outcomes:
        yield _list(f"{count(number, 'run')}: {_in_words(name)}" for name, number in outcomes.items())
        yield "<table>\n" + _row(("Run", "Began", "Started by", "Outcome", "Remarks"), "th")
        for run in runs:
            remarks = "; ".join(_remarks(run))
            yield _row((run.id, _began(run), run.parent or "", _in_words(_outcome_of(run)), remarks))
        yield "</table>\n"
    else:
        yield "<p>The file holds no run.</p>\n"
    yield "<h2>For an engineer</h2>\n" + _list([*wording.proven(result), *wording.vouchers(result)], "small")
    yield '<p class="small">This page is not itself evidence. Keep the file that it was made from.</p>\n'


def report_of_failure(failure: NotProven) -> Iterator[str]:
    yield _HEAD
    yield '<p class="verdict failed"><strong>This evidence failed a check. Do not rely on it.</strong></p>\n'
    yield f"<p>The cause: {_text(failure)}.</p>\n"
