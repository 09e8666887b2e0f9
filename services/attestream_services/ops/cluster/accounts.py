"""Who may do what on the broker, as the `accounts` block of its configuration."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from attestream_contracts.errors import quoted
from attestream_contracts.log.subjects import (
    NAMESPACE_PATTERN,
    append_subject,
    blob_subject,
    producers_cancel_subject,
    query_subject,
    settings_subject,
    tenant_append_subject,
    tenant_query_subject,
    view_subject,
)
from attestream_services.ops.cluster import BadPlan
from attestream_services.runtime.jetstream.streams import BLOBS, BUCKET, CONTENT, KEYS, UPLOADS

ACCOUNT = "ATTESTREAM"
"""In capitals, like the system's, so that no tenant can have its name."""
ROLES = ("reader", "producer", "operator", "admin")

# A list of what is allowed, so that whatever a newer server adds to its API is denied.
_SERVICES_PUBLISH = (
    "attest.>",
    "_INBOX.>",
    "_R_.>",
    f"$O.{BUCKET}.>",
    "$KV.>",
    "$JS.API.INFO",
    "$JS.API.STREAM.NAMES",
    "$JS.API.STREAM.INFO.*",
    "$JS.API.STREAM.MSG.GET.*",
    "$JS.API.DIRECT.GET.>",
    "$JS.API.CONSUMER.>",
    "$JS.FC.>",
    f"$JS.API.STREAM.MSG.DELETE.{BLOBS}",
    f"$JS.API.STREAM.MSG.DELETE.{KEYS}",
    f"$JS.API.STREAM.MSG.DELETE.{CONTENT}",
    f"$JS.API.STREAM.PURGE.{CONTENT}",
    f"$JS.API.STREAM.PURGE.{UPLOADS}",
    f"$JS.API.STREAM.CREATE.{UPLOADS}",  # which a single server forgets when it restarts
)


class Tenant(NamedTuple):
    name: str
    role: str
    namespace: str


class Keys(NamedTuple):
    """Public keys. A user has several while its key is being replaced."""

    services: Sequence[str]
    admin: Sequence[str]
    system: Sequence[str]
    tenants: Mapping[Tenant, Sequence[str]]


def read_tenant(text: str) -> Tenant:
    """`NAME[:ROLE[:NAMESPACE]]`."""
    name, _, rest = text.partition(":")
    role, _, namespace = rest.partition(":")
    tenant = Tenant(name, role or "producer", namespace or name)
    if not all(re.fullmatch(NAMESPACE_PATTERN, each) for each in (name, tenant.namespace)):
        raise BadPlan(
            f"{quoted(text)} is no tenant; write NAME[:ROLE[:NAMESPACE]], "
            "with names of up to 63 of a-z, 0-9, '_' and '-'"
        )
    if tenant.role not in ROLES:
        raise BadPlan(f"there is no role {quoted(role)}; choose from {', '.join(ROLES)}")
    if name == "anonymous" or name.startswith("attestream"):
        raise BadPlan(f"in an entry's authid, {name!r} would pass for the ledger's own; choose another name")
    return tenant


def accounts_config(keys: Keys) -> str:
    tenants = "".join(_tenant_account(tenant, own) for tenant, own in keys.tenants.items())
    exports = _lines(export for tenant in keys.tenants for export in _exports(tenant, keys.tenants))
    services = (f"{{nkey: {key}, permissions: $SERVICES}}" for key in keys.services)
    return f"""\
# Written by `attestream broker config`, which writes it anew each time. It holds no secret.

# The services can neither create, update, purge nor delete the log. They can erase content.
SERVICES = {{publish: {{allow: [{_lines(map(json.dumps, _SERVICES_PUBLISH), 0)}]}}}}

system_account: SYS
accounts {{
  SYS {{
    users: [{_lines(f"{{nkey: {key}}}" for key in keys.system)}]
  }}
  {ACCOUNT} {{
    jetstream: enabled
    users: [{_lines([*services, *(f"{{nkey: {key}}}" for key in keys.admin)])}]
    exports: [{exports}]
  }}
{tenants}}}
"""


def _requests(tenant: Tenant) -> dict[str, str]:
    """Each subject that a tenant sends to, with the one on which the services get it."""
    namespace = tenant.namespace
    blob = blob_subject(namespace)
    query = {query_subject(namespace, "*"): tenant_query_subject(namespace, "*", tenant.role, tenant.name)}
    append = {append_subject(namespace): tenant_append_subject(namespace, tenant.role, tenant.name)}
    return append | ({} if tenant.role == "reader" else {blob: blob}) | query


def _notices(tenant: Tenant) -> dict[str, str]:
    """Each subject that a tenant hears, with the one on which the services send it."""
    namespace = tenant.namespace
    if tenant.role != "producer":
        return {view_subject(namespace, ">"): view_subject(namespace, ">")}
    return {
        settings_subject(namespace): settings_subject(namespace),
        view_subject(namespace, "cancel.*"): producers_cancel_subject(namespace, "*"),
    }


def _exports(tenant: Tenant, everyone: Iterable[Tenant]) -> Iterable[str]:
    """A subject that several tenants import is exported once, by the first of them."""
    neighbours = [each for each in everyone if each.namespace == tenant.namespace]
    for subject in _requests(tenant).values():
        names = [each.name for each in neighbours if subject in _requests(each).values()]
        if names[0] == tenant.name:  # a stream of answers, because a large or slow one comes in parts
            yield f'{{service: "{subject}", response_type: stream, accounts: {json.dumps(names)}}}'
    for subject in _notices(tenant).values():
        names = [each.name for each in neighbours if subject in _notices(each).values()]
        if names[0] == tenant.name:
            yield f'{{stream: "{subject}", accounts: {json.dumps(names)}}}'


def _tenant_account(tenant: Tenant, keys: Sequence[str]) -> str:
    requests = _requests(tenant)
    imports = [
        f'{{{kind}: {{account: {ACCOUNT}, subject: "{theirs}"}}, to: "{ours}"}}'
        for kind, subjects in (("service", requests), ("stream", _notices(tenant)))
        for ours, theirs in subjects.items()
    ]
    # The account is what keeps a tenant in. This makes the broker say so, in place of "no responders".
    permissions = f"{{publish: {{allow: {json.dumps(list(requests))}}}}}"
    return f"""\
  "{tenant.name}" {{
    default_permissions: {permissions}
    users: [{_lines(f"{{nkey: {key}}}" for key in keys)}]
    imports: [{_lines(imports)}]
  }}
"""


def _lines(items: Iterable[str], indent: int = 4) -> str:
    margin = " " * indent
    return "".join(f"\n{margin}  {item}" for item in items) + f"\n{margin}"
