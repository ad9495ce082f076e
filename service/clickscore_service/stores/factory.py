"""Choose the feature store. This is apart from `base` because it imports every store, and each store imports `base`."""

from collections.abc import Mapping

from clickscore.errors import InputError
from clickscore.history_schema import REFRESH_COMMAND
from clickscore_service.settings import StoreSettings
from clickscore_service.shared_table import SharedTable
from clickscore_service.stores.base import FeatureStore
from clickscore_service.stores.history_folder import FolderHistoryStore
from clickscore_service.stores.memory import MemoryStore
from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.redis.store import RedisStore
from clickscore_service.stores.split import SplitStore


def open_store(settings: StoreSettings, shared_tables: Mapping[str, SharedTable] | None = None) -> FeatureStore:
    """Return the store that the settings ask for. It connects to nothing and reads nothing yet."""
    if settings.redis and settings.tables:
        raise InputError("give --redis or --table, not both")
    if settings.history and settings.history.is_file():
        raise InputError(f"--history takes the folder that `{REFRESH_COMMAND} --out FOLDER` writes, not a file")
    store = FeatureStore()
    if settings.redis:
        store = RedisStore(RedisAddress(settings.redis, settings.prefix), settings.redis_timeout_ms)
    elif settings.tables:
        store = MemoryStore(settings.tables, shared_tables)
    return SplitStore(store, FolderHistoryStore(settings.history)) if settings.history else store
