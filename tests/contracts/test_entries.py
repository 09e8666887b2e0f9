"""The stored line, its hash, and the audit that follows the links."""

import json
from contextlib import suppress
from hashlib import sha256

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attestream_contracts.chains.chain import Chain
from attestream_contracts.chains.intake import read_submission
from attestream_contracts.chains.records import read_in_full, read_record, skim
from attestream_contracts.log.entry import Damage, Entry, split_lines
from attestream_contracts.proof.audit import ChainAudit
from tests.contracts.stories import histories
from tests.support.history import History, configured, started, step, stopped

LINES = History(started("r"), step("r", "one"), step("r", "two"), stopped("r")).lines


def breaks(lines, namespace="default"):
    return [found for found in map(ChainAudit(namespace).check, lines) if found]


def test_the_stored_line_is_fixed():
    sent = step("r") | {"id": "0198", "source": "checkout", "time": "2026-05-22T12:00:00+02:00"}
    first, second = History(started("r"), sent, namespace="acme").lines
    assert json.loads(first)["prev"] == "0" * 64
    assert second == (
        b'{"specversion":"1.0","format":2,"namespace":"acme","subject":"run/r","seq":2,"prev":"%s",'
        b'"id":"0198","source":"checkout","authid":"anonymous","type":"run.step",'
        b'"time":"2026-05-22T12:00:00+02:00","recordedtime":"2026-05-22T10:00:02Z",'
        b'"data":{"name":"work","$ledger":{"step":1}}}' % sha256(b"\0" + first).hexdigest().encode()
    )


def test_only_a_line_feed_ends_a_line():
    history = History(json.dumps(started("r", input="a\u2028b\x85c\r\n"), ensure_ascii=False).encode())
    assert split_lines(history.commits[0].payload * 2) == history.lines * 2


@given(histories)
def test_a_ledger_that_reads_the_lines_again_knows_what_the_writer_knew(history):
    assert breaks(history.lines) == []
    for name, written in history.chains.items():
        read = Chain(name)
        for commit in history.commits:
            if commit.subject == name.log_subject:
                read.evolve(read_record(commit.payload[:-1], commit.content))
        assert (read.head, read.state) == (written.head, written.state)


@pytest.mark.parametrize(
    ("lines", "line", "cause"),
    [
        ([LINES[0], LINES[1].replace(b"one", b"won"), *LINES[2:]], 3, "not the hash"),
        ([line + b"\r" for line in LINES], 2, "not the hash"),
        ([LINES[0], *LINES[2:]], 2, "where entry 2 should"),
        (LINES[1:], 1, "where entry 1 should"),
        ([LINES[0], LINES[2], LINES[1], LINES[3]], 2, "where entry 2 should"),
        ([*LINES, LINES[3]], 5, "where entry 5 should"),
        ([*LINES[:3], LINES[3][:40]], 4, "not an entry"),
        ([*LINES, b'{"format":3}'], 5, "upgrade attestream"),
    ],
    ids=["edited", "line ends", "removed", "beheaded", "swapped", "doubled", "torn", "newer"],
)
def test_the_audit_reports_a_chains_first_break_once(lines, line, cause):
    (found,) = breaks(lines)
    assert found.line == line
    assert cause in found.cause


def test_the_audit_knows_whose_chain_it_is():
    assert "'default'" in breaks(LINES, "acme")[0].cause


@given(st.integers(0, len(LINES[1]) - 1), st.integers(1, 255))
def test_any_changed_byte_is_noticed(offset, change):
    line = bytearray(LINES[1])
    line[offset] ^= change
    with suppress(Damage):
        read_record(bytes(line))
    assert breaks([LINES[0], bytes(line), *LINES[2:]])


def reading(read, line):
    try:
        entry, notes, fault = read(line)
    except Damage as damage:
        return str(damage)
    return entry.namespace, entry.subject, entry.seq, entry.prev, notes, fault


@given(histories)
def test_skimming_a_line_gives_what_reading_it_in_full_does(history):
    for line in history.lines:
        in_one_pass = not isinstance(skim(line)[0], Entry)
        assert in_one_pass == (not json.loads(line)["type"].startswith("x."))
        assert reading(skim, line) == reading(read_in_full, line)


def test_skimming_passes_no_damage_that_reading_in_full_finds():
    line, marks = LINES[1], [b"", b"2", b'"', b"\xff", b"\\ud800", b"\n"]
    edited = [line[:at] + mark + line[at + 1 :] for at in range(len(line)) for mark in marks]
    repeats = (b'"type":"run.stopped"', b'"data":{}', b'"data":{"name":"other"}', b'"seq":9', b'"format":2')
    edited += [b"{%b,%b" % (each, line[1:]) for each in repeats] + [
        b"%b,%b}" % (line[:-1], each) for each in repeats
    ]
    for each in edited:
        assert reading(skim, each) == reading(read_in_full, each)


def test_readers_pass_over_what_a_newer_version_stores():
    assert read_record(LINES[1].replace(b"run.step", b"run.paused")).event is None
    (line,) = History(configured(blocked_models=["m"])).lines
    newer = line.replace(b'{"blocked_models"', b'{"newer":["x"],"blocked_models"')
    assert read_record(newer).event.changes.blocked_models == ["m"]


@pytest.mark.parametrize(
    ("sent", "seq"),
    [
        (step("r") | {"id": "1", "source": "a"}, 2),
        (step("r") | {"id": "1", "source": "b"}, None),
        (stopped("r") | {"id": "another"}, 3),
    ],
)
def test_a_repeat_is_looked_for_by_source_and_id_or_as_the_stop(sent, seq):
    chain = History(started("r"), step("r") | {"id": "1", "source": "a"}, stopped("r")).chain("run/r")
    place = chain.earlier(read_submission("default", json.dumps(sent).encode(), "new"))
    assert (place and place.seq) == seq
