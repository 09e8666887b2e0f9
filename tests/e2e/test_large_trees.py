"""On a stack of their own: a shared one would carry these runs through every later rebuild and search."""

import json
import os
from itertools import pairwise

from tests.support.api import Api
from tests.support.history import spawned_by, started, stopped

COUNT = int(os.environ.get("TREE_RUNS", "1500"))
"""Deeper than Python recurses. The lineage projection's own tests take 10,000."""


def test_a_long_line_of_continuations_and_a_parent_of_many_children(own_stack):
    api = Api(own_stack, "default")
    line = [f"c{number}" for number in range(COUNT + 1)]
    events = [started(line[0], role="first")]
    for parent, run in pairwise(line):
        events += [stopped(parent), started(run, parent={"run": parent})]
    events += [started(f"s{number}", parent=spawned_by("wide")) for number in range(COUNT)]
    emitted = own_stack.cli("emit", input=json.dumps([*events, started("wide")]))
    assert emitted.stdout == f"Stored {3 * COUNT + 2:,} events.\n", emitted.stderr[:2000]

    deep = api.read(f"/runs/{line[-1]}/lineage")
    assert [node["id"] for node in deep["nodes"]] == line
    assert (deep["depth"], deep["nodes"][-1]["role"]) == (COUNT + 1, "first")
    assert api.get(f"/runs/{line[-1]}/trace", after="latest").status_code == 200
    drawn = own_stack.cli("lineage", line[0]).stdout.splitlines()
    assert drawn[-1] == f"{COUNT + 1:,} runs, depth {COUNT + 1}"
    assert max(map(len, drawn)) < 200

    wide = api.read("/runs/s0/lineage")
    assert (wide["root"], wide["depth"], len(wide["nodes"])) == ("wide", 2, COUNT + 1)
    assert api.read("/runs", parent="wide")["total"] == COUNT
