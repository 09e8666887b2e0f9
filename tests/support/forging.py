"""What someone could do to stored lines, and a Merkle tree that owes nothing to the project's."""

import json
import sqlite3
from hashlib import sha256

from attestream_contracts.log.entry import Commit
from attestream_projections.notary import NotaryProjection, Tree


def leaf(line):
    return sha256(b"\0" + line).digest()


def root_of(lines):
    if len(lines) < 2:
        return leaf(lines[0]) if lines else sha256().digest()
    half = 1
    while half * 2 < len(lines):
        half *= 2
    return sha256(b"\1" + root_of(lines[:half]) + root_of(lines[half:])).digest()


def nodes_of(lines):
    return lambda level, index: root_of(lines[index << level : (index + 1) << level])


def rewritten(lines, old, new):
    """The lines with some text replaced, and then every link and pin mended."""
    mended, renamed = [], {}
    for line in lines:
        forged = line.replace(old, new)
        for before, after in renamed.items():
            forged = forged.replace(before, after)
        renamed[leaf(line).hex().encode()] = leaf(forged).hex().encode()
        mended.append(forged)
    return mended


def tree_of(lines):
    """The notary's index of these lines."""
    db = sqlite3.connect(":memory:")
    db.executescript(NotaryProjection.schema)
    tree = Tree(db, "default")
    tree.grow([Commit(1, "", b"\n".join(lines))])
    return tree


def subject_of(line):
    return json.loads(line)["subject"]
