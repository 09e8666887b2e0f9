"""A check that cannot fail proves nothing. Each is given what a real round left, with one thing wrong."""

import asyncio
import json
import sqlite3
import subprocess
import sys
from base64 import b64encode
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from hashlib import sha256

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tests.faults.checker import CHECKS, check
from tests.faults.round.node_files import keys_of, read_replica
from tests.faults.round.play import Round
from tests.faults.round.system import API, Release, System
from tests.support import REPOSITORY


def test_the_checker_imports_nothing_of_the_product():
    code = "import sys, tests.faults.checker; print([it for it in sys.modules if 'attestream' in it])"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=REPOSITORY, text=True) == "[]\n"


@pytest.mark.timeout(600)
def test_without_the_append_guard_two_ledgers_fork_a_chain_and_the_checker_fails(nats_server, tmp_path):
    options = {"nodes": 1, "together": True, "ledger": "tests.faults.unguarded"}
    with System(Release(nats_server), tmp_path, **options) as system:
        played = Round(system, seed=1, rate=1000, witnessed=False)  # a monitor's alarm would end it early
        failures = check(played.run([], events=20_000))  # or until a refusal
    assert "does not extend" in failures["no_fork"][0]


def entries_at(seen, source, type="run.step"):
    entries = enumerate(json.loads(line.partition(b"\t")[0]) for line in seen.lines)
    return [at for at, each in entries if each["source"].startswith(source) and each["type"] == type]


def lose_an_event(seen):
    del seen.lines[entries_at(seen, "sdk-nats")[1]]


def store_an_event_twice(seen):
    seen.lines.append(seen.lines[entries_at(seen, "http-0")[1]])


def store_what_was_not_acknowledged(seen):
    seen.journals["sdk-http"].pop()


def refuse_an_event(seen):
    seen.journals["http-0"][0] = json.dumps([*json.loads(seen.journals["http-0"][0])[:-1], {"error": "no"}])


def change_an_event(seen):
    at = entries_at(seen, "sdk-nats")[1]
    seen.lines[at] = seen.lines[at].replace(b'"work"', b'"rest"')


def lose_an_events_content(seen):
    at = entries_at(seen, "http-0")[1]
    seen.lines[at] = seen.lines[at].partition(b"\t")[0]


def give_a_wrong_receipt(seen):
    seen.journals["http-1"][0] = seen.journals["http-1"][0].replace(b'"seq": 1', b'"seq": 2')


def store_under_another_token(seen):
    seen.authids["http-0"] = seen.authids["http-1"]


def lose_the_attachments(seen):
    seen.attachments.clear()


def swap_two_events(seen):
    a, b = entries_at(seen, "sdk-nats")[1:3]
    seen.lines[a], seen.lines[b] = seen.lines[b], seen.lines[a]


def decide_twice(seen):
    seen.lines.append(seen.lines[entries_at(seen, "operator", "run.approval_decided")[0]])


def serve_erased_content(seen):
    seen.erased["run/http-0-0"] = set()


def serve_another_log(seen):
    seen.served_log = sha256(b"another").hexdigest()


def miscount_the_steps(seen):
    seen.counted_steps += 1


def go_back_to_an_older_checkpoint(seen):
    seen.checkpoints.append(seen.checkpoints[0])


def leave_the_end_unsigned(seen):
    seen.checkpoints[:] = [seen.checkpoints[0]._replace(covers=None)]


def answer_with_an_older_checkpoint(seen):
    seen.checkpoints[0] = seen.checkpoints[0]._replace(covers=seen.checkpoints[-3].covers)


def forge_a_checkpoint(seen):
    first = seen.checkpoints[0]
    seen.checkpoints[0] = first._replace(note=first.note.replace("/default/1\n", "/default/2\n"))


def sign_with_a_retired_key(seen):
    seen.checkpoints[0] = seen.checkpoints[0]._replace(key=seen.keys[0])


def forget_a_retired_key(seen):
    seen.keys.pop()


def begin_another_epoch(seen):
    forge_a_checkpoint(seen)
    key = Ed25519PrivateKey.generate()
    seen.keys.insert(0, "name+00000000+" + b64encode(b"\1" + key.public_key().public_bytes_raw()).decode())
    text = seen.checkpoints[0].note.partition("\n\n")[0] + "\n"
    note = f"{text}\n— name {b64encode(bytes(4) + key.sign(text.encode())).decode()}\n"
    seen.checkpoints[0] = seen.checkpoints[0]._replace(note=note)


def leave_out_the_cosignatures(seen):
    seen.cosigned[-1] = seen.checkpoints[-1]


def move_cosignatures_to_another_checkpoint(seen):
    lines = seen.cosigned[-1].note.partition("\n\n")[2].splitlines(keepends=True)[1:]
    seen.cosigned[0] = seen.checkpoints[0]._replace(note=seen.checkpoints[0].note + "".join(lines))


