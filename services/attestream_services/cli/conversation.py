"""`attestream conversation`."""

from collections.abc import Iterator
from typing import Annotated

from cyclopts import Parameter
from msgspec.structs import replace

from attestream_contracts.api.queries import GetConversation, ListMessages, Paged
from attestream_contracts.conversation import MessagePage, Turn
from attestream_contracts.jsontext import encode
from attestream_contracts.limits import MAX_PAGE_ITEMS
from attestream_services.cli.common import DEFAULTS, Common
from attestream_services.cli.printing import Indented, Part, print_json, say, short_time


async def conversation(
    id: Annotated[str, Parameter(help="The value of its runs' label `conversation`.")],
    /,
    *,
    run: Annotated[bool, Parameter(help="ID is a run's: show that run's messages alone.")] = False,
    common: Common = DEFAULTS,
) -> None:
    """Show the messages of a conversation's runs, in order."""
    query: Paged[MessagePage] = ListMessages(run=id) if run else GetConversation(conversation=id)
    async with common.connect() as session:
        if common.json:
            return print_json(await session.whole(query, "messages"))
        query, speaking = replace(query, limit=MAX_PAGE_ITEMS), None
        while True:
            page = await session.read(query)
            for turn in page.messages:
                if turn.run != speaking:
                    say(speaking and "", f"run {turn.run}, {short_time(turn.time)} UTC")
                    speaking = turn.run
                say("", *_drawn(turn))
            if page.next is None:
                return say(None if speaking else "No messages are recorded.")
            query = replace(query, cursor=page.next)


def _drawn(turn: Turn) -> Iterator[Part]:
    remarks = (turn.name, "(failed)" * turn.failed, "(cut short)" * turn.truncated)
    yield " ".join(filter(None, (turn.role, *remarks, *(f"[{kind}]" for kind in turn.media))))
    yield Indented(turn.text) if turn.text else None
    for call in turn.tool_calls:
        arguments = "" if call.arguments is None else f" {encode(call.arguments).decode()}"
        yield f"  calls {call.name}{arguments}"
