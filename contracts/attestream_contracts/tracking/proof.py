"""The evidence that the ledger stores with a resolution."""

import msgspec


class Proof(msgspec.Struct, frozen=True, omit_defaults=True):
    """The message that resolved an item. `sender`, `time`, `seq` and `hash` are its observation's."""

    obs_id: str
    sender: str | None = None
    time: str | None = None
    seq: int | None = None
    hash: str | None = None
    via: str | None = None
    """`about` or `reply_to`: what links the observation to the item."""
    unchecked: bool = False
    """No observation stands behind it: these are the words of an imported file."""
