"""What the commands share: options, the connection that those describe, and wrong usage."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Concatenate, ParamSpec, TypeVar

from cyclopts import Parameter, validators
from msgspec.structs import replace

from attestream.transport.client import Client
from attestream.transport.settings import Settings
from attestream_contracts.api.queries import Paged, Query
from attestream_contracts.errors import Refused
from attestream_contracts.limits import DEFAULT_PAGE_ITEMS, MAX_PAGE_ITEMS
from attestream_contracts.log.subjects import NAME_RULE, check_namespace, is_name
from attestream_services.cli.printing import Part, Table, complain, offer_more, report
from attestream_services.ops.session import Fields, Session

AnswerT = TypeVar("AnswerT")
P = ParamSpec("P")
Operation = Callable[Concatenate[Session, P], Awaitable[AnswerT]]

Json = Annotated[bool, Parameter(help="Print JSON, for programs.")]
Namespace = Annotated[str | None, Parameter(help="The namespace; else ATTESTREAM_NAMESPACE, else default.")]
RunId = Annotated[str, Parameter(help="The run's id.")]
Reason = Annotated[str | None, Parameter(help="Why, for the record.")]
Repeated = Annotated[tuple[str, ...], Parameter(show_default=False)]
Words = Annotated[list[str] | None, Parameter(consume_multiple=True)]
NOT_NEGATIVE = Parameter(validator=validators.Number(gte=0))
PAGE_SIZE = Parameter(validator=validators.Number(gte=1, lte=MAX_PAGE_ITEMS))


class UsageError(Exception):
    """The command was called wrongly. The message says how to call it."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Common:
    namespace: Namespace = None
    json: Json = False

    def settings(self) -> Settings:
        settings = Settings() if self.namespace is None else Settings(namespace=self.namespace)
        with as_usage():
            check_namespace(settings.namespace)
        return settings

    @asynccontextmanager
    async def connect(
        self, broker_for: str | None = None, only_shows: bool = False
    ) -> AsyncIterator[Session]:
        settings = on_the_broker(self.settings(), broker_for) if broker_for else self.settings()
        async with Client.for_user(settings) as client:
            yield Session(client, settings.namespace, cache(complain) if only_shows else None)

    async def read(self, query: Query[AnswerT], *, only_shows: bool = False) -> AnswerT:
        async with self.connect(only_shows=only_shows) as session:
            return await session.read(query)

    async def run(self, operation: Operation[P, AnswerT], /, *args: P.args, **kwargs: P.kwargs) -> AnswerT:
        async with self.connect() as session:
            return await operation(session, *args, **kwargs)

    def show(self, answer: object, *parts: Part) -> None:
        report(self.json, answer, *parts)

    def show_page(self, page: Any, columns: Sequence[str], rows: Iterable[Sequence[object]], of: str) -> None:
        self.show(page, Table(columns, rows, f"No {of}."), offer_more(page.next))

    async def record(self, type: str, chain: str, data: Fields, done: str, **envelope: object) -> None:
        """Append to the chain of the type's own kind, and say what was done, with the ledger's flags."""
        receipt = await self.run(Session.append, type, f"{type.partition('.')[0]}/{chain}", data, **envelope)
        flagged = f", flagged {' and '.join(receipt.flags)}" if receipt.flags else ""
        self.show(receipt, f"{done} (entry {receipt.seq}{flagged}).")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Page:
    limit: Annotated[int, PAGE_SIZE, Parameter(help="How many to list.")] = DEFAULT_PAGE_ITEMS
    cursor: Annotated[str | None, Parameter(help="Go on from where an earlier list ended.")] = None

    def of(self, query: Paged[AnswerT]) -> Paged[AnswerT]:
        return replace(query, limit=self.limit, cursor=self.cursor)


DEFAULTS, FIRST_PAGE = Common(), Page()


@contextmanager
def as_usage(kind: type[Exception] = Refused, before: str = "", after: str = "") -> Iterator[None]:
    """A fault that an argument causes is wrong usage."""
    try:
        yield
    except kind as fault:
        raise UsageError(f"{before}{fault}{after}") from None


def require_name(flag: str, value: str) -> None:
    if not is_name(value):
        raise UsageError(f"{flag} must be {NAME_RULE}")


def on_the_broker(settings: Settings, what: str) -> Settings:
    """The settings for what no gateway offers."""
    if settings.url and not settings.nats_url:
        raise UsageError(
            f"{what} needs the broker itself, and cannot work through the gateway at ATTESTREAM_URL; "
            "set ATTESTREAM_NATS_URL, or unset ATTESTREAM_URL to use the home of `attestream up`"
        )
    return settings.changed(url=None, token=None)
