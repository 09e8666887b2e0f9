"""The archive: a gzip stream of records, each a line of JSON and then the `size` bytes that it describes."""

import asyncio
import gzip
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta

from attestream_contracts.api.access import ID_BYTES
from attestream_contracts.errors import cause_of
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import KIB, MAX_ATTACHMENT_BYTES
from attestream_contracts.log.entry import Commit, is_newer, split_lines
from attestream_contracts.log.subjects import NAMESPACE_PATTERN
from attestream_services.ops.backup import ArchiveError

SIGNATURE = b"attestream archive "
VERSIONS = (b"1\n", b"2\n", b"3\n")
"""The second adds tokens, and the third sealed content, keys and webhooks. The last is written."""
MAX_HEADER_BYTES = 64 * KIB
MAX_BODY_BYTES = MAX_ATTACHMENT_BYTES + 64 * KIB
"""With room for an attachment's salt and its encryption."""

_PATH_PART = r"(?!\.\.?(?:/|\Z))[^/\x00]+"


class Contents(msgspec.Struct):
    """What an archive holds."""

    created_at: str
    commits: int = 0
    entries: int = 0
    attachments: int = 0
    missing_attachments: int = 0
    """Named by an entry and not erased, yet absent or damaged in the ledger that was backed up."""
    notary_files: int = 0
    signing_key: bool = False
    tokens: int = 0
    """Revoked ones too. Of each the archive has a hash, and never the secret."""
    webhooks: int = 0
    """Their addresses and secrets are sealed, like content."""
    newer_entries: int = 0
    """Of a format that this version cannot read. Whoever reads the archive counts them anew."""
    master_key: str | None = None
    """The id of the one under which its content is sealed."""
    content_keys: bool = False
    """It holds that key, and the keys under it. If not, they are in a file of their own."""
    missing_content: int = 0
    """Commits whose content was not erased, and yet could not be opened."""
    home: str | None = None
    """Where it was made. A restore looks there for later erasures."""
    erased_again: int = 0
    """Set by a restore: the chains and attachments that it knew to have been erased since."""
    new_epochs: tuple[str, ...] | None = ()
    """Set by a restore: the namespaces that go on in a new epoch. None is every one."""


class _Header(msgspec.Struct, frozen=True, tag_field="record"):
    size: Annotated[int, Meta(ge=0, le=MAX_BODY_BYTES)]


class NotaryFile(_Header, frozen=True, tag="notary"):
    path: Annotated[str, Meta(pattern=rf"\A{_PATH_PART}(?:/{_PATH_PART})*\Z")]
    """Within the notary's folder, which it cannot leave."""


class LogCommit(_Header, frozen=True, tag="commit"):
    subject: Annotated[str, Meta(pattern=r"\Aattest\.log(?:\.[^.\x00-\x20]+)+\Z")]
    apart: bool = False
    """Its content lay in the content stream. The archive has it in the trailer."""


class MasterKey(_Header, frozen=True, tag="master_key"):
    pass


class KeyPage(_Header, frozen=True, tag="keys"):
    subject: Annotated[str, Meta(pattern=r"\Aattest\.keys\.page\.[0-9a-f]{16}\Z")]


class Erasure(_Header, frozen=True, tag="erasure"):
    """In a file of keys. Its body is the line of an entry that erased something."""


class Blob(_Header, frozen=True, tag="attachment"):
    namespace: Annotated[str, Meta(pattern=rf"\A{NAMESPACE_PATTERN}\Z")]
    digest: Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Token(_Header, frozen=True, tag="token"):
    id: Annotated[str, Meta(pattern=rf"\A[0-9a-f]{{{2 * ID_BYTES}}}\Z")]


class WebhookRecord(_Header, frozen=True, tag="webhook"):
    """A sealed webhook, its cursor, or the mark of a message."""

    key: Annotated[str, Meta(pattern=r"\A[a-z]+(?:\.[a-z0-9_-]+)+\Z")]


class _End(_Header, frozen=True, tag="end"):
    """Its body is the SHA-256 of every byte before that body, in hex."""

    contents: Contents


Header = NotaryFile | LogCommit | Blob | Token | MasterKey | KeyPage | Erasure | WebhookRecord
_HEADER: msgspec.json.Decoder[Header | _End] = msgspec.json.Decoder(Header | _End)


class ArchiveWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._stream = gzip.GzipFile("", "wb", compresslevel=1, fileobj=file)
        self._hash = sha256()
        self._write(SIGNATURE + VERSIONS[-1])

    def add(self, header: Header, body: bytes) -> None:
        self._write(encode(header) + b"\n" + body)

    def finish(self, contents: Contents) -> None:
        self._write(encode(_End(2 * self._hash.digest_size, contents)) + b"\n")
        self._stream.write(self._hash.hexdigest().encode())

    def close(self) -> None:
        self._stream.close()

    def _write(self, data: bytes) -> None:
        self._hash.update(data)
        self._stream.write(data)


class ArchiveReader:
    """Iterate to the end before trusting a record: only the end proves the archive whole."""

    contents: Contents

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.name = file, file.name

    def __iter__(self) -> Iterator[tuple[Header, bytes]]:
        self._file.seek(0)
        unpacked = self._file.read(len(SIGNATURE)) == SIGNATURE
        self._file.seek(0)
        try:
            yield from self._records(self._file if unpacked else gzip.GzipFile(fileobj=self._file, mode="rb"))
        except EOFError:
            raise self._damaged("it is cut off") from None
        except (gzip.BadGzipFile, zlib.error, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self._damaged(cause_of(error)) from None

    async def check(self) -> Contents:
        newer = 0
        for header, body in self:
            newer += (
                sum(map(is_newer, split_lines(Commit.stored(0, "", body).payload)))
                if isinstance(header, LogCommit)
                else 0
            )
            await asyncio.sleep(0)  # so that a signal can end a long check
        self.contents.newer_entries = newer
        return self.contents

    def _records(self, stream: BinaryIO | gzip.GzipFile) -> Iterator[tuple[Header, bytes]]:
        digest = sha256(self._opening(stream))
        while line := stream.readline(MAX_HEADER_BYTES):
            header = _HEADER.decode(line)
            if len(body := stream.read(header.size)) < header.size:
                break
            digest.update(line)
            if isinstance(header, _End):
                if body != digest.hexdigest().encode() or stream.read(1):
                    raise self._damaged("it does not match its checksum")
                self.contents = header.contents
                return
            digest.update(body)
            yield header, body
        raise EOFError

    def _opening(self, stream: BinaryIO | gzip.GzipFile) -> bytes:
        try:
            line = stream.readline(MAX_HEADER_BYTES)
        except gzip.BadGzipFile:
            line = b""
        if not line.startswith(SIGNATURE):
            raise ArchiveError(f"{self.name} is no archive; name a file that `attestream backup` wrote")
        if line.removeprefix(SIGNATURE) not in VERSIONS:
            cause = "has a format that this version cannot read"
            raise ArchiveError(f"{self.name} {cause}; upgrade attestream")
        return line

    def _damaged(self, cause: str) -> ArchiveError:
        return ArchiveError(f"{self.name} is damaged ({cause}); nothing was restored, use another copy")


@contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """A file of mode 0600 that takes the place of `path` only if the block ends well."""
    descriptor, name = tempfile.mkstemp(prefix=f"{path.name[:50]}.", suffix=".partial", dir=path.parent)
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        move(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def move(source: Path, target: Path) -> None:
    """A rename that a power cut does not undo."""
    source.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
