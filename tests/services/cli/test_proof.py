"""Evidence, checkpoints and proofs from the whole system, as an auditor gets them."""

import json
import socket
from base64 import b64decode

import pytest

from attestream import verify_evidence
from attestream.transport.home import Home
from attestream_contracts.proof import merkle
from tests.support.forging import leaf, root_of, subject_of
from tests.support.history import axis_changed, spawned_by, started, step, stopped

RUN = 'a/é "b"'
FAMILY = [
    axis_changed("careful"),
    axis_changed("unrelated"),
    started("grandparent"),
    started("parent", parent=spawned_by("grandparent")),
    started("unrelated uncle", parent=spawned_by("grandparent")),
    stopped("parent"),
    started(RUN, parent={"run": "parent"}, profile="careful"),
    started("unrelated sibling", parent={"run": "parent"}),
    started("child", parent=spawned_by(RUN)),
    step(RUN, "\x1b[2J\u202e\u2028", output="40 euros") | {"private": ["output"]},
    stopped(RUN, "out of tokens"),
    started("unrelated"),
]


def test_evidence_holds_a_run_or_its_kin_and_nothing_unrelated(api, cli):
    api.record(*FAMILY)
    keys = api.get("/keys").text
    alone, tree = (cli("evidence", RUN, *flags).out for flags in ((), ("--tree", "--attachments")))
    assert not any(text in alone for text in ("unrelated", "40 euros", "\u202e"))
    assert ("unrelated" in tree, "40 euros" in tree) == (False, True)
    stored = api.get("/chains/run/a~2F~C3~A9~20~22b~22").text.split("\n")[:-1]
    assert json.loads(alone)["entries"] == stored
    assert {subject_of(each["entry"]) for each in json.loads(alone)["pinned"]} == {
        "run/parent",
        "profile/careful",
    }
    assert [run.id for run in verify_evidence(tree.encode(), keys).runs] == [
        "grandparent",
        "parent",
        RUN,
        "child",
    ]
    served = api.get("/runs/a~2F~C3~A9~20~22b~22/evidence", tree="true", attachments="true")
    assert served.json() == json.loads(tree)


def test_verify_needs_no_network_or_home_and_says_what_is_not_proven(api, cli, tmp_path, monkeypatch):
    api.record(*FAMILY)
    file, keys = tmp_path / "e.json", tmp_path / "keys"
    assert cli("evidence", RUN, "-o", file).out.startswith(
        f"Wrote {file}: 3 entries of 1 run, as of line 12 "
    )
    cli("keys", "-o", keys)
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setattr(Home, "__init__", None)
    code, out, _ = cli("verify", file, "--key", keys)
    proven, not_proven = out.split("Not proven:")
    assert code == 0
    assert f"{RUN}: 3 entries, unedited; outcome budget_exhausted (unresolved" in proven
    assert ("told the truth" in not_proven, "1 attachment, left out" in not_proven) == (True, True)
    assert cli("verify", "-", "--key", keys.read_text(), "--json", input=file.read_text()).json()["verified"]

    honest = file.read_text()
    file.write_text(honest.replace("out of tokens", "completed"))
    assert cli("verify", file, "--key", keys).out.startswith("FAILED: the content check failed at entry 3 ")
    file.write_text(honest.replace("budget_exhausted", "completed"))
    code, out, _ = cli("verify", file, "--key", keys)
    assert (code, out.startswith(f"FAILED: the inclusion check failed at entry 3 of 'run/{RUN}'")) == (
        1,
        True,
    )
    failure = cli("verify", file, "--key", keys, "--json").json()
    assert (failure["verified"], failure["check"], failure["seq"]) == (False, "inclusion", 3)
    assert [cli("verify", file, *key).code for key in ((), ("--key", file), ("--key", "nothing"))] == [
        2,
        2,
        2,
    ]


def test_evidence_of_a_long_run_spans_pages(api, cli):
    api.record(started("r"), *[step("r")] * 1100, *[step("r", output="x" * 60_000)] * 150)
    (run,) = verify_evidence(cli("evidence", "r").out.encode(), cli("keys").out).runs
    assert (run.entries, run.outcome) == (1251, None)


def test_the_routes_serve_proofs_against_a_checkpoint_that_covers_every_write(api, cli, tmp_path):
    api.record(*FAMILY[:5])
    cli("checkpoint", "-o", tmp_path / "kept")
    assert api.get("/checkpoint").text == (tmp_path / "kept").read_text()
    api.record(*FAMILY[5:])
    lines = api.get("/log").content.split(b"\n")[:-1]

    grown = api.get("/consistency/5").json()
    _, size, root, *_ = grown["checkpoint"].split("\n")
    assert (int(size), b64decode(root)) == (12, root_of(lines))
    path = [b64decode(each) for each in grown["hashes"]]
    assert merkle.proves_consistency(path, 5, root_of(lines[:5]), 12, root_of(lines))
    for size, seq in ((5, 1), (12, 2)):
        (found,) = api.get("/chains/run/parent/inclusion", size=size, seq=seq).json()["entries"]
        path, line = [b64decode(each) for each in found["hashes"]], found["entry"].encode()
        assert json.loads(line)["seq"] == seq
        assert merkle.proves_inclusion(path, leaf(line), found["index"], size, root_of(lines[:size]))

    (tmp_path / "e.json").write_bytes(api.get("/runs/child/evidence").content)
    kept = ("--checkpoint", tmp_path / "kept", "--checkpoint", tmp_path / "e.json")
    audit = cli("chain", "verify", *kept, "--key", cli("keys").out, "--json").json()
    assert (audit["intact"], audit["pins"], [each["size"] for each in audit["extends"]]) == (
        True,
        4,
        [5, 12, 12],
    )
    code, out, _ = cli("chain", "verify", *kept[:2], "--namespace", f"{api.namespace}-2")
    assert (code, "about the namespace" in out) == (1, True)


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/consistency/0", 400),
        ("/consistency/2", 400),
        ("/consistency/1?size=2", 400),
        ("/chains/run/r/inclusion?seq=2", 404),
        ("/chains/run/r/inclusion?cursor=x", 400),
        ("/chains/run/nobody/inclusion", 404),
        ("/runs/nobody/evidence", 404),
    ],
)
def test_a_proof_of_what_is_not_there_is_refused(api, path, status):
    api.record(started("r"))
    assert api.get(path).status_code == status
