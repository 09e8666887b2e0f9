"""The events that change settings, begin an epoch or erase attachments, and the fold of the settings."""

from typing import Annotated

from msgspec import Meta
from msgspec.structs import asdict, replace

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import decode_fields
from attestream_contracts.log.data import Count, Data, NamespaceSettings, Prose, Rates
from attestream_contracts.log.entry import Record
from attestream_contracts.log.erasure import Eraser, ErasureReason
from attestream_contracts.log.kind import EventType, Submission
from attestream_contracts.log.subjects import settings_chain
from attestream_contracts.profiles.decide import check_own_axes


class NamespaceConfigured(Data, frozen=True):
    """Some of a namespace's settings changed."""

    changes: NamespaceSettings
    by: str | None = None
    reason: Prose | None = None


class EpochStarted(Data, frozen=True):
    """An operator told the notary to sign the log as it is, under a new origin."""

    epoch: Count
    reason: str
    last_checkpoint: str
    by: str | None = None
    problem: str | None = None
    """Why the notary had stopped signing, if it had."""


class AttachmentErased(Data, frozen=True):
    """From this entry on, no read gives these attachments, and their objects go."""

    digests: Annotated[
        list[Annotated[str, Meta(pattern="^[0-9a-f]{64}$", max_length=64)]], Meta(min_length=1)
    ]
    reason: ErasureReason
    by: Eraser | None = None


SETTINGS_EVENTS = {"namespace.configured": EventType(NamespaceConfigured, "admin")}
EPOCH_EVENTS = {"notary.epoch_started": EventType(EpochStarted, "service")}
ERASURE_EVENTS = {"attachment.erased": EventType(AttachmentErased, "operator")}


def evolve_settings(settings: NamespaceSettings, record: Record) -> NamespaceSettings:
    if not isinstance(record.event, NamespaceConfigured):
        return settings
    changes = asdict(record.event.changes)
    return replace(settings, **{name: value for name, value in changes.items() if value is not None})


def check_settings(sent: Submission) -> None:
    if not isinstance(sent.event, NamespaceConfigured):
        return
    # Checked here and not by the type, so that a setting which a newer ledger stored stays readable.
    known, changes = NamespaceSettings.__struct_fields__, decode_fields(sent.inline["changes"])
    for name in changes:
        if name not in known:
            raise Refused(Code.INVALID_DATA, f"unknown setting {quoted(name)}; use one of {', '.join(known)}")
    for model, rates in decode_fields(changes["prices"]).items() if sent.event.changes.prices else ():
        for name in decode_fields(rates).keys() - Rates.__struct_fields__:
            choices = ", ".join(Rates.__struct_fields__)
            raise Refused(Code.INVALID_DATA, f"unknown rate {quoted(name)} of {quoted(model)}; use {choices}")
    if sent.chain != settings_chain(sent.chain.namespace):
        raise Refused(Code.WRONG_CHAIN, f"{sent.type} belongs on the subject settings/namespace")
    check_own_axes(sent.event.changes)
