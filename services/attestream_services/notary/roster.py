"""Who witnesses a namespace: those of the operator's policy, and the monitors that have enrolled themselves.

Auditors go by a policy of their own, so a witness that is listed here gains nobody's trust by that.
"""

from dataclasses import replace
from pathlib import Path

import msgspec

from attestream_contracts.errors import Code, Refused, quoted
from attestream_contracts.jsontext import encode
from attestream_contracts.proof.checkpoint import WITNESS_KEY, VerifierKey, read_key, read_origin
from attestream_contracts.proof.policy import MAX_WITNESSES, NO_QUORUM, Group, Policy, Witness, read_policy
from attestream_services.notary.vault import write_durably
from attestream_services.runtime.startup import CannotStart


class _File(msgspec.Struct, frozen=True):
    policy: str = f"quorum {NO_QUORUM}\n"
    monitors: dict[str, list[str]] = {}
    """Their keys, by namespace."""


class Roster:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._adopt(msgspec.json.decode(path.read_bytes(), type=_File) if path.exists() else _File())
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise CannotStart(
                f"cannot read the witnesses in {path} ({error}); put the file back from a backup, or move it "
                "away and run `attestream witness set` again"
            ) from None

    def _adopt(self, file: _File) -> None:
        self._file, self._policy = file, read_policy(file.policy)
        self._namespaces = {read_origin(origin)[1] for origin in self._policy.origins}
        self.monitors = {
            namespace: [read_key(key, WITNESS_KEY) for key in keys]
            for namespace, keys in file.monitors.items()
        }

    def _save(self, file: _File) -> None:
        write_durably(self._path, msgspec.json.format(encode(file)) + b"\n")
        self._adopt(file)

    def set(self, policy: Policy) -> None:
        """Monitors are forgotten. Those that still run enrol again."""
        self._save(_File(str(policy)))

    def enrol(self, namespace: str, key: VerifierKey) -> None:
        known = self.policy(namespace).keys
        if key in known:
            return
        # A line names its key by these two alone, and a line that fails under the key spoils its whole note.
        if any((key.name, key.id) == (each.name, each.id) or key.public == each.public for each in known):
            raise Refused(Code.FORBIDDEN, f"{quoted(key.name)} would pass for another witness; use a new key")
        if len(known) >= MAX_WITNESSES:
            message = f"there are {MAX_WITNESSES} witnesses already; `attestream witness set` makes room"
            raise Refused(Code.FORBIDDEN, message)
        keys = [*self._file.monitors.get(namespace, ()), str(key)]
        self._save(_File(self._file.policy, self._file.monitors | {namespace: keys}))

    def policy(self, namespace: str) -> Policy:
        """Where the operator has stated no quorum, any one witness makes it."""
        own = self._policy if not self._namespaces or namespace in self._namespaces else Policy()
        policy = replace(own, witnesses=list(own.witnesses), groups=dict(own.groups))
        for key in self.monitors.get(namespace, ()):
            policy.witnesses.append(Witness(_free_name(policy, key.name), key, is_monitor=True))
        if policy.witnesses and policy.quorum == NO_QUORUM:
            policy.quorum = _free_name(policy, "anyone")
            policy.groups = {policy.quorum: Group(1, tuple(each.name for each in policy.witnesses))}
        return policy


def _free_name(policy: Policy, name: str) -> str:
    while policy.is_taken(name):
        name += "'"
    return name
