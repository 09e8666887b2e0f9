"""The folder that holds a cluster's configuration and keys. A key that is there is never replaced."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path

import nkeys

from attestream_services.ops.cluster import BadPlan
from attestream_services.ops.cluster.accounts import Keys, Tenant, accounts_config
from attestream_services.ops.cluster.servers import (
    ACCOUNTS_FILE,
    Cluster,
    check_cluster,
    server_config,
    server_name,
)
from attestream_services.runtime.sealed.master import MASTER_KEY_FILE, new_master_key


def write_folder(folder: Path, cluster: Cluster, tenants: Sequence[Tenant]) -> dict[Path, bool]:
    """Give each file, and whether this call has changed it."""
    check_cluster(cluster)
    _check_tenants(folder / "tenants", tenants)
    files = _Files()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    keys = Keys(
        services=files.keys(folder / "services", "services"),
        admin=files.keys(folder / "admin", "admin"),
        system=files.keys(folder / "admin", "system"),
        tenants={tenant: files.keys(folder / "tenants", tenant.name) for tenant in tenants},
    )
    files.keep(folder / "services" / MASTER_KEY_FILE, new_master_key())
    password = files.route_password(folder / "admin" / "route.password") if len(cluster.nodes) > 1 else ""
    files.write(folder / "servers" / ACCOUNTS_FILE, accounts_config(keys))
    for number in range(len(cluster.nodes)):
        files.write(
            folder / "servers" / f"{server_name(number)}.conf", server_config(cluster, number, password)
        )
    return files.changed


def ensure_key(file: Path) -> str:
    """The public key of a `<user>.nk`, which is made if it is missing."""
    return _Files().keys(file.parent, file.stem)[0]


def _check_tenants(folder: Path, tenants: Sequence[Tenant]) -> None:
    names = [tenant.name for tenant in tenants]
    if twice := [name for name in names if names.count(name) > 1]:
        raise BadPlan(f"the tenant {twice[0]} is named twice; for a second role, write OTHER:ROLE:NAMESPACE")
    for file in sorted(folder.glob("*.nk")):
        if (name := file.name.partition(".")[0]) not in names:
            raise BadPlan(
                f"the tenant {name} has a key and is not named; name it, or delete {file} to remove it"
            )


class _Files:
    def __init__(self) -> None:
        self.changed: dict[Path, bool] = {}

    def keys(self, folder: Path, user: str) -> list[str]:
        """The public keys of `<user>.nk`, which is made if it is missing, and of any `<user>.*.nk`."""
        current = folder / f"{user}.nk"
        self.keep(current, nkeys.encode_seed(secrets.token_bytes(32), nkeys.PREFIX_BYTE_USER).decode())
        files = (current, *sorted(folder.glob(f"{user}.*.nk")))
        return list(dict.fromkeys(map(_public_key, files)))

    def route_password(self, file: Path) -> str:
        self.keep(file, secrets.token_hex(24))
        password = file.read_bytes().strip()
        if not password.isalnum():
            raise BadPlan(f"{file} must hold only letters and digits; delete it to get a new password")
        return password.decode()

    def keep(self, file: Path, secret: str) -> None:
        if file.exists():
            self.changed[file] = False
        else:
            self.write(file, f"{secret}\n")

    def write(self, file: Path, text: str) -> None:
        """Whole or not at all, since a server may read it at any moment."""
        self.changed[file] = not file.exists() or file.read_bytes() != text.encode()
        if self.changed[file]:
            file.parent.mkdir(mode=0o700, exist_ok=True)
            draft = file.with_name(f".{file.name}.{os.getpid()}")
            draft.touch(mode=0o600)
            draft.write_bytes(text.encode())
            draft.replace(file)


def _public_key(file: Path) -> str:
    seed = file.read_bytes().strip()
    try:
        if seed.startswith(b"SU"):
            return str(nkeys.from_seed(bytearray(seed)).public_key.decode())
    except (nkeys.NkeysError, ValueError):
        pass
    raise BadPlan(f"{file} holds no user's key; restore it, or delete it to get a new one")
