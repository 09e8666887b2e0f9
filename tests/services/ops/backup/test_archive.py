import gzip
import io
from contextlib import closing

import pytest

from attestream_services.ops.backup import ArchiveError
from attestream_services.ops.backup.archive import (
    ArchiveReader,
    ArchiveWriter,
    Blob,
    Contents,
    LogCommit,
    NotaryFile,
    Token,
)

RECORDS = [
    (NotaryFile(2, "checkpoints/a.json"), b"{}"),
    (Blob(3, "a", "d" * 64), b"\0\n\xff"),
    (LogCommit(4, "attest.log.a.run.r~20"), b"1\n2\n"),
    (Token(2, "a" * 16), b"{}"),
]


def written(records):
    file = io.BytesIO()
    with closing(ArchiveWriter(file)) as writer:
        for record in records:
            writer.add(*record)
        writer.finish(Contents("2026-05-22T10:00:00Z"))
    return file.getvalue()


def read(content):
    file = io.BytesIO(content)
    file.name = "the.backup"
    return list(ArchiveReader(file))


def flipped(content):
    return (content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in range(len(content)))


def test_no_changed_cut_or_added_byte_passes_even_if_compressed_again():
    whole = written(RECORDS)
    plain = gzip.decompress(whole)
    assert read(whole) == read(gzip.compress(plain)) == RECORDS
    cut = [whole[:end] for end in range(len(whole))]
    changed = [*flipped(plain), *(plain[:end] for end in range(len(plain))), plain + b"\n"]
    for damaged in (*cut, whole + b"x", whole + whole, *map(gzip.compress, changed)):
        with pytest.raises(ArchiveError):
            read(damaged)


def test_a_flipped_bit_of_the_file_is_refused_or_changes_no_record():
    for damaged in flipped(written(RECORDS)):
        try:
            records = read(damaged)
        except ArchiveError:
            continue
        assert records == RECORDS  # gzip's own header has a time and a system that mean nothing


@pytest.mark.parametrize(
    "header",
    [
        *(NotaryFile(0, path) for path in ("../a", "/a", "a/../../b", "a/..", "", ".")),
        *(LogCommit(0, subject) for subject in ("other.subject", "attest.log.a b", "attest.log.a\n")),
        Blob(0, "A.b", "d" * 64),
        Token(0, "a.>"),
    ],
    ids=repr,
)
def test_a_record_can_name_nothing_outside_the_ledger(header):
    with pytest.raises(ArchiveError, match="is damaged"):
        read(written([(header, b"")]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is no archive"),
        (b"{}\n", "is no archive"),
        (gzip.compress(b"attestream archive 4\n"), "upgrade"),
    ],
    ids=["empty", "json", "newer"],
)
def test_another_kind_of_file_is_named_as_such(content, message):
    with pytest.raises(ArchiveError, match=message):
        read(content)


def test_an_archive_that_was_unpacked_is_read_and_checked_all_the_same():
    plain = gzip.decompress(written(RECORDS))
    assert read(plain) == RECORDS
    with pytest.raises(ArchiveError, match="does not match its checksum"):
        read(plain.replace(b"1\n2\n", b"1\n3\n"))