HARMS = [
    (lose_an_event, "stored_once", "stored 0 times"),
    (store_an_event_twice, "stored_once", "stored 2 times"),
    (store_what_was_not_acknowledged, "stored_once", "never acknowledged"),
    (refuse_an_event, "stored_once", "was refused"),
    (change_an_event, "stored_once", "other content"),
    (lose_an_events_content, "stored_once", "other content"),
    (give_a_wrong_receipt, "stored_once", "its receipt"),
    (store_under_another_token, "stored_once", "as another's"),
    (lose_the_attachments, "stored_once", "without its attachment"),
    (swap_two_events, "in_order", "comes after"),
    (change_an_event, "no_fork", "does not extend"),
    (decide_twice, "approved_once", "was followed by"),
    (serve_erased_content, "stays_erased", "its content is served"),
    (serve_another_log, "one_log", "GET /log is not"),
    (change_an_event, "one_log", "GET /log?disclosed=true is not"),
    (miscount_the_steps, "projections_rebuild", "the list of runs"),
    (change_an_event, "checkpoints_extend", "the log's root"),
    (go_back_to_an_older_checkpoint, "checkpoints_extend", "came after"),
    (leave_the_end_unsigned, "checkpoints_extend", "does not cover the whole log"),
    (answer_with_an_older_checkpoint, "checkpoints_extend", "does not cover run/reader-"),
    (forge_a_checkpoint, "checkpoints_extend", "not signed"),
    (sign_with_a_retired_key, "checkpoints_extend", "not signed by the key in force"),
    (forget_a_retired_key, "checkpoints_extend", "has lost the key"),
    (begin_another_epoch, "checkpoints_extend", "origin changed"),
    (leave_out_the_cosignatures, "cosigned", "has not cosigned"),
    (move_cosignatures_to_another_checkpoint, "cosigned", "has not cosigned"),
]


@pytest.mark.timeout(600)
def test_a_sound_round_passes_and_each_check_can_fail(nats_server, tmp_path):
    with System(Release(nats_server), tmp_path, nodes=1, together=True, mounted=False) as system:
        played = Round(system, seed=1, rate=200)
        sound = played.run([], events=600)
        journals = {source: list(lines) for source, lines in sound.journals.items()}
        sound = replace(sound, lines=list(sound.lines), journals=journals)
        assert check(sound) == {}
        harm_the_system(system, played, sound.lines[0].partition(b"\t")[0])
        failed = check(harm_the_nodes_files(system, played.observe()))
    assert failed["projections_rebuild"][0] == "lineage.step_places differs from its rebuild"
    assert failed["projections_rebuild"][1].endswith(".trace.md differs from its rebuild")
    assert "404" in failed["reads_are_true"][0]
    assert "left out a line" in failed["no_false_alarm"][0]
    assert failed["one_log"][0].startswith("the nodes differ in the bytes of ATTEST:")
    assert {"disks/rest/copy holds erased text", "node0 still has a key of run/http-0-0"} <= {
        *failed["stays_erased"]
    }

    for harm, name, finding in HARMS:
        seen = deepcopy(sound)
        harm(seen)
        assert finding in "\n".join(check(seen).get(name, [])), harm.__name__
    assert {name for _, name, _ in HARMS} | failed.keys() == {each.__name__ for each in CHECKS}


def harm_the_system(system, played, entry):
    """These go wrong at the source, so that the way in which a round is observed is tried too."""
    (rest,) = system.projectors
    home = system.disks.of(rest.name)
    with closing(sqlite3.connect(home / "projections" / "lineage.sqlite3")) as db, db:
        db.execute("DELETE FROM step_places WHERE run = (SELECT min(run) FROM step_places)")
    next((home / "traces/default/f").glob("*.trace.md")).write_text("edited")
    (home / "copy").write_text(played.people.eraser.secrets["customer-0"])
    rest.start()
    system.wait_ready()
    played.people.reader.expect(system.http.get(f"{API}/runs/absent"), "absent")
    asyncio.run(store_stray_message(system, entry))


async def store_stray_message(system, entry):
    async with system.admin_on_nats() as client:
        await (await client.link()).request("attest.log.other.run.stray", entry)


def harm_the_nodes_files(system, seen):
    """A second node has the same counts and other bytes, and a chain that has its key is called erased."""
    (node,) = system.cluster.nodes
    disk, states = system.disks.of(node.name), node.states()
    node.kill()
    block = next(disk.glob("jetstream/*/streams/ATTEST/msgs/1.blk"))
    block.write_bytes(block.read_bytes().replace(b'"work"', b'"rest"', 1))
    seen.replicas["node1"] = read_replica(disk, states)
    seen.erased |= keys_of(disk, ["run/http-0-0"])
    return seen
