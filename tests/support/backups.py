"""Backups and restores inside the test's own event loop."""

from contextlib import ExitStack

from attestream_services.ops.backup import restore as restoring
from attestream_services.ops.backup.archive import ArchiveReader
from attestream_services.ops.backup.backup import back_up


def _unheard(*_):
    pass


def backup(services, path, signing_key=True, keys=None):
    options = {"signing_key": signing_key, "keys_path": keys, "on_progress": _unheard}
    return back_up(services.client, services.settings, path, **options)


async def restore(path, settings, keys=None, later=(), looks_in_home=True, on_progress=_unheard, **options):
    with ExitStack() as files:
        log, of_keys, *others = (
            each and ArchiveReader(files.enter_context(each.open("rb"))) for each in (path, keys, *later)
        )
        return await restoring.restore(
            restoring.Sources(log, of_keys, others, looks_in_home), settings, on_progress, **options
        )
