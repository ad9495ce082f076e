"""A store made of two: one for entities, and one for history."""

from collections.abc import Collection

from clickscore.history_schema import is_history_table
from clickscore.schema import Schema
from clickscore_service.stores.base import FeatureStore, KeysByEntity, StoredByEntity, TtlsByEntity, Watcher


class SplitStore(FeatureStore):
    """Sends history tables to `history`, and everything else to `entities`."""

    def __init__(self, entities: FeatureStore, history: FeatureStore) -> None:
        self._entities, self._history = entities, history

    def _store_of(self, name: str) -> FeatureStore:
        return self._history if is_history_table(name) else self._entities

    def _by_store(self, names: Collection[str]) -> dict[FeatureStore, list[str]]:
        grouped: dict[FeatureStore, list[str]] = {}
        for name in names:
            grouped.setdefault(self._store_of(name), []).append(name)
        return grouped

    def has(self, entity: str) -> bool:
        return self._store_of(entity).has(entity)

    def prepare(self, schema: Schema) -> None:
        self._entities.prepare(schema)

    async def read(self, wanted: KeysByEntity) -> StoredByEntity:
        return (await self.read_with_ttls(wanted, ()))[0]

    async def read_with_ttls(
        self, wanted: KeysByEntity, cached: Collection[str]
    ) -> tuple[StoredByEntity, TtlsByEntity]:
        found: StoredByEntity = {}
        ttls: TtlsByEntity = {}
        for store, names in self._by_store(wanted).items():
            its_found, its_ttls = await store.read_with_ttls({name: wanted[name] for name in names}, cached)
            found |= its_found
            ttls |= its_ttls
        return found, ttls

    async def read_markers(self, entities: Collection[str]) -> list[bytes | None]:
        return [(await self._store_of(name).read_markers([name]))[0] for name in entities]

    async def unloaded_entities(self, entities: Collection[str]) -> list[str]:
        stores = self._by_store(entities)
        return [name for store, names in stores.items() for name in await store.unloaded_entities(names)]

    async def watch(self, entity: str, watcher: Watcher) -> None:
        await self._store_of(entity).watch(entity, watcher)

    def unwatch(self, entity: str, watcher: Watcher) -> None:
        self._store_of(entity).unwatch(entity, watcher)

    async def close(self) -> None:
        await self._entities.close()
        await self._history.close()
