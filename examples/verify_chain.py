"""Usage: verify_chain.py URL|- [HASH…]. Each HASH, kept from a receipt, must be in the chain."""

import json
import sys
from hashlib import sha256
from urllib.request import urlopen

stored = (sys.stdin.buffer if sys.argv[1] == "-" else urlopen(sys.argv[1])).read()
hashes = ["0" * 64]
for seq, line in enumerate(stored.removesuffix(b"\n").split(b"\n"), 1):
    try:
        entry = json.loads(line, parse_int=str)  # data may hold integers of any length
    except ValueError:
        sys.exit(f"BROKEN: line {seq} is not JSON")
    if not isinstance(entry, dict) or (entry.get("seq"), entry.get("prev")) != (str(seq), hashes[-1]):
        sys.exit(f"BROKEN: line {seq} does not follow from the lines before it")
    hashes.append(sha256(b"\0" + line).hexdigest())
if absent := set(sys.argv[2:]) - set(hashes[1:]):
    sys.exit(f"BROKEN: no entry has the hash {min(absent)}")
print(f"INTACT: {seq} entries, ending in {hashes[-1]}")
