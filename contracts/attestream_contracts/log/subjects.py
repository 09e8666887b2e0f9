"""Names of namespaces and chains, and the NATS subjects made from them."""

import re
from functools import lru_cache
from typing import NamedTuple

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.limits import MAX_NAME_BYTES

NAMESPACE_PATTERN = "[a-z0-9][a-z0-9_-]{0,62}"

_NAMESPACE = re.compile(NAMESPACE_PATTERN)
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufdd0-\ufdef\ufffe\uffff]")
_NEEDS_ESCAPE = re.compile(rb"[^A-Za-z0-9_-]")
_ESCAPE = re.compile(rb"~([0-9A-Fa-f]{2})")

NAME_RULE = f"printable text of 1 to {MAX_NAME_BYTES} bytes"

WHOLE_LOG = "attest.log.>"


def is_name(text: str) -> bool:
    if text.isascii():
        return text.isprintable() and 0 < len(text) <= MAX_NAME_BYTES
    return not _UNPRINTABLE.search(text) and 0 < len(text.encode()) <= MAX_NAME_BYTES


def check_namespace(namespace: str) -> str:
    if not _NAMESPACE.fullmatch(namespace):
        raise Refused(
            Code.INVALID_NAMESPACE,
            f"{quoted(namespace)} is not a namespace; use up to 63 of a-z, 0-9, '_' and '-', "
            "starting with a letter or a digit",
        )
    return namespace


def escape(name: str) -> str:
    """Make any id one token of a NATS subject, or one piece of a route."""
    return _NEEDS_ESCAPE.sub(lambda byte: b"~%02X" % byte[0][0], name.encode()).decode()


def unescape(token: str) -> str:
    """Undo `escape`. Text that is not the escaped form of anything stands for itself."""
    try:
        return _ESCAPE.sub(lambda pair: bytes([int(pair[1], 16)]), token.encode()).decode()
    except UnicodeError:
        return token


class ChainName(NamedTuple):
    namespace: str
    kind: str
    id: str

    @property
    def subject(self) -> str:
        """The name that events use: `<kind>/<id>`."""
        return f"{self.kind}/{self.id}"

    @property
    def log_subject(self) -> str:
        return f"attest.log.{self.namespace}.{self.kind}.{escape(self.id)}"


@lru_cache(maxsize=4096)
def chain_name(namespace: str, subject: str) -> ChainName:
    kind, _, chain_id = subject.partition("/")
    if not _NAMESPACE.fullmatch(kind) or not is_name(chain_id):
        raise Refused(
            Code.INVALID_SUBJECT,
            f"{quoted(subject)} names no chain; write <kind>/<id>, such as 'run/r1', "
            f"with an id that is {NAME_RULE}",
        )
    return ChainName(namespace, kind, chain_id)


@lru_cache(maxsize=4096)
def chain_of_log_subject(subject: str) -> ChainName | None:
    """The chain whose commits go to this NATS subject, if there is one."""
    match subject.split("."):
        case ["attest", "log", namespace, kind, token] if _NAMESPACE.fullmatch(namespace):
            name = ChainName(namespace, kind, unescape(token))
            return name if name.log_subject == subject else None
    return None


def namespace_of_log_subject(subject: str) -> str | None:
    """The namespace whose log holds a commit on this NATS subject, which need not name a chain."""
    match subject.split("."):
        case ["attest", "log", namespace, _, *_] if _NAMESPACE.fullmatch(namespace):
            return namespace
    return None


def settings_chain(namespace: str) -> ChainName:
    return ChainName(namespace, "settings", "namespace")


def namespace_log(namespace: str) -> str:
    return f"attest.log.{namespace}.>"


def content_subject(log_subject: str) -> str:
    """Where a chain's content lies if its namespace erases by age."""
    return log_subject.replace("attest.log.", "attest.content.", 1)


def erasures_log(namespace: str) -> str:
    return f"attest.log.{namespace}.erasure.*"


def holds_log(namespace: str) -> str:
    return f"attest.log.{namespace}.hold.*"


def append_subject(namespace: str) -> str:
    return f"attest.append.{namespace}"


def tenant_append_subject(namespace: str, role: str, tenant: str) -> str:
    """What the broker turns a tenant's append subject into. The tenant has no say in it."""
    return f"{append_subject(namespace)}.{role}.{tenant}"


def blob_subject(namespace: str) -> str:
    return f"attest.blob.{namespace}"


def query_subject(namespace: str, name: str) -> str:
    return f"attest.query.{namespace}.{name}"


def tenant_query_subject(namespace: str, name: str, role: str, tenant: str) -> str:
    return f"{query_subject(namespace, name)}.{role}.{tenant}"


def view_subject(namespace: str, projection: str) -> str:
    return f"attest.view.{namespace}.{projection}"


def cancel_subject(namespace: str, run_id: str) -> str:
    return f"attest.view.{namespace}.cancel.{escape(run_id)}"


def producers_cancel_subject(namespace: str, token: str) -> str:
    """A cancel notice without its reason, which a producer's account imports in place of `cancel_subject`."""
    return f"attest.cancel.{namespace}.{token}"


def settings_subject(namespace: str) -> str:
    return f"attest.view.{namespace}.settings"


def admin_subject(service: str, action: str) -> str:
    return f"attest.admin.{service}.{action}"


def namespace_of(subject: str) -> str:
    """The namespace of an append, blob or query subject."""
    return check_namespace(subject.split(".")[2])
