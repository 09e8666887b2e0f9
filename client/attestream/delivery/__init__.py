"""From a recorded event to a receipt: memory, then the ledger, by way of the spool where it must."""

from attestream.delivery.erasure import damaged_spool, discard_spooled, send_spooled
from attestream.delivery.outbox import deliver_spool
from attestream.delivery.spool import Spool

__all__ = ["Spool", "damaged_spool", "deliver_spool", "discard_spooled", "send_spooled"]
