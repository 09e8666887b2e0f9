"""Whoever holds the signing key tries to pass off less, or more, than the log holds."""

import gzip
import json
import re
from datetime import UTC, datetime

import pytest

from attestream import NotProven, verify_bundle, verify_evidence
from attestream.verify import main
from tests.support.api import run_cli
from tests.support.history import event, started
from tests.support.operator import (
    FILES,
    FORGED,
    HONEST,
    NOTARY,
    ONE,
    POLICY,
    WITNESS_ONLY,
    cut,
    spring,
    without,
)

KEY = str(NOTARY.key)


@pytest.fixture
def verify(tmp_path, capsys):
    """The exit code and the output of `python -m attestream.verify`."""

    def check(content, *flags, policy=POLICY):
        (tmp_path / "file").write_bytes(content)
        (tmp_path / "policy").write_text(policy or "")
        trust = ("--policy", tmp_path / "policy") if policy else ("--key", KEY)
        code = main(list(map(str, (tmp_path / "file", *trust, *flags))))
        out = capsys.readouterr().out
        return code, json.loads(out) if "--json" in flags else out

    return check


@pytest.mark.parametrize("name", HONEST)
def test_an_honest_file_is_as_complete_as_the_policy_can_show(verify, name):
    content = HONEST[name](spring())
    for policy, completeness, words in (
        (POLICY, "checked", "nothing is missing as of 2026-05-01 00:00:01 UTC: checked by a monitor"),
        (WITNESS_ONLY, "on_record", "is on record in a witnessed log; no monitor has checked it"),
        (f"log {KEY}\nquorum none\n", "asserted", "asserted by the operator alone"),
        (None, "asserted", "asserted by the operator alone"),
    ):
        assert verify(content, "--json", policy=policy)[1]["completeness"] == completeness
        code, out = verify(content, policy=policy)
        assert (code, words in out.splitlines()[0]) == (0, True)
        assert completeness == "checked" or "whole" not in out


@pytest.mark.parametrize("name", FORGED)
def test_a_forgery_fails_under_a_policy_and_is_never_called_whole_without(verify, name):
    make, check, cause = FORGED[name]
    content = make(operator := spring())
    code, said = verify(content, "--json")
    assert (code, said["check"], cause in said["cause"]) == (1, check, True), said
    assert "monitor" not in cause or "is false" in operator.refusal

    code, out = verify(content, policy=None)
    assert "whole" not in out
    contradicts_itself = name in ("swapped-chain.json", "cut-tail-true-claim.json")
    assert (code, "by the operator alone" in out) == ((1, False) if contradicts_itself else (0, True))


def test_the_published_files_give_what_they_say():
    expected = json.loads((FILES / "expected.json").read_text())
    assert expected.keys() == HONEST.keys() | FORGED.keys()
    for name, check in expected.items():
        verifier = verify_bundle if name.endswith(".jsonl") else verify_evidence
        try:
            found = verifier(FILES / name, policy=FILES / "policy.txt").completeness
        except NotProven as failure:
            found = failure.check
        assert found == (check or "checked"), name


def test_an_auditor_refuses_what_was_true_but_is_older_than_they_know(verify, tmp_path):
    old = (it := spring()).evidence("refund")
    (kept := tmp_path / "kept").write_text(it.on(6, 1).checkpoint())
    assert verify(old, "--not-before", "2026-05-01")[0] == 0
    for flags, policy, cause in (
        (("--not-before", "2026-06-01"), POLICY, "you asked for 2026-06-01T00:00:00Z or later"),
        (("--not-before", "2026-05-01"), None, "its age is unknown"),
        (("--checkpoint", kept), None, "you know that the log had 12"),
    ):
        code, out = verify(old, *flags, policy=policy)
        assert (code, out.startswith("FAILED: the stale check"), cause in out) == (1, True, True), out
    with pytest.raises(NotProven, match="stale"):
        verify_evidence(old, policy=FILES / "policy.txt", not_before=datetime(2026, 6, 1, tzinfo=UTC))


def test_only_an_entry_that_a_monitor_checks_passes_for_a_claim(verify, monkeypatch):
    monkeypatch.setattr("tests.support.operator.event", lambda _, *rest: event("x.claimed", *rest))
    assert "another kind of entry" in verify(spring().evidence("refund", forge=cut))[1]


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda it: it.evidence("refund", forge=cut), "run/refund: .* leaves out entry 3"),
        (
            lambda it: it.evidence("refund", forge=without("run/pay")),
            "run/pay: .* leaves out this chain, of 2",
        ),
        (lambda it: it.evidence("refund", holding="other"), "run/other: .* as that of the run 'refund'"),
        (lambda it: it.bundle(forge=without("run/complaint")), "run/complaint: .* leaves out this chain"),
        (lambda it: it.evidence("refund"), "lists all that the log then held of the tree of run 'refund'"),
        (lambda it: it.bundle(), "lists all that the log then held of the runs labelled 'customer=c-1'"),
    ],
)
def test_given_the_log_an_audit_names_what_was_left_out(make, named, tmp_path, capsys):
    (tmp_path / "file").write_bytes(make(it := spring()))
    (tmp_path / "log").write_bytes(b"\n".join(it.lines))
    given = "--file", tmp_path / "log", "--checkpoint", tmp_path / "file", "--key", KEY
    code, out, _ = run_cli(capsys, "chain", "verify", *given)
    assert re.search(named, out), out
    assert (code, out.splitlines()[-1][:6]) == ((0, "INTACT") if "lists all" in named else (1, "BROKEN"))


