"""`attestream token`."""

import sys
from datetime import UTC, datetime
from typing import Annotated

import msgspec
from cyclopts import App, Parameter

from attestream_contracts.api.access import ALL_NAMESPACES, NewToken, Token, TokenRole, Tokens, id_in
from attestream_contracts.text import plain
from attestream_services.cli.common import DEFAULTS, Common, UsageError, on_the_broker
from attestream_services.cli.printing import Table, print_json, say, short_time
from attestream_services.ops.tokens import keeper_of

TokenOrId = Annotated[str, Parameter(name="ID", help="The token's id, or the token itself.")]

token = App(name="token")


@token.command
async def create(
    *,
    role: TokenRole,
    all_namespaces: bool = False,
    name: str | None = None,
    days: float | None = None,
    rate: int | None = None,
    common: Common = DEFAULTS,
) -> None:
    """Make a token, and print it. Only its hash is kept, so nothing can show it again.

    Args:
        role: A producer records; a reader reads; an operator does both, and cancels, decides and erases; an
            admin also changes settings and keeps tokens; a monitor follows the log and sees no content.
        all_namespaces: Let it reach every namespace, and /metrics.
        name: Whose it is, for `token list`.
        days: Let it expire after this many days.
        rate: Hold it to this many requests a second.
    """
    if all_namespaces and common.namespace is not None:
        raise UsageError("pass --namespace or --all-namespaces, and not both")
    given = {"role": role, "name": name and plain(name), "days": days, "rate": rate}
    try:
        wanted = msgspec.convert(given, NewToken)
    except msgspec.ValidationError as error:
        raise UsageError(str(error).replace("- at `$.", "for `--")) from None
    settings = common.settings()
    if all_namespaces:
        settings = on_the_broker(settings, "a token for all namespaces")
    async with keeper_of(settings) as keeper:
        issued = await keeper.create(ALL_NAMESPACES if all_namespaces else settings.namespace, wanted)
    if common.json:
        return print_json(issued)
    print(f"Made {_described(issued)}. It will not be shown again.", file=sys.stderr)
    return say(issued.token)


@token.command(name="list")
async def list_tokens(*, common: Common = DEFAULTS) -> None:
    """List tokens, without their secrets. On the broker, those of every namespace unless one is named."""
    async with keeper_of(common.settings()) as keeper:
        tokens = await keeper.tokens(common.namespace or ALL_NAMESPACES)
    now = datetime.now(UTC)
    rows = (
        (t.id, t.namespace, t.role, t.state(now), short_time(t.created_at), short_time(t.expires_at), t.name)
        for t in tokens
    )
    columns = ("ID", "NAMESPACE", "ROLE", "STATE", "CREATED (UTC)", "EXPIRES", "NAME")
    empty = "There are no tokens. `attestream token create --role ROLE` makes one."
    common.show(Tokens(tokens), Table(columns, rows, empty))


@token.command
async def revoke(given: TokenOrId, /, *, common: Common = DEFAULTS) -> None:
    """Revoke a token on every gateway, and end the requests and streams that it has open."""
    async with keeper_of(common.settings()) as keeper:
        revoked = await keeper.revoke(common.namespace or ALL_NAMESPACES, id_in(given.strip()) or given)
    common.show(revoked, f"Revoked {_described(revoked)}.")


def _described(token: Token) -> str:
    reach = "all namespaces" if token.namespace == ALL_NAMESPACES else f"namespace {token.namespace}"
    return f"the {token.role} token {token.id}, for {reach}"
