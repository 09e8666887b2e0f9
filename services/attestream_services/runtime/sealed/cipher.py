"""Encryption, and compression against what a chain has said before. Pure, but for its random nonces."""

import secrets
import sys
from collections.abc import Iterable, Sequence
from hashlib import blake2b

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from attestream_contracts.limits import KIB, MAX_CARRIED_BYTES, MAX_MESSAGE_BYTES
from attestream_contracts.log.attachments import SALT_BYTES, digest_of
from attestream_contracts.log.entry import TRAILER_MARK
from attestream_contracts.log.sealing import read_salted

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

KEY_BYTES, KEY_ID_BYTES, NONCE_BYTES, _TAG_BYTES = 32, 9, 12, 16
MIN_DICTIONARY_BYTES = 1 * KIB
"""Less would save little, and make a reader fetch earlier commits for it."""
MAX_DICTIONARY_BYTES = MAX_CARRIED_BYTES

_PIECE_HEAD_BYTES = len(TRAILER_MARK) + KEY_ID_BYTES
_PIECE_BYTES = MAX_MESSAGE_BYTES - _PIECE_HEAD_BYTES - NONCE_BYTES - _TAG_BYTES
_FAR_REACHING: dict[int, int] = {
    zstd.CompressionParameter.enable_long_distance_matching: 1,
    zstd.CompressionParameter.window_log: 24,
}
_NEAR_BYTES = 128 * KIB
_COMPRESSOR = zstd.ZstdCompressor()


def new_nonce() -> bytes:
    """Random, never derived from a `seq`: ledgers that race would use that twice."""
    return secrets.token_bytes(NONCE_BYTES)


class Cipher:
    """AES-256-GCM and salts, each under its own subkey."""

    def __init__(self, secret: bytes) -> None:
        subkeys = blake2b(key=secret, person=b"subkeys").digest()
        self._aes, self._salts = (
            AESGCM(subkeys[:KEY_BYTES]),
            blake2b(key=subkeys[KEY_BYTES:], digest_size=SALT_BYTES),
        )

    def encrypt(self, nonce: bytes, plain: bytes, place: bytes) -> bytes:
        return self._aes.encrypt(nonce, plain, place)

    def decrypt(self, nonce: bytes, ciphertext: bytes, place: bytes) -> bytes | None:
        """None if it was altered, or was made for another place or key."""
        try:
            return self._aes.decrypt(nonce, ciphertext, place)
        except (InvalidTag, ValueError):
            return None

    def wrap(self, plain: bytes, place: bytes) -> bytes:
        nonce = new_nonce()
        return nonce + self.encrypt(nonce, plain, place)

    def unwrap(self, wrapped: bytes, place: bytes) -> bytes | None:
        return self.decrypt(wrapped[:NONCE_BYTES], wrapped[NONCE_BYTES:], place)

    def salt(self, nonce: bytes, number: int) -> bytes:
        """Of a commit's content with this number. It gives away neither the key nor another salt."""
        salts = self._salts.copy()
        salts.update(b"%b%d" % (nonce, number))
        return salts.digest()

    def contents_of(self, nonce: bytes, items: Iterable[bytes]) -> dict[str, bytes]:
        """An item is an entry's content, or an attachment behind its own salt in hex."""
        stored = (
            self.salt(nonce, number) + item if item.startswith(b"{") else read_salted(item)
            for number, item in enumerate(items)
        )
        return {digest_of(each): each for each in stored}


def _as_prefix(dictionary: bytes) -> tuple[zstd.ZstdDict, int] | None:
    return zstd.ZstdDict(dictionary, is_raw=True).as_prefix if dictionary else None


def compress(items: Sequence[bytes], dictionary: bytes) -> bytes:
    plain = b"\n".join(items)
    options = _FAR_REACHING if len(plain) + len(dictionary) > _NEAR_BYTES else None
    if not (options or dictionary):  # making a compressor costs more than a small commit does
        return _COMPRESSOR.compress(plain, _COMPRESSOR.FLUSH_FRAME)
    return zstd.compress(plain, options=options, zstd_dict=_as_prefix(dictionary))


def decompress(packed: bytes, dictionary: bytes) -> list[bytes]:
    plain = zstd.decompress(packed, zstd_dict=_as_prefix(dictionary))
    return plain.split(b"\n") if plain else []


def next_dictionary(dictionary: bytes, items: Iterable[bytes]) -> bytes:
    """The last large item and all since: what an agent sends again in its next call.

    Readers repeat this, so it is part of the stored format.
    """
    parts, size = [dictionary], len(dictionary)
    for item in items:
        if len(item) >= max(size // 2, MIN_DICTIONARY_BYTES):
            parts, size = [item], len(item)
        elif size:
            parts.append(item)
            size += len(item)
    return b"".join(parts)[:MAX_DICTIONARY_BYTES]


def seal_object(key_id: bytes, cipher: Cipher, digest: str, stored: bytes) -> bytes:
    """In pieces that each fill one chunk of the object store, so that a chunk opens by itself."""
    pieces = (stored[start : start + _PIECE_BYTES] for start in range(0, len(stored), _PIECE_BYTES))
    return b"".join(TRAILER_MARK + key_id + cipher.wrap(piece, digest.encode()) for piece in pieces)


def read_piece(chunk: bytes) -> tuple[bytes, bytes] | None:
    """Its key's id, and what that wraps. None for a chunk of format 1, which is not encrypted."""
    if not chunk.startswith(TRAILER_MARK):
        return None
    return chunk[len(TRAILER_MARK) : _PIECE_HEAD_BYTES], chunk[_PIECE_HEAD_BYTES:]
