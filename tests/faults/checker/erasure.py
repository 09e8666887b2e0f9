"""What was erased is in no answer and no file, and no node's stream has a key that would open it."""

from hashlib import blake2b

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

KEY_BYTES, MASTER_ID_BYTES, NONCE_BYTES = 32, 8, 12


def stays_erased(seen, entries):
    for entry in entries:
        if entry.has_content and entry.subject in seen.erased:
            yield f"entry {entry.seq} of {entry.subject} is erased, and its content is served"
    for file in seen.files_with_erased_text:
        yield f"{file} holds erased text"
    for node, replica in seen.replicas.items():
        kept = set(_keys_in(replica.key_pages, seen.master_key))
        for subject, keys in seen.erased.items():
            if keys & kept:
                yield f"{node} still has a key of {subject}"


def _keys_in(pages, master_key):
    """The id of each key that is not destroyed, which is its page's id and its slot."""
    master = AESGCM(blake2b(key=master_key, person=b"subkeys").digest()[:KEY_BYTES])
    for subject, message in pages:
        if subject.startswith(b"attest.keys.page."):
            page, sealed = bytes.fromhex(subject.rpartition(b".")[2].decode()), message[MASTER_ID_BYTES:]
            keys = master.decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], subject)
            for slot, start in enumerate(range(0, len(keys), KEY_BYTES)):
                if any(keys[start : start + KEY_BYTES]):
                    yield page + bytes([slot])
