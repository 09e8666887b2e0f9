"""`python -m attestream.verify`, which is `attestream verify` for a machine that has only the SDK."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from tempfile import SpooledTemporaryFile

import msgspec

from attestream.verifying import CannotUse, kept_in, keys_in, opened, policy_in
from attestream_contracts.errors import Refused
from attestream_contracts.limits import KIB
from attestream_contracts.proof import wording
from attestream_contracts.proof.bundle import BundledRun, ProvenBundle, verify_lines
from attestream_contracts.proof.checkpoint import stated_in
from attestream_contracts.proof.completeness import Trust
from attestream_contracts.proof.evidence import NotProven
from attestream_contracts.proof.report import report, report_of_failure
from attestream_contracts.proof.summary import ProvenRun
from attestream_contracts.proof.verification import verify_file
from attestream_contracts.text import count, plain
from attestream_contracts.times import to_datetime

MAX_LISTED_RUNS = 50
"""Of a bundle, in a terminal."""
EXIT_FAILED, EXIT_USAGE = 1, 2


class _Runs:
    """A bundle's runs, which beyond a few wait in a temporary file."""

    def __init__(self, file: SpooledTemporaryFile[bytes]) -> None:
        self._file = file

    def append(self, run: BundledRun) -> None:
        try:
            self._file.write(msgspec.json.encode(run) + b"\n")
        except OSError as error:
            raise CannotUse(f"cannot write a temporary file ({error.strerror}); set TMPDIR") from None

    def __iter__(self) -> Iterator[BundledRun]:
        self._file.seek(0)
        return map(msgspec.json.Decoder(BundledRun).decode, self._file)


def run(
    file: Path,
    keys: Sequence[str],
    policy: Path | None,
    checkpoints: Sequence[Path],
    not_before: str | None,
    html: Path | None,
    as_json: bool,
) -> int:
    """Check, print, and give the exit code. Raises `CannotUse`."""
    trust = _trust(keys, policy, checkpoints, not_before)
    if (
        html
        and html.exists()
        and any(each and each.exists() and html.samefile(each) for each in (file, policy))
    ):
        raise CannotUse(f"the report would replace {html}; give --html another file")
    with SpooledTemporaryFile(64 * KIB) as spool:
        bundled = _Runs(spool)
        try:
            with opened(file) as (is_bundle, lines):
                result = (
                    verify_lines(lines, trust, bundled.append)
                    if is_bundle
                    else verify_file("".join(lines), trust)
                )
        except NotProven as failure:
            _write(html, report_of_failure(failure))  # or an earlier report would go on saying that it passed
            named = {"check": failure.check, "subject": failure.subject, "seq": failure.seq}
            facts = {"verified": False, **named, "cause": failure.cause}
            print(json.dumps(facts, indent=2) if as_json else plain(f"FAILED: {failure}."))
            return EXIT_FAILED
        runs = bundled if isinstance(result, ProvenBundle) else result.runs
        _write(html, report(result, runs))
        for line in _as_json(result, runs) if as_json else map(plain, _as_text(result, runs)):
            print(line)
    return 0


def _trust(keys: Sequence[str], policy: Path | None, kept: Sequence[Path], not_before: str | None) -> Trust:
    trusted = [key for option in keys for key in keys_in(option)]
    rules = policy_in(policy) if policy else None
    if not (trusted or (rules and rules.logs)):
        raise CannotUse("say whom you trust: give --key, or a --policy that has a `log` line")
    checkpoints = []
    for path in kept:
        with kept_in(path) as (note, _, _):
            checkpoints.append(stated_in(note))
    try:
        return Trust(trusted, rules, checkpoints, None if not_before is None else to_datetime(not_before))
    except Refused as refusal:
        raise CannotUse(f"--not-before: {refusal.message}") from None


def _write(path: Path | None, pieces: Iterable[str]) -> None:
    if path:
        try:
            with path.open("w", encoding="utf-8") as file:
                file.writelines(pieces)
        except OSError as error:
            raise CannotUse(f"cannot write {path}: {error.strerror}") from None


def _as_json(result: wording.Result, runs: Iterable[ProvenRun]) -> Iterator[str]:
    facts = {"verified": True, **msgspec.to_builtins(result)}
    facts.pop("runs", None)
    yield json.dumps(facts, indent=2).removesuffix("\n}") + ',\n  "runs": ['
    last = None
    for each in runs:
        if last:
            yield f"{last},"
        last = f"    {json.dumps(msgspec.to_builtins(each))}"
    yield f"{last}\n  ]\n}}" if last else "  ]\n}"


def _as_text(result: wording.Result, runs: Iterable[ProvenRun]) -> Iterator[str]:
    more = []
    if isinstance(result, ProvenBundle) and (unlisted := result.run_count - MAX_LISTED_RUNS) > 0:
        runs, more = (
            islice(runs, MAX_LISTED_RUNS),
            [f"and {count(unlisted, 'more run')}; --json and --html list all"],
        )
    described = (
        line
        for each in runs
        for line in (wording.describe_run(each, result), *(f"  {it}" for it in wording.approvals_of(each)))
    )
    yield from (wording.headline(result), "", "Proven:")
    yield from (
        f"  {line}" for line in chain(described, more, wording.proven(result), wording.vouchers(result))
    )
    yield from ("", "Not proven:", *(f"  {line}" for line in wording.not_proven(result)))


def main(arguments: Sequence[str] | None = None) -> int:
    about = "Check an evidence file or a bundle. It needs no broker, network or home."
    parser = argparse.ArgumentParser("python -m attestream.verify", description=about)
    option = parser.add_argument
    option("file", type=Path, help="what `attestream evidence` wrote, or - for standard input")
    option("--key", action="append", default=[], help="a verifier key that you trust, or a file of them")
    option("--policy", type=Path, help="a file that names the keys, witnesses and monitors that you trust")
    option(
        "--checkpoint", type=Path, action="append", default=[], help="refuse evidence from before this one"
    )
    option("--not-before", metavar="TIME", help="refuse evidence that was witnessed before this time")
    option("--html", type=Path, metavar="FILE", help="also write a report for people")
    option("--json", action="store_true", help="print JSON")
    got = parser.parse_args(arguments)
    try:
        if not find_spec("cryptography"):
            raise CannotUse("signatures need the package cryptography; install attestream-sdk[verify]")
        return run(got.file, got.key, got.policy, got.checkpoint, got.not_before, got.html, got.json)
    except CannotUse as fault:
        print(plain(f"attestream: {fault}"), file=sys.stderr)
        return EXIT_USAGE


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
