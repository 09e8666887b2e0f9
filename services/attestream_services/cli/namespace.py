"""`attestream namespace`."""

import asyncio
import sys
from contextlib import suppress

import msgspec
from cyclopts import App

from attestream_contracts.api.queries import GetExpiring, GetSettings
from attestream_contracts.errors import quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.log.data import NamespaceSettings
from attestream_contracts.text import count
from attestream_services.cli.common import DEFAULTS, Common, Reason, Repeated, UsageError
from attestream_services.cli.prices import price
from attestream_services.cli.printing import EXIT_REFUSED, Table, confirmed
from attestream_services.ops.session import configure

namespace = App(name="namespace")
namespace.command(price)


@namespace.command
async def show(*, common: Common = DEFAULTS) -> None:
    """Print a namespace's settings."""
    settings, ours = await common.read(GetSettings()), common.settings()
    ours.paths.remember_settings(ours.namespace, settings)
    values = msgspec.structs.asdict(settings)
    rows = ((name, "not set" if value is None else encode(value).decode()) for name, value in values.items())
    common.show(values, Table(("SETTING", "VALUE"), rows))


@namespace.command(name="set")
def change(
    *settings: str,
    block_model: Repeated = (),
    unblock_model: Repeated = (),
    reason: Reason = None,
    yes: bool = False,
    common: Common = DEFAULTS,
) -> int:
    """Change a namespace's settings. Each change is an entry on settings/namespace.

    Args:
        settings: NAME=VALUE, which replaces the setting. A list is JSON, or names with commas between.
        block_model: Add a model to blocked_models.
        unblock_model: Take a model out of blocked_models.
        yes: Do not ask before erase_after_days erases what is that old already.
    """
    changes = dict(map(_read_setting, settings))
    if not (changes or block_model or unblock_model):
        raise UsageError("say what to change, such as --block-model NAME")
    if (
        isinstance(days := changes.get("erase_after_days"), float)
        and days
        and not _agrees_to_age(days, yes, common)
    ):
        print("Nothing was changed. Answer yes, or pass --yes.", file=sys.stderr)
        return EXIT_REFUSED
    asyncio.run(common.run(configure, changes, block_model, unblock_model, reason))
    asyncio.run(show(common=common))
    return 0


def _agrees_to_age(days: float, yes: bool, common: Common) -> bool:
    """It asks outside any event loop, which would hold back Ctrl-C until the answer."""
    old = asyncio.run(common.read(GetExpiring(days=days)))
    parts = [f"content of {count(number, f'{kind} chain')}" for kind, number in old.chains.items()]
    parts += [count(old.attachments, "attachment")] if old.attachments else []
    going = f"{', '.join(parts)}, unless held" if parts else "nothing"
    print(f"Older than {days:g} days, and so erased at once: {going}.", file=sys.stderr)
    return yes or not parts or confirmed("Set erase_after_days? What it erases cannot be brought back.")


def _read_setting(text: str) -> tuple[str, object]:
    """The value is whichever reading of the text the setting's type takes."""
    name, equals, value = text.partition("=")
    name = name.strip().replace("-", "_")
    types = {field.name: field.type for field in msgspec.structs.fields(NamespaceSettings)}
    if not equals or name not in types:
        raise UsageError(f"{quoted(text)} is no setting; write NAME=VALUE, with one of {', '.join(types)}")
    try:
        return name, msgspec.json.decode(value, type=types[name])
    except (msgspec.DecodeError, UnicodeError) as error:
        if not value.lstrip().startswith(("[", "{")):
            items = [item.strip() for item in value.split(",") if item.strip()]
            with suppress(msgspec.ValidationError):
                return name, msgspec.convert(items, types[name])
        raise UsageError(f"{name} cannot be {quoted(value)}: {error}") from None
