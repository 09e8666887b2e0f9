"""`attestream webhook`."""

import sys
from math import inf
from typing import Annotated, get_args

from cyclopts import App, Parameter

from attestream_contracts.api.queries import AddWebhook, ListWebhooks, RemoveWebhook
from attestream_contracts.errors import quoted
from attestream_contracts.webhooks.hooks import BodyFormat, Occasion, Webhook, occasions, read_url
from attestream_services.cli.common import DEFAULTS, Common, UsageError, as_usage
from attestream_services.cli.printing import Table, print_json, say, short_time

webhook = App(name="webhook")


@webhook.command
async def add(
    url: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    on: Annotated[list[str], Parameter(consume_multiple=True)],
    format: BodyFormat = "standard",
    common: Common = DEFAULTS,
) -> None:
    """Have a receiver told of what happens from now on, and print the secret that signs its messages.

    Args:
        url: Where to post. With -, it is read from standard input, and so stays out of the shell's history.
        on: Any of lost, failed, flagged, approval, alarm and cost=DOLLARS.
        format: slack is for an incoming webhook of Slack.
    """
    url, (chosen, cost_usd) = sys.stdin.readline().strip() if url == "-" else url, _read_occasions(on)
    with as_usage():
        read_url(url)
        query = AddWebhook(url=url, on=occasions(chosen, cost_usd), cost_usd=cost_usd, format=format)
    issued = await common.read(query)
    if common.json:
        return print_json(issued)
    print(
        f"Added webhook {issued.id}, on {_on(issued)}. Its receiver checks with this secret:", file=sys.stderr
    )
    return say(issued.secret)


@webhook.command(name="list")
async def list_webhooks(*, common: Common = DEFAULTS) -> None:
    """List webhooks and how their deliveries go, without their secrets and paths."""
    found = await common.read(ListWebhooks())
    rows = ((h.id, h.origin, _on(h), h.format, short_time(h.delivered_at), h.problem) for h in found.webhooks)
    columns = ("ID", "RECEIVER", "ON", "FORMAT", "DELIVERED (UTC)", "PROBLEM")
    empty = "There are no webhooks. `attestream webhook add URL --on failed` adds one."
    common.show(found, Table(columns, rows, empty))


@webhook.command
async def remove(id: str, /, *, common: Common = DEFAULTS) -> None:
    """Remove a webhook, with what it has yet to be sent.

    Args:
        id: As `webhook list` shows it.
    """
    removed = await common.read(RemoveWebhook(webhook=id))
    common.show(removed, f"Removed webhook {removed.id}, to {removed.origin}.")


def _read_occasions(given: list[str]) -> tuple[list[Occasion], float | None]:
    known: dict[str, Occasion] = {name: name for name in get_args(Occasion) if name != "cost"}
    chosen, cost_usd = [], None
    for word in filter(None, map(str.strip, ",".join(given).split(","))):
        if word in known:
            chosen.append(known[word])
        elif word.startswith("cost=") and cost_usd is None and 0 <= (amount := _number(word[5:])) < inf:
            cost_usd = amount
        else:
            raise UsageError(f"--on takes {', '.join(known)} and one cost=DOLLARS, and not {quoted(word)}")
    return chosen, cost_usd


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return inf


def _on(hook: Webhook) -> str:
    return ", ".join(f"cost={hook.cost_usd:g}" if name == "cost" else name for name in hook.on)
