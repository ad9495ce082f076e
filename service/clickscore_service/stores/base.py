"""What the service asks of a feature store."""

from collections.abc import Collection, Mapping
from typing import Protocol

from clickscore.schema import Schema

Wanted = Mapping[str, Collection[str]]  # entity -> keys
Found = dict[str, list[bytes | None]]  # entity -> each key's JSON, in the same order
Lifetimes = dict[str, list[float]]  # entity -> the seconds for which each answer holds; absent if none has an end


class Watcher(Protocol):
    """A cache of one entity's records."""

    def invalidate(self, keys: list[str]) -> None: ...

    def reset(self, trusted_seconds: float) -> None:
        """Forget everything, and from now on keep a record for this long at most."""


class FeatureStore:
    """On its own it has no entity, so every feature must come inline."""

    def has(self, entity: str) -> bool:
        return False

    def prepare(self, schema: Schema) -> None:
        """Get ready for a model. May block."""

    async def read(self, wanted: Wanted) -> Found:
        """Raises StoreDown."""
        return {entity: [None] * len(keys) for entity, keys in wanted.items()}

    async def read_to_cache(self, wanted: Wanted, cached: Collection[str]) -> tuple[Found, Lifetimes]:
        """`read`, with the lifetimes of the entities that are `cached`."""
        return await self.read(wanted), {}

    async def absent(self, entities: Collection[str]) -> list[str]:
        """Those of `entities` that the store shows as not loaded. Raises StoreDown if it cannot tell."""
        return []

    async def watch(self, entity: str, watcher: Watcher) -> None:
        """Tell `watcher` of changes, for as long as it lives."""
        watcher.reset(float("inf"))

    async def close(self) -> None:
        pass
