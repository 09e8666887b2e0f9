"""Fields that a namespace or a run keeps private, whether or not an event's producer asked for it."""

from collections.abc import Collection, Generator
from difflib import get_close_matches

from msgspec import UNSET
from msgspec.structs import replace

from attestream_contracts.chains.kinds import EVENT_TYPES, EXTENSION, event_type
from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import decode_fields, decode_typed, encode, value_of, without_nulls
from attestream_contracts.log.attachments import ATTACHABLE, can_attach
from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.log.kind import Found, Need, Submission
from attestream_contracts.log.subjects import ChainName
from attestream_contracts.runs.events import RunAnnotated, RunStarted, RunStep, RunStopped
from attestream_contracts.runs.failures import is_error_type
from attestream_contracts.runs.fold import Run
from attestream_contracts.runs.outcome import normalise_reason
from attestream_contracts.spans.decide import trace_of_run
from attestream_contracts.spans.events import OtelSpan

EVERY_FIELD = "*"
QUOTING = ("error", "imported", "attributes")
"""Fields that hold copies of others: an exception's message, a foreign file's rest, a span's rest."""
MAX_LATE_ANCESTORS = 64
"""An event looks this far through runs that each started before their parent, or are of format 1."""

Private = tuple[str, ...] | None


def stated_private(state: object, sent: Submission) -> tuple[Private, str | None]:
    """The private fields of the event's run, and if nothing is known of them, the run that may know."""
    if isinstance(state, Run):
        return state.private, state.private_from
    if isinstance(start := sent.event, RunStarted):
        return sent.private, start.parent.run if start.parent else None
    return None, sent.event.run if isinstance(sent.event, OtelSpan) else None


def gather_private(namespace: str, run_id: str | None) -> Generator[Need, Found, Private]:
    """What a run passes down. Each run knows that of all above it which had started before it."""
    for _ in range(MAX_LATE_ANCESTORS):
        if run_id is None or trace_of_run(run_id):
            break
        run: Run | None = (yield Need(ChainName(namespace, "run", run_id), lambda run: run is not None)).state
        if run is None or run.private is not None:
            return run.private if run else None
        run_id = run.private_from
    return None


def make_private(sent: Submission, settings: NamespaceSettings, of_run: Private = None) -> Submission:
    """The submission, with the fields that its namespace or its run keeps private detached as well."""
    if of_run is not None and isinstance(sent.event, RunStarted):
        sent = replace(sent, private=of_run)
    if not (settings.private_fields or of_run):
        return sent
    private = _private(sent, (*(settings.private_fields or ()), *(of_run or ())))
    if not (leaving := private & sent.inline.keys()):
        return replace(sent, large=sent.large - private) if private else sent
    inline = {name: value for name, value in sent.inline.items() if name not in leaving}
    encoded = encode(inline)
    return replace(
        sent,
        # Read again, so that no rule sees the content and copies it into a note.
        event=decode_typed(encoded, type(sent.event)),
        inline=inline,
        encoded=encoded,
        detached=sent.detached | {name: sent.inline[name] for name in sorted(leaving)},
        large=sent.large - private,
    )


def _private(sent: Submission, private: Collection[str]) -> set[str]:
    known = event_type(sent.type) or EXTENSION
    quotes = _reports_an_error(sent) or ("output" in private and _is_imported_stop(sent))
    wanted = {*private, *QUOTING, *(("summary", "result") if quotes else ())}
    return {
        name
        for name in (*without_nulls(sent.inline), *sent.large)
        if (name in wanted or (EVERY_FIELD in wanted and not _names_an_error(sent, name)))
        and can_attach(name, known)
    }


def _names_an_error(sent: Submission, field: str) -> bool:
    """Like a tool's name, an error's type is no content. It is private only where it is listed by name."""
    is_stated = (
        field == "error_type" and field in sent.inline and isinstance(sent.event, RunStep | RunStopped)
    )
    return is_stated and is_error_type(value_of(sent.inline[field]))


def _is_imported_stop(sent: Submission) -> bool:
    """An importer makes the model's last output the run's summary."""
    return isinstance(sent.event, RunStopped) and "imported" in sent.inline | sent.detached


def _reports_an_error(sent: Submission) -> bool:
    stop = sent.event
    if not isinstance(stop, RunStopped):
        return False
    result = b"" if stop.result is UNSET else bytes(stop.result)
    holds_error = result.startswith(b"{") and "error" in without_nulls(decode_fields(result))
    return holds_error or normalise_reason(stop.reason) in ("error", "timed_out")


def check_private_fields(names: Collection[str]) -> None:
    """A name that cannot take effect would let the real field into indexes and trace files."""
    # An annotation is in no index or trace file, and `note` and `score` are also keys of producers' own.
    types = [known.data for known in EVENT_TYPES.values() if known.data is not RunAnnotated]
    for name in names:
        if name in (*ATTACHABLE, *QUOTING, EVERY_FIELD):
            continue
        if any(name in each.__struct_fields__ for each in types):
            raise Refused(
                Code.NOT_ATTACHABLE,
                f"private_fields: {quoted(name)} cannot be private, because the ledger's rules read it; "
                f"choose from {', '.join(ATTACHABLE)}, keys of your own, or {EVERY_FIELD} for all of these",
            )
        meant = get_close_matches(name.lower(), ATTACHABLE, 1, cutoff=0.8)
        if meant and meant[0] not in names:
            raise Refused(
                Code.NOT_ATTACHABLE,
                f"private_fields names {quoted(name)}; did you mean {meant[0]!r}? "
                "If it is a key of your own, list both",
            )
