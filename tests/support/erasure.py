"""Events with private fields, their erasure, and the search for what is left of them."""

import json
import re
import struct
from itertools import product

from attestream_contracts.log.entry import Commit
from attestream_services.runtime.sealed.cipher import Cipher, decompress, next_dictionary, read_piece
from attestream_services.runtime.sealed.keys import open_page, page_subject
from attestream_services.runtime.sealed.master import read_master
from attestream_services.runtime.sealed.opener import place_of
from tests.support.history import event


def private(sent, *fields):
    return sent | {"private": list(fields)}


def erased(*digests, reason="Request 114", chain="e1"):
    return event("attachment.erased", f"erasure/{chain}", {"digests": list(digests), "reason": reason})


def content_erased(subject, reason="Request 114", **data):
    return event("content.erased", subject, {"reason": reason, **data})


def digests_in(lines):
    """Of the attachments of stored lines, in order."""
    notes = (json.loads(line)["data"]["$ledger"] for line in lines)
    return [item["digest"] for each in notes for item in each.get("attachments", {}).values()]


def files_holding(folder, marker):
    found, wanted = [], marker if isinstance(marker, bytes) else marker.encode()
    for path in folder.rglob("*"):
        try:
            if path.is_file() and wanted in path.read_bytes():
                found.append(path.relative_to(folder))
        except FileNotFoundError:  # a draft of a service that is running
            continue
    return found


def _messages_in_files(folder):
    """Each subject and message whose bytes lie in the broker's files, whether or not the broker knows it."""
    for path in sorted(folder.rglob("*")):
        try:
            stored = path.read_bytes() if path.is_file() else b""
        except FileNotFoundError:
            continue
        for found in re.finditer(rb"attest\.(?:keys|log|content)\.|\$O\.ATTEST_BLOBS\.C\.", stored):
            if (start := found.start() - 22) >= 0:  # a record: size, sequence, time, the subject's size
                size, _, _, subject_size = struct.unpack_from("<IQqH", stored, start)
                body = stored[found.start() + subject_size : start + (size & 0x7FFFFFFF) - 8]
                if size >> 31:
                    body = body[4 + int.from_bytes(body[:4], "little") :]
                yield stored[found.start() : found.start() + subject_size].decode(errors="replace"), body


def opened_with_keys_left(folder, master_key, digests=()):
    """All that the broker's files and the master key give away, with the attachments of `digests`."""
    master, messages = read_master(master_key), list(_messages_in_files(folder))
    pages = [(subject, open_page(master, subject, body)) for subject, body in messages if ".keys." in subject]
    apart = [body for subject, body in messages if subject.startswith("attest.content.")]

    def ciphers(key_id):
        versions = (keys for subject, keys in pages if keys and subject == page_subject(key_id))
        return [Cipher(keys[32 * key_id[-1] :][:32]) for keys in versions]

    opened, dictionaries = [], {b"": b""}
    for subject, body in messages:
        if piece := read_piece(body):
            opened += (it.unwrap(piece[1], digest.encode()) for it in ciphers(piece[0]) for digest in digests)
        elif (trailer := Commit.stored(0, subject, body).read_trailer()) and trailer.base in dictionaries:
            for cipher, ciphertext in product(
                ciphers(trailer.key), apart if trailer.apart else [trailer.ciphertext]
            ):
                if packed := cipher.decrypt(trailer.nonce, ciphertext, place_of(subject, trailer.base)):
                    opened += (items := decompress(packed, dictionaries[trailer.base]))
                    dictionaries[trailer.nonce] = next_dictionary(dictionaries[trailer.base], items)
    return b"\n".join(filter(None, opened)).decode(errors="replace")
