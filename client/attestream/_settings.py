"""Settings, read from `ATTESTREAM_*` variables and never written back to the environment."""

from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from attestream._home import Home, resolve_home
from attestream_contracts.limits import MIB


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="ATTESTREAM_", env_ignore_empty=True, frozen=True)

    home: Path = Field(default=None, validate_default=True)
    namespace: str = "default"
    nats_url: str | None = Field(default=None, repr=False)
    nats_credentials: Path | None = Field(default=None, repr=False)
    """A file with an NKey seed, or a `.creds` file."""
    nats_ca: Path | None = None
    """The authorities that may vouch for the broker, in place of the system's. It makes TLS a must."""
    nats_cert: Path | None = None
    nats_key: Path | None = Field(default=None, repr=False)
    nats_server: Path | None = None
    """The nats-server program that `up` starts."""
    nats_port: int = Field(default=4222, ge=0, le=65535)
    replicas: int = Field(default=1, ge=1, le=5)
    """How many servers of a cluster keep each stream and bucket that is created."""
    http_port: int = Field(default=8420, ge=0, le=65535)
    allowed_hosts: str = ""
    """Names beside loopback's that the gateway answers to, with commas between: a proxy's, for example."""
    log_format: Literal["text", "json"] = "text"
    probe_host: str = "127.0.0.1"
    probe_port: int | None = Field(default=None, ge=1, le=65535)
    """Where `serve` answers /healthz and /readyz for its own process."""
    spool_bytes: int = Field(default=256 * MIB, ge=0)
    """How much the SDK may keep under the home while the ledger is away."""

    @field_validator("home", mode="before")
    @classmethod
    def _resolve_home(cls, value: str | Path | None) -> Path:
        return resolve_home(value)

    @field_validator("nats_credentials", "nats_ca", "nats_cert", "nats_key")
    @classmethod
    def _fix_file(cls, path: Path | None, info: ValidationInfo) -> Path | None:
        """These are for a named broker, and are read again after the program may have changed folder."""
        return path.absolute() if path and info.data.get("nats_url") else None

    @property
    def paths(self) -> Home:
        return Home(self.home)

    def broker_url(self) -> str | None:
        """The configured broker, else the one that `up` runs on this home, else None."""
        if self.nats_url:
            return self.nats_url
        addresses = self.paths.addresses()
        return addresses.nats_url if addresses else None
