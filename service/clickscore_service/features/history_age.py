"""How long ago a version's history was refreshed."""

import time

from clickscore.history.layout import HistoryLayout
from clickscore.history.records import Marker
from clickscore_service.stores.base import FeatureStore


class HistoryAge:
    """The times in the oldest of a version's history tables' markers, as of the last `update`. Both are 0 before it."""

    def __init__(self, layout: HistoryLayout, store: FeatureStore) -> None:
        self._tables, self._store = [table.name for table in layout.tables], store
        self._max_age = layout.history.max_age_seconds
        self.refreshed = self.last_impression = 0.0  # in seconds since the epoch

    async def update(self) -> None:
        """Read the markers. Raises StoreDown."""
        if markers := list(filter(None, map(Marker.parse, await self._store.read_markers(self._tables)))):
            self.refreshed = min(marker.refreshed for marker in markers)
            self.last_impression = min(marker.last_impression for marker in markers)

    def stale_seconds(self) -> float | None:
        """The time since the last refresh, if that is more than the history's `max_age`."""
        age = time.time() - self.refreshed
        return round(age, 1) if self.refreshed and age > self._max_age else None
