"""The service's settings. `clickscore serve --help` describes each."""

from dataclasses import dataclass, field
from pathlib import Path
from socket import socket
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:  # every command imports this file
    from clickscore_service.shared_table import SharedTable

LoggedRequests = Literal["identified", "all", "none"]


@dataclass(frozen=True)
class StoreSettings:
    """Where entities' records are: in Redis, or in `tables`, which gives each entity's file.

    History is in the folder `history`, or else in Redis.
    """

    redis: str | None = field(default=None, repr=False)
    tables: dict[str, str] = field(default_factory=dict)
    prefix: str = "features"
    redis_timeout_ms: float = 1000
    history: Path | None = None


@dataclass(frozen=True)
class CacheSettings:
    """Each loaded version's cache of records and towers."""

    bytes: int = 256 * 2**20  # more keeps more ads, for each version and worker
    seconds: float = 60  # of a tracked record: more reads Redis less, and trusts its tracking for longer


@dataclass(frozen=True)
class SharedWithWorkers:
    """What each of several workers gets from the parent process."""

    aggregator: socket
    tables: dict[str, "SharedTable"]  # by entity


@dataclass(frozen=True)
class ServiceSettings:
    """What one worker serves, and how."""

    repository: str
    store: StoreSettings = field(default_factory=StoreSettings)
    cache: CacheSettings = field(default_factory=CacheSettings)
    models: tuple[str, ...] = ()  # all, if empty
    timeout_ms: float = 1000
    degrade: bool = False
    log_requests: LoggedRequests = "identified"
    token: str | None = field(default=None, repr=False)
    poll_seconds: float | None = None  # None leaves it to the repository's storage
    shared: SharedWithWorkers | None = None  # None for a lone worker


@dataclass(frozen=True)
class ProcessSettings:
    """The port and the worker processes of `clickscore serve`."""

    host: str
    port: int
    workers: int
    drain_seconds: int
    keep_alive_seconds: int
