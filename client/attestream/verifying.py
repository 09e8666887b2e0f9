"""Checking evidence from Python, and reading the files that a check needs. No broker, network or home."""

import gzip
import io
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import cast

from attestream_contracts.limits import MIB
from attestream_contracts.proof import checkpoint as notes
from attestream_contracts.proof.bundle import BundledRun, ProvenBundle, is_bundle, read_bundle, verify_lines
from attestream_contracts.proof.checkpoint import Invalid, VerifierKey
from attestream_contracts.proof.completeness import Trust
from attestream_contracts.proof.evidence import BundleHead, BundleLine, EvidenceFile, NotProven, read_evidence
from attestream_contracts.proof.policy import Policy, read_policy
from attestream_contracts.proof.verification import Proven, check_consistent, verify_file

MAX_INFLATED_CHARS = 512 * MIB
"""Of what is held at once. A small gzip file can stand for more than any machine holds."""
STANDARD_INPUT = Path("-")

Evidence = bytes | str | os.PathLike[str]
Keys = str | Iterable[str] | os.PathLike[str]
PolicyFile = str | os.PathLike[str]


class CannotUse(ValueError):
    """A file that was named cannot be read or written, or does not hold what it should."""


def verify_evidence(
    evidence: Evidence,
    keys: Keys | None = None,
    *,
    policy: PolicyFile | None = None,
    not_before: datetime | None = None,
) -> Proven:
    """Check an evidence file, given by its content or its path.

    `keys` are the verifier keys that you trust: one, several, or a file of them, as its text or a `Path`.
    `policy` is the path of a policy file. `not_before` refuses evidence that was witnessed earlier.
    Raises `NotProven` for the first check that fails, and `ValueError` if `keys` or `policy` is unusable.
    """
    trust = _trust(keys, policy, not_before)
    with _source(evidence) as source:
        return verify_file("".join(_lines(source)), trust)


def verify_bundle(
    bundle: Evidence,
    keys: Keys | None = None,
    *,
    policy: PolicyFile | None = None,
    not_before: datetime | None = None,
    on_run: Callable[[BundledRun], object] = lambda run: None,
) -> ProvenBundle:
    """Like `verify_evidence`, for a bundle. What `on_run` was given is proven only once this has returned."""
    trust = _trust(keys, policy, not_before)
    with _source(bundle) as source:
        return verify_lines(_lines(source, streamed=True), trust, on_run)


def checked_evidence(path: Path, keys: Keys | None, policy: PolicyFile | None) -> EvidenceFile:
    """With neither `keys` nor `policy`, all is checked but who signed it."""
    with opened(path) as (bundled, lines):
        if bundled:
            raise CannotUse(f"{path} is a bundle; give the evidence file of one run")
        content = "".join(lines)
    if keys is None and policy is None:
        return check_consistent(content)
    verify_file(content, _trust(keys, policy, None))
    return read_evidence(content)


def _trust(keys: Keys | None, policy: PolicyFile | None, not_before: datetime | None) -> Trust:
    if isinstance(keys, os.PathLike):
        keys = notes.saved_text(Path(keys).read_bytes())
    trusted = [] if keys is None else notes.read_keys(keys if isinstance(keys, str) else "\n".join(keys))
    rules = None if policy is None else policy_in(Path(policy))
    if not (trusted or (rules and rules.logs)):
        raise ValueError("give the keys that you trust, or a policy with a `log` line")
    return Trust(trusted, rules, (), not_before and not_before.astimezone())


def _source(evidence: Evidence) -> io.BufferedIOBase:
    return io.BytesIO(evidence) if isinstance(evidence, bytes) else Path(evidence).open("rb")


def _buffered(source: io.BufferedIOBase) -> io.BufferedReader:
    return io.BufferedReader(cast(io.RawIOBase, source))


def _lines(source: io.BufferedIOBase, *, streamed: bool = False) -> Iterator[str]:
    """Inflated and decoded, however it was saved. A bundle is `streamed` whether or not the caller knows."""
    buffered, room = _buffered(source), sys.maxsize - 1
    if buffered.peek(2).startswith(b"\x1f\x8b"):
        buffered, room = _buffered(gzip.GzipFile(fileobj=buffered)), MAX_INFLATED_CHARS
    try:
        text, first = (
            io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(4)[:4]), newline="\n"),
            True,
        )
        while line := text.readline(room + 1):
            if len(line) > room:
                raise NotProven(
                    "file", f"it inflates to over {MAX_INFLATED_CHARS // MIB} MiB; unpack it first"
                )
            streamed, first = streamed or (first and is_bundle(line)), False
            room -= 0 if streamed else len(line)
            yield line
    except UnicodeError:
        raise NotProven("file", "it is not text") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise NotProven("file", f"its gzip data is damaged ({error}); copy it again") from None


@contextmanager
def opened(path: Path) -> Iterator[tuple[bool, Iterator[str]]]:
    """Whether a file, or standard input for `-`, is a bundle; and its lines."""
    try:
        source = (
            nullcontext(cast(io.BufferedIOBase, sys.stdin.buffer))
            if path == STANDARD_INPUT
            else path.open("rb")
        )
        with source as file:
            lines = _lines(file)
            first = next(lines, "")
            yield is_bundle(first), chain([first], lines)
    except OSError as error:
        raise CannotUse(f"cannot read {path}: {error.strerror}") from None


@contextmanager
def _using(option: str, path: object) -> Iterator[None]:
    try:
        yield
    except (Invalid, NotProven) as fault:
        cause = fault.cause if isinstance(fault, NotProven) else fault
        raise CannotUse(f"cannot use {option} {path}: {cause}") from None


def _text_in(path: Path) -> str:
    with opened(path) as (_, lines):
        return notes.saved_text("".join(lines).encode())


def keys_in(option: str) -> list[VerifierKey]:
    """A key, or the path of a file of them."""
    with _using("--key", option):
        try:
            return notes.read_keys(option if notes.looks_like_key(option) else _text_in(Path(option)))
        except CannotUse as error:
            raise CannotUse(
                f"--key is no whole verifier key, NAME+ID+BASE64, and as a file: {error}"
            ) from None


def policy_in(path: Path) -> Policy:
    with _using("--policy", path):
        return read_policy(_text_in(path))


@contextmanager
def kept_in(path: Path) -> Iterator[tuple[str, EvidenceFile | BundleHead | None, Iterator[BundleLine]]]:
    """The signed checkpoint in a file of its own, in evidence or in a bundle. Nothing is verified.

    With it come the evidence, or the bundle's first line and its others.
    """
    with _using("--checkpoint", path), opened(path) as (bundled, lines):
        head: EvidenceFile | BundleHead | None
        if bundled:
            head, rest = read_bundle(lines)
        else:
            text, rest = "".join(lines), iter(())
            head = read_evidence(text) if text.lstrip().startswith("{") else None
        note = head.checkpoint if head else notes.saved_text(text.encode())
        notes.stated_in(note)
        yield note, head, rest
