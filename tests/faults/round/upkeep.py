"""What an operator does to a system under load, step by step as the manual and the changelog say."""

import filecmp
import shutil
import signal

from tests.faults.round.system import Release


def _reload_nodes(system):
    def reloads():
        return [node.log.read_text().count("Reloaded server configuration") for node in system.cluster.nodes]

    before = reloads()
    for node in system.cluster.nodes:
        node.signal(signal.SIGHUP)
    system.wait_until(lambda: all(now > then for now, then in zip(reloads(), before, strict=True)))


def rotate_nats_keys(system):
    """The key's file is away for a moment, so no service may be about to read it."""
    system.wait_until(lambda: all(member.has_logged for member in system.services))
    key = system.config / "services/services.nk"
    old = key.rename(key.with_name("services.old.nk"))
    system.write_config()
    _reload_nodes(system)
    for member in system.services:
        member.restart()
    old.unlink()
    system.write_config()
    _reload_nodes(system)


def rotate_certificates(system):
    sets = (system.folder / "certificates").iterdir()
    (unused,) = (each for each in sets if not filecmp.cmp(each / "tls.crt", system.tls / "tls.crt", False))
    for name in ("tls.crt", "tls.key"):
        shutil.copyfile(unused / name, system.tls / name)
    _reload_nodes(system)
    system.gateway.restart()


ROTATE = {"nats_keys": rotate_nats_keys, "certificates": rotate_certificates}


def upgrade(system, load, nats_server):
    """From the first release. Producers get on after each step, and keep that release's SDK to the end."""

    def replace(*members):
        for member in members:
            member.env["PYTHONPATH"] = system.env()["PYTHONPATH"]
            member.restart()

    system.release = Release(nats_server)
    system.write_config()
    system.set_up_streams()
    replace(*system.projectors)
    system.wait_until(lambda: system.statuses().get("notary", {}).get("ready"))
    for member in (*system.ledgers, system.gateway):
        replace(member)
        load.wait_for_progress()
    for node in system.cluster.nodes:
        node.stop()
    for node in system.cluster.nodes:
        node.move_to(nats_server)
    system.cluster.start()
    system.set_up_streams()
    system.cluster.wait_whole()
    load.wait_for_progress()
