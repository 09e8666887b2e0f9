"""What each route asks of a token. One that does not say so with `allow` is closed to all of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict, get_args

from attestream_contracts.api import queries
from attestream_contracts.api.access import ALL_NAMESPACES, Token, TokenRole
from attestream_contracts.api.monitor_reads import MONITORS_QUERIES
from attestream_contracts.errors import Code, Refused, quoted

TRACES_PATH, LOGS_PATH = OTLP_PATHS = "/v1/traces", "/v1/logs"
MCP_PATH = "/mcp"
NAMESPACE_HEADER = "Attestream-Namespace"
"""Names the namespace on those paths, which have no place for it."""


class Need(NamedTuple):
    roles: tuple[TokenRole, ...]
    all_namespaces: bool = False
    is_open: bool = False
    identifies: bool = False
    """An open route that says more to some tokens."""
    follows_query: bool = False
    """The roles are those of the query that the path names."""


ANY_TOKEN = Need(get_args(TokenRole))
USER = Need(("producer", "reader", "operator", "admin"))
WRITER = Need(("producer", "operator", "admin"))
"""The ledger then checks each event against the role."""
READER = Need(("reader", "operator", "admin"))
FOLLOWER = Need((*READER.roles, "monitor"))
COSIGNER = Need(("monitor", "operator", "admin"))
OPERATOR = Need(("operator", "admin"))
ADMIN = Need(("admin",))
OVERSEER = READER._replace(all_namespaces=True)
AS_ITS_QUERY = READER._replace(follows_query=True)
OPEN = Need((), is_open=True)
CLOSED = Need(())

# Each takes an id or nothing, so a producer can look for no run. `as_asked_by` limits what the answer holds.
_ASKED_WHILE_RECORDING = {
    queries.GetSettings.name,
    queries.GetLedgerId.name,
    queries.GetRates.name,  # for a budget in dollars
    queries.GetCancellation.name,
    queries.GetRun.name,  # for the contract of a continuation, or of a run that is attached to
    queries.ListSteps.name,  # for how much of its budget that run has used
    queries.ListApprovals.name,  # for the decisions that a run of its own waits for
    queries.GetProposal.name,  # for the verdict on a proposal
    queries.ListMessages.name,  # to go on with a conversation of its own
    queries.GetConversation.name,
}


class _RouteOptions(TypedDict):
    opt: dict[str, Any]
    security: list[dict[str, list[str]]]


def allow(need: Need, **opt: Any) -> _RouteOptions:
    """Options for a route's decorator, which state its need both to the gate and in the OpenAPI document."""
    return {"opt": {"need": need, **opt}, "security": [{"token": [role]} for role in need.roles]}


def need_of_query(name: str) -> Need:
    if name in queries.ADMINS_QUERIES:
        return ADMIN
    if name in MONITORS_QUERIES:
        return COSIGNER if name == queries.AddCosignature.name else FOLLOWER
    return USER if name in _ASKED_WHILE_RECORDING else READER


def need_of(opt: Mapping[str, Any], path_parameters: Mapping[str, str]) -> Need:
    need: Need = opt.get("need", CLOSED)
    return need_of_query(path_parameters["name"]) if need.follows_query else need


def check_allowed(token: Token, need: Need, namespace: str | None) -> None:
    """The answer is the same whether or not the namespace is in use."""
    if namespace is not None and not token.reaches(namespace):
        why = f"token {token.id} is for namespace {token.namespace!r}, not {quoted(namespace)}"
    elif need == CLOSED:
        why = "this route is closed to every token"
    elif token.role not in need.roles:
        why = f"this needs the role {need.roles[0]}, and that of token {token.id} is {token.role}"
    elif need.all_namespaces and token.namespace != ALL_NAMESPACES:
        why = "this tells of every namespace; use a token that was made with --all-namespaces"
    else:
        return
    raise Refused(Code.FORBIDDEN, why)


def oversees(token: Token | None) -> bool:
    return token is not None and token.role in OVERSEER.roles and token.namespace == ALL_NAMESPACES
