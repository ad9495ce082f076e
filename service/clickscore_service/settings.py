"""The service's settings."""

from dataclasses import dataclass, field
from socket import socket
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # every command imports this file
    from clickscore_service.stores.shared_table import SharedTable

LoggedRequests = Literal["identified", "all", "none"]


@dataclass(frozen=True)
class StoreSettings:
    redis: str | None = field(default=None, repr=False)
    tables: dict[str, str] = field(default_factory=dict)
    prefix: str = "features"
    redis_timeout_ms: float = 1000


@dataclass(frozen=True)
class CacheSettings:
    bytes: int = 256 * 2**20
    seconds: float = 60


@dataclass(frozen=True)
class SharedWithWorkers:
    """What each of several workers gets from the parent process."""

    aggregator: socket
    tables: dict[str, "SharedTable"]  # by entity


@dataclass(frozen=True)
class ServiceSettings:
    repository: str
    store: StoreSettings
    cache: CacheSettings
    models: tuple[str, ...]
    timeout_ms: float
    degrade: bool
    log_requests: LoggedRequests
    token: str | None = field(repr=False)
    poll_seconds: float | None = None  # None leaves it to the repository's storage
    inherited: SharedWithWorkers | None = None


@dataclass(frozen=True)
class ProcessSettings:
    host: str
    port: int
    workers: int
    drain_seconds: int
    keep_alive_seconds: int
