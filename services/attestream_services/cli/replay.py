"""`attestream replay`."""

import re
import sys
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from functools import partial
from pathlib import Path

from attestream.transport.replay import Entry, Replay
from attestream_contracts.errors import quoted
from attestream_contracts.jsontext import decode_fields, encode
from attestream_contracts.text import count
from attestream_services.cli.common import DEFAULTS, Common, UsageError, as_usage
from attestream_services.cli.files import Output, writing
from attestream_services.cli.runs import print_entry
from attestream_services.cli.view import overview
from attestream_services.ops.replay import Past, Sink, line_of, play, to_file, to_subject

_SEQ = re.compile(r"[0-9]{1,8}")
"""Longer numbers are Unix times."""
_SUBJECT = re.compile(r"(?=.{1,256}\Z)[!-)+-\-/-=?-~]+(?:\.[!-)+-\-/-=?-~]+)*")
"""Tokens of printable ASCII without a space, a dot or a wildcard."""


async def replay(
    run: str | None = None,
    /,
    *,
    until: str | None = None,
    after: str | None = None,
    speed: float | None = None,
    output: Output = None,
    to: str | None = None,
    content: bool = False,
    common: Common = DEFAULTS,
) -> None:
    """Play recorded history back, in order. Nothing is executed again, and nothing is recorded.

    Args:
        run: The run's id. Without one, the whole namespace.
        until: A time, or the seq of one of the run's entries. A run is then shown as it stood.
        after: The position at which an earlier replay ended.
        speed: 1 plays at the pace at which it happened, 10 ten times as fast. Default: at once.
        to: Publish each stored line on this NATS subject, which cannot be one of the ledger's.
        content: With --output or --to, put each entry's content into its line, which then has another hash.
    """
    if output and to is not None:
        raise UsageError("give --output or --to, not both")
    if to is not None:
        _check_subject(to)
    shows_run, target = run is not None and until is not None, output or to
    if shows_run and after is not None:
        raise UsageError("a run as it stood needs all its entries; leave out --after or --until")
    with as_usage():
        end = int(until) if until and _SEQ.fullmatch(until) else until
        playing = Replay(run, after=after, until=end, speed=speed)
    only_the_run = shows_run and common.json
    async with common.connect(broker_for=to and "replay --to") as session, AsyncExitStack() as stack:
        sinks: list[AbstractAsyncContextManager[Sink]] = []
        if target:
            sink = (
                partial(to_file, target)
                if isinstance(target, Path)
                else partial(to_subject, session.client, target)
            )
            sinks.append(sink(content=content))
        elif not only_the_run:
            sinks.append(nullcontext(partial(_to_terminal, common.json)))
        if past := Past(session, stack) if shows_run else None:
            sinks.append(nullcontext(past.take))
        with writing(output):
            played, position = await play(session, playing, sinks)
        if past and run is not None:
            then, steps = await past.run(run)
            common.show(decode_fields(encode(then)) | {"steps": steps}, "", *overview(then, steps))
    if target and not only_the_run:
        position = position or after
        onward = f" --after {position} goes on from there." if position else ""
        said = f"Replayed {count(played, 'entry', 'entries')} to {target}.{onward}"
        common.show({"entries": played, "position": position}, said)


def _check_subject(subject: str) -> None:
    if not _SUBJECT.fullmatch(subject):
        raise UsageError(f"{quoted(subject)} is no subject to publish on; write one like audit.replay")
    if subject.partition(".")[0] == "attest" or subject.startswith(("$", "_INBOX", "_R_")):
        fault = f"{quoted(subject)} belongs to the ledger or the broker, and a replay never feeds those"
        raise UsageError(f"{fault}; choose one like audit.replay")


async def _to_terminal(as_json: bool, entry: Entry) -> None:
    attached = f"  attached: {', '.join(entry.attachments)}" if entry.attachments else ""
    print_entry(line_of(entry, content=True), as_json, attached)
    sys.stdout.flush()
