"""On a stack of their own: a shared one would carry these runs through every later rebuild and search."""

import json
from itertools import pairwise

from tests.support.api import Api
from tests.support.history import spawned_by, started, stopped

COUNT = 10_000


def test_ten_thousand_continuations_and_ten_thousand_children(own_stack):
    api = Api(own_stack, "default")
    line = [f"c{number}" for number in range(COUNT + 1)]
    events = [started(line[0], role="first")]
    for parent, run in pairwise(line):
        events += [stopped(parent), started(run, parent={"run": parent})]
    events += [started(f"s{number}", parent=spawned_by("wide")) for number in range(COUNT)]
    emitted = own_stack.cli("emit", input=json.dumps([*events, started("wide")]))
    assert emitted.stdout == "Stored 30,002 events.\n", emitted.stderr[:2000]

    deep = api.read(f"/runs/{line[-1]}/lineage")
    assert [node["id"] for node in deep["nodes"]] == line
    assert (deep["depth"], deep["nodes"][-1]["role"]) == (COUNT + 1, "first")
    assert api.get(f"/runs/{line[-1]}/trace", after="latest").status_code == 200
    drawn = own_stack.cli("lineage", line[0]).stdout.splitlines()
    assert drawn[-1] == "10,001 runs, depth 10001"
    assert max(map(len, drawn)) < 200

    wide = api.read("/runs/s0/lineage")
    assert (wide["root"], wide["depth"], len(wide["nodes"])) == ("wide", 2, COUNT + 1)
    assert api.read("/runs", parent="wide")["total"] == COUNT
