"""What a round left behind, read from files wherever the product can be left out."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import suppress
from hashlib import file_digest

import httpx

from attestream_contracts.errors import Refused
from attestream_services.runtime.sealed.renewal import next_step
from attestream_services.runtime.startup import PROJECTORS
from tests.faults.checker.observed import Lines, Observed, Served
from tests.faults.cluster import wait_until
from tests.faults.round.node_files import keys_of, read_replica
from tests.faults.round.projections import digests_of
from tests.faults.round.system import API, WHOLE_LOG_PATIENCE_S
from tests.faults.round.users import SECRET

_ALARM = re.compile(r"^.*(?: ERROR | CRITICAL |Traceback|is not the one|refused a).*$", re.MULTILINE)
_NO_ROOM = re.compile(r"disk is full|no space left", re.IGNORECASE)
_COUNT_OUTDATED = """
import sqlite3, sys
db = sqlite3.connect(f"file:{sys.argv[1]}?mode=ro", uri=True)
print(*db.execute("SELECT count(*) FROM outdated").fetchone())
"""


def observe(system, people, authids, cosigners, filled=()):
    """It stops the services. `filled` names the members whose disk was full for a while."""
    system.cluster.wait_whole()
    _wait_for_projectors(system)
    checkpoints = [*people.reader.checkpoints, _last_checkpoint(system)]
    cosigned = (
        [*people.reader.cosigned, _last_cosigned(system, checkpoints[-1], cosigners)] if cosigners else []
    )
    lines, plain = _download(system, "disclosed.log", disclosed=True), _download(system, "plain.log")
    attachments = {digest: _attachment(system, digest) for digest in _digests(plain)}
    counted_steps = _count_steps(system)
    projections = _stop_and_digest(system)
    holding = _files_with(system, people.eraser.secrets.values())
    for member in system.projectors:
        system.wipe(member)
        member.start()
    _wait_for_projectors(system)
    checkpoints.append(_last_checkpoint(system))
    keys = _get(system, "/keys").text.split()
    _wait_for_renewal(system)
    rebuilt = _stop_and_digest(system)
    with plain.path.open("rb") as file:
        served_log = file_digest(file, "sha256").hexdigest()
    return Observed(
        journals={source: Lines(system.folder / f"{source}.journal") for source in authids},
        authids=authids,
        lines=lines,
        served_log=served_log,
        attachments=attachments,
        replicas=_replicas(system),
        erased=keys_of(system.disks.of(system.cluster.nodes[0].name), people.eraser.erased),
        master_key=bytes.fromhex((system.config / "services/content.key").read_text()),
        files_with_erased_text=sorted(holding | _files_with(system, people.eraser.secrets.values())),
        checkpoints=checkpoints,
        cosigned=cosigned,
        keys=keys,
        cosigners=cosigners,
        projections=projections,
        rebuilt=rebuilt,
        counted_steps=counted_steps,
        wrong_answers=[answer for user in people for answer in user.wrong_answers],
        alarms=[
            f"{name}: {line}"
            for name, member in system.members.items()
            for line in _ALARM.findall(member.log.read_text())
            if not (name in filled and _NO_ROOM.search(line))
        ],
    )


def _get(system, path, **params):
    return system.ask("GET", API + path, params=params)


def _wait_for_projectors(system):
    end = max(node.log_end() for node in system.cluster.nodes)

    def all_at_the_end():
        statuses = map(system.statuses().get, PROJECTORS)
        return all(it and (it.get("needs_operator") or (it.get("reached") or 0) >= end) for it in statuses)

    system.wait_until(all_at_the_end, WHOLE_LOG_PATIENCE_S)
    system.wait_until(lambda: not _unwritten_traces(system), WHOLE_LOG_PATIENCE_S)


def _unwritten_traces(system):
    """A running run's file is written some time after its entries are folded."""
    (store,) = system.disks.of(".").glob("*/projections/traces.sqlite3")
    inside = system.disks.folder / store.relative_to(system.disks.of("."))
    return int(subprocess.check_output([*system.disks.prefix, sys.executable, "-c", _COUNT_OUTDATED, inside]))


def _last_checkpoint(system):
    key = _get(system, "/keys").text.split()[0]
    return Served(_get(system, "/checkpoint", after="latest").raise_for_status().text, key, None)


def _last_cosigned(system, last, cosigners):
    def by_all():
        found = _get(system, "/cosigned", size=last.note.split("\n")[1], wait=5).raise_for_status().json()
        note = found["checkpoint"] or ""
        return all(f"— {key.partition('+')[0]} " in note for key in cosigners) and note

    return last._replace(note=system.wait_until(by_all))


def _download(system, name, **params):
    def is_whole():
        with suppress(httpx.HTTPError), system.http.stream("GET", f"{API}/log", params=params) as response:
            with (system.folder / name).open("wb") as file:
                file.writelines(response.raise_for_status().iter_bytes())
            return True

    system.wait_until(is_whole, WHOLE_LOG_PATIENCE_S)
    return Lines(system.folder / name)


def _digests(lines):
    notes = (json.loads(line)["data"].get("$ledger", {}) for line in lines if b'"attachments"' in line)
    return {each["digest"] for note in notes for each in note.get("attachments", {}).values()}


def _attachment(system, digest):
    response = _get(system, f"/attachments/{digest}")
    return bytes.fromhex(response.headers.get("Attestream-Salt", "")) + response.content


def _count_steps(system):
    steps, cursor = 0, ""
    while cursor is not None:
        page = _get(system, "/runs", limit=1000, cursor=cursor).json()
        steps, cursor = steps + sum(run["step_count"] for run in page["runs"]), page.get("next")
    return steps


def _stop_and_digest(system):
    digests = {}
    for member in system.projectors:
        member.kill()
        digests |= digests_of(system.disks.of(member.name))
    return digests


def _files_with(system, secrets):
    """On every disk, and in every log."""
    wanted, word, found = {each.encode() for each in secrets}, re.compile(SECRET.encode() + rb"\w{16}"), set()
    for path in (*system.disks.of(".").rglob("*"), *(each.log for each in system.members.values())):
        with suppress(FileNotFoundError, IsADirectoryError):  # the nodes still run
            if wanted.intersection(word.findall(path.read_bytes())):
                found.add(str(path).rpartition(f"{system.folder}/")[2])
    return found


def _replicas(system):
    def extents(node):
        return sorted((name, it["last_seq"], it["messages"]) for name, it in node.states().items())

    nodes = system.cluster.nodes
    with suppress(AssertionError):  # the checker says so
        wait_until(lambda: all(extents(node) == extents(nodes[0]) for node in nodes), 30)
    disks = {node: system.disks.of(node.name) for node in nodes}
    return {
        node.name: read_replica(disks[node], node.states(), [disks[it] for it in system.cluster.others(node)])
        for node in nodes
    }


def _wait_for_renewal(system):
    """Until the files in which destroyed keys lay have been replaced."""

    async def is_done():
        async with system.admin_on_nats() as client:
            with suppress(Refused):
                return await next_step(await client.link()) is None

    system.wait_until(lambda: asyncio.run(is_done()), WHOLE_LOG_PATIENCE_S)
