"""Making every server of a cluster drop the files in which destroyed keys lay.

A server that crashed, or was away, learns from a snapshot that a page was deleted, and then leaves its
bytes. It does remove a file that has no message left. So padding fills the newest file, and every page
moves behind it.
"""

from contextlib import suppress

from attestream.transport.link import Link
from attestream_contracts.limits import MAX_MESSAGE_BYTES, MIB
from attestream_services.runtime.jetstream import api
from attestream_services.runtime.jetstream.streams import KEYS
from attestream_services.runtime.sealed.keys import delete_message

PADDING = "attest.keys.padding"
"""The last such message is empty once no page shares its file. It then stays, as the stream's first."""

_LARGEST_FILE_BYTES = 8 * MIB
_PADDING_MESSAGES = _LARGEST_FILE_BYTES // MAX_MESSAGE_BYTES + 1


async def next_step(link: Link) -> int | None:
    """None if no file can hold a deleted page. Else the padding to move behind, or 0 if there is none."""
    info = await api.leader_info(link, KEYS)
    if info["config"].get("num_replicas", 1) == 1:
        return None
    last = await api.get_message(link, KEYS, last_by_subj=PADDING)
    if last and info["state"]["first_seq"] < last.position:
        return last.position
    return 0 if info["state"].get("num_deleted") or (last and last.payload) else None


async def renew_files(link: Link) -> bool:
    """Whether there was anything to do. It can be interrupted, and several may do it at once."""
    if (end := await next_step(link)) is None:
        return False
    await _move_behind(link, end or await _pad(link))
    return True


async def _pad(link: Link) -> int:
    sequences = [await api.store(link, PADDING, bytes(MAX_MESSAGE_BYTES)) for _ in range(_PADDING_MESSAGES)]
    unbroken = {"Nats-Expected-Last-Sequence": str(sequences[0] + _PADDING_MESSAGES - 1)}
    with suppress(api.BrokerError):  # a page came between, so this will be done again
        return await api.store(link, PADDING, b"", unbroken)
    return sequences[-1]


async def _move_behind(link: Link, end: int) -> None:
    """A message is deleted only when its subject has a later one."""
    while (
        old := await api.get_message(link, KEYS, seq=1, next_by_subj="attest.keys.>")
    ) and old.position < end:
        try:
            newest = await api.get_message(link, KEYS, last_by_subj=old.subject)
            if newest is None or newest.position <= old.position:  # less, from a server that is behind
                await api.store(link, old.subject, old.payload, api.guard(old.position))
        except api.BrokerError as error:
            if error.number not in api.WRONG_LAST_SEQUENCE:
                raise
        else:
            await delete_message(link, old, overwrite=False)
