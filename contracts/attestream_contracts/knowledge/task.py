"""What a proposal's task asks of it. The task is the caller's and not a model's, so it is read strictly."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, NamedTuple

import msgspec

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.times import to_datetime

CITATION_DENSITY_MIN = 0.7
"""A task may ask for more. It may not ask for less, or a proposer could set its own bar."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Terms(NamedTuple):
    namespace: str
    since_ms: float | None
    until_ms: float | None
    citation_density_min: float


class _Window(msgspec.Struct):
    since: float | str | None = None
    until: float | str | None = None


class _Task(msgspec.Struct, rename="camel"):
    knowledge_namespace: str | None = None
    recency_window: _Window | None = None
    citation_density_min: Annotated[float, msgspec.Meta(ge=CITATION_DENSITY_MIN, le=1)] | None = None


def read_terms(task: object, namespace: str) -> Terms:
    """A task that is no object, such as a bare question, sets no terms. Raises `Refused`."""
    try:
        given = msgspec.convert(task, _Task) if isinstance(task, dict) else _Task()
    except msgspec.ValidationError as error:
        raise Refused(Code.INVALID_DATA, f"{str(error).replace('`$.', '`task.')}; correct the task") from None
    if given.knowledge_namespace and given.knowledge_namespace != namespace:
        raise Refused(
            Code.WRONG_NAMESPACE,
            f"the task is for namespace {quoted(given.knowledge_namespace)}, and this is {namespace!r}; "
            "send it there, or leave knowledgeNamespace out",
        )
    window = given.recency_window or _Window()
    floor = given.citation_density_min or CITATION_DENSITY_MIN
    return Terms(namespace, _milliseconds(window.since), _milliseconds(window.until), floor)


def _milliseconds(bound: float | str | None) -> float | None:
    return (to_datetime(bound) - _EPOCH) / timedelta(milliseconds=1) if isinstance(bound, str) else bound