BUNDLE = spring().bundle(content=True).splitlines(keepends=True)


def test_a_bundle_has_the_period_by_either_clock_and_nothing_else(verify):
    said = verify(b"".join(BUNDLE), "--json")[1]
    assert [(run["id"], run["parent"]) for run in said["runs"]] == [
        ("complaint", None),
        ("pay", "refund"),
        ("refund", None),
    ]
    assert (said["outcomes"], said["content"]["disclosed"]) == ({"error": 2, "open": 1}, 1)
    assert (said["opened_at"], said["closed_at"]) == ("2026-02-28T00:00:01Z", "2026-04-01T00:00:01Z")


def test_a_run_that_is_dated_outside_the_period_is_not_passed_off_as_one_of_it(verify, tmp_path):
    content = spring().bundle(opening=None)  # as when the witnesses came after the period began
    said = verify(content, "--json")[1]
    assert [run["id"] for run in said["runs"] if run["outside"]] == ["complaint", "february"]
    lines = verify(content, "--html", tmp_path / "page")[1].splitlines()
    assert "4 runs" in lines[0]
    assert "(2 dated outside it)" in lines[0]
    assert [line.split()[0] for line in lines if line.endswith("outside the period")] == [
        "complaint:",
        "february:",
    ]
    marked = re.findall(r"<tr><td>(\w+)</td>.*dated outside the period", (tmp_path / "page").read_text())
    assert marked == ["complaint", "february"]


def test_a_rerun_does_not_pass_for_work_that_was_done(verify, tmp_path):
    content = spring().record(started("again", labels=ONE, rerun_of="refund")).evidence("again")
    assert verify(content, "--json")[1]["runs"][0]["rerun_of"] == "refund"
    assert "a rerun of 'refund'" in verify(content, "--html", tmp_path / "page")[1]
    assert "a rerun of" in (tmp_path / "page").read_text()


def test_a_run_that_was_delivered_after_its_period_is_there_and_marked(verify):
    late = started("spooled", labels=ONE) | {"time": "2026-03-30T00:00:00Z"}
    content = spring().record(late).bundle()
    assert [run["id"] for run in verify(content, "--json")[1]["runs"] if run["late"]] == ["spooled"]
    assert "the time of 1 run, which entered the log only after the period" in verify(content)[1]


def test_no_line_of_a_bundle_can_be_dropped_moved_doubled_or_edited():
    whole = verify_bundle(b"".join(BUNDLE), policy=FILES / "policy.txt")
    changed = [BUNDLE[:end] for end in range(len(BUNDLE) - 1)]
    for at, line in enumerate(BUNDLE):
        changed += [
            [*BUNDLE[:at], line, *BUNDLE[at:]],
            [*BUNDLE[: at - 1], line, BUNDLE[at - 1], *BUNDLE[at + 1 :]],
        ]
        changed += [BUNDLE[:at] + BUNDLE[at + 1 :]] * (at < len(BUNDLE) - 1)
        for offset in range(0, len(line) - 1, 23):
            changed.append(
                [
                    *BUNDLE[:at],
                    line[:offset] + bytes([line[offset] ^ 1]) + line[offset + 1 :],
                    *BUNDLE[at + 1 :],
                ]
            )
    for lines in changed:
        try:
            found = verify_bundle(b"".join(lines), policy=FILES / "policy.txt")
        except NotProven:
            continue
        # All that can pass: a cosignature that nobody needs under another name, and content nearer its entry.
        assert (found, sorted(lines[1:])) == (whole, sorted(BUNDLE[1:]))
    withheld = verify_bundle(b"".join(BUNDLE[:-1]), KEY).content
    assert (withheld.disclosed, withheld.withheld) == (0, 1)


def test_the_report_is_for_people_and_keeps_their_text_as_text(verify, tmp_path):
    hostile = started("<script>alert(1)</script>\u202e", labels=ONE) | {"time": "2026-03-30T00:00:00Z"}
    content, page = spring().record(hostile).bundle(), tmp_path / "report.html"
    assert "\u202e" not in verify(content, "--html", page)[1]
    text = page.read_text()
    for said in (
        "from 2026-03-01 00:00:00 UTC until 2026-04-01 00:00:00 UTC",
        "The witness w,",
        "The monitor m,",
        "2 runs: failed",
        "<td>pay</td><td>2026-03-20 00:00:00 UTC</td><td>refund</td><td>failed</td>",
        "that the producer told the truth",
        "&lt;script&gt;alert(1)&lt;/script&gt;\\u202e",
    ):
        assert said in text
    assert "<script" not in text
    assert verify(content[:-300], "--html", page)[0] == 1
    assert ("Do not rely on it" in page.read_text(), "refund" in page.read_text()) == (True, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bundle_verifies_however_it_was_saved(verify, encoding):
    saved = b"".join(BUNDLE).decode().replace("\n", "\r\n").encode(encoding)
    for content in (saved, gzip.compress(saved)):
        assert verify(content, "--json")[1]["completeness"] == "checked"
    assert "gzip data is damaged" in verify(gzip.compress(saved)[:-20])[1]
