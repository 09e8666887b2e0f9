"""`attestream backup` and `attestream restore`."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, BinaryIO

from cyclopts import Parameter

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.text import count
from attestream_services.cli.common import Json, UsageError, on_the_broker
from attestream_services.cli.printing import EXIT_REFUSED, complain, counting, report
from attestream_services.ops.backup import ArchiveError
from attestream_services.ops.backup.archive import ArchiveReader, Contents
from attestream_services.ops.backup.backup import back_up
from attestream_services.ops.backup.restore import Sources
from attestream_services.ops.backup.restore import check as check_sources
from attestream_services.ops.backup.restore import restore as restore_archive
from attestream_services.ops.up.access import as_services
from attestream_services.runtime.jetstream.streams import UnsafeStream
from attestream_services.runtime.startup import CannotStart


async def backup(
    output: Annotated[Path, Parameter(alias="-o")],
    *,
    signing_key: Annotated[bool, Parameter(negative="--no-signing-key")] = True,
    keys: Path | None = None,
    json: Json = False,
) -> int:
    """Write one archive of every namespace, from a running ledger.

    Args:
        output: The file to write. One that exists is replaced, once the new one is whole.
        signing_key: Put the notary's signing key in. Whoever can read the archive can then sign as this
            ledger.
        keys: Write the content keys to this file, and not into the archive. Name the same file each time:
            it opens every earlier archive too, but not what has been erased since.
    """
    for path in filter(None, (output, keys)):
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is not a plain file; name the file itself")
    if keys and keys.resolve() == output.resolve():
        raise UsageError("--keys must name another file than the archive")
    settings = as_services(on_the_broker(Settings(), "backup"))
    async with Client(settings, "attestream-backup") as client:
        with _working(f"write {output}") as progress:
            target, apart = output.resolve(), keys and keys.resolve()
            contents = await back_up(
                client, settings, target, signing_key=signing_key, keys_path=apart, on_progress=progress
            )
    note = "It holds the content keys, so what is erased from now on stays in it; --keys keeps them apart."
    if keys:
        note = f"Its content opens only with {keys}. Keep that safe, and keep no older copy of it."
    report(json, contents, f"Wrote {_sizes(contents)} to {output}.", _about_the_key(contents), note)
    _complain_of(contents, "may lack their attachments; upgrade attestream and back up again")
    return (
        EXIT_REFUSED
        if contents.newer_entries or contents.missing_attachments or contents.missing_content
        else 0
    )


async def restore(
    file: Path,
    /,
    *,
    keys: Path | None = None,
    erasures: Annotated[tuple[Path, ...], Parameter(negative=(), consume_multiple=False)] = (),
    bring_back_erased: bool = False,
    new_epoch: bool = False,
    check: bool = False,
    json: Json = False,
) -> None:
    """Bring an archive into an empty home, and into the empty broker at ATTESTREAM_NATS_URL if that is set.

    Args:
        file: An archive that `attestream backup` wrote.
        keys: The newest file that `backup --keys` wrote.
        erasures: A later archive of the same ledger. What it shows as erased is erased again.
        bring_back_erased: Do not repeat the later erasures that are known from the archive's own home.
        new_epoch: The ledger went on after the archive, so each of its namespaces begins a new epoch.
        check: Only check that the archive is whole.
    """
    settings = Settings() if check else on_the_broker(Settings(), "restore")
    with ExitStack() as files, _working(f"restore {file} into {settings.home}") as on_progress:

        def reader(path: Path) -> ArchiveReader:
            return ArchiveReader(files.enter_context(_opened(path)))

        sources = Sources(
            reader(file), reader(keys) if keys else None, list(map(reader, erasures)), not bring_back_erased
        )
        contents = await (
            check_sources(sources)
            if check
            else restore_archive(sources, settings, on_progress, new_epoch=new_epoch)
        )
    sizes, time, key = _sizes(contents), contents.created_at, _about_the_key(contents)
    if check:
        report(json, contents, f"The archive of {time} is whole: {sizes}.", key)
    else:
        erased = _about_erasures(contents)
        views = f"`attestream {'serve' if settings.nats_url else 'up'}` rebuilds the views and trace files."
        epochs = [_about_epochs(contents.new_epochs)] if contents.notary_files else []
        tokens = [_about_the_tokens(contents)] if contents.tokens else []
        hooks = [_about_the_webhooks(contents)] if contents.webhooks else []
        report(
            json, contents, f"Restored {sizes}, as of {time}.", key, erased, *epochs, *tokens, *hooks, views
        )
    _complain_of(contents, "holds them byte for byte; upgrade attestream to read them")


def _opened(file: Path) -> BinaryIO:
    try:
        if file.exists() and not file.is_file():
            raise UsageError(f"{file} is not a plain file; an archive is read twice, so save it as one")
        return file.open("rb")
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None


@contextmanager
def _working(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Show progress, word the failures, and let SIGTERM clean up as Ctrl-C does."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    loop.add_signal_handler(signal.SIGTERM, task.cancel)
    try:
        with counting("commits") as progress:
            yield progress
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except (ArchiveError, UnsafeStream) as error:
        raise CannotStart(str(error)) from None
    except OSError as error:
        remedy = "check the folder, its rights and its room"
        raise CannotStart(f"cannot {doing}: {error.strerror}; {remedy}") from None
    finally:
        loop.remove_signal_handler(signal.SIGTERM)


def _sizes(contents: Contents) -> str:
    return f"{count(contents.entries, 'entry', 'entries')} and {count(contents.attachments, 'attachment')}"


def _about_the_key(contents: Contents) -> str:
    if contents.signing_key:
        return "The archive HOLDS the signing key, unencrypted: whoever can read it can sign as this ledger."
    if contents.notary_files:
        return "The archive holds the notary's checkpoints and verifier keys, and NOT the signing key."
    return "The archive holds NO signing key and no checkpoint: the home had no notary's folder."


def _about_erasures(contents: Contents) -> str:
    again = count(contents.erased_again, "chain or attachment", "chains and attachments")
    known = f"Erased again, as they had been since: {again}. " if contents.erased_again else ""
    return (
        f"{known}Content that was erased after that time, unknown to this restore, is back: erase it again."
    )


def _about_epochs(namespaces: tuple[str, ...] | None) -> str:
    if namespaces is None:
        return (
            "Every namespace of the archive goes on in a new epoch. In one that was made after that time, "
            "run `attestream epoch` before its next event."
        )
    known = f"A new epoch begins in {', '.join(namespaces)}, which had gone on. " if namespaces else ""
    return (
        f"{known}If {'another' if namespaces else 'any'} namespace got lines after that time, restore with "
        "--new-epoch instead, or its witnesses will see a second history."
    )


def _about_the_webhooks(contents: Contents) -> str:
    held = f"The archive held {count(contents.webhooks, 'webhook')}"
    return f"{held}, which this ledger will send to; `attestream webhook list` shows them."


def _about_the_tokens(contents: Contents) -> str:
    again = "Revoke again any that was revoked after that time; `attestream token list` shows them."
    return f"The archive held {count(contents.tokens, 'token')}. {again}"


def _complain_of(contents: Contents, if_newer: str) -> None:
    if contents.newer_entries:
        newer = count(contents.newer_entries, "entry has", "entries have")
        complain(f"{newer} a newer format than this version reads. The archive {if_newer}")
    if missing := contents.missing_attachments:
        complain(f"the archive lacks {count(missing, 'attachment')} that the ledger had lost")
    if missing := contents.missing_content:
        complain(f"the archive lacks the content of {count(missing, 'commit')}, which the ledger had lost")
