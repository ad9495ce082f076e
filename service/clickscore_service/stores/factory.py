"""Choose the feature store. This is apart from `base` because it imports every store, and each store imports `base`."""

from clickscore.errors import InputError
from clickscore_service.settings import StoreSettings
from clickscore_service.stores.base import FeatureStore
from clickscore_service.stores.memory import MemoryStore
from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.redis.store import RedisStore


def open_store(settings: StoreSettings) -> FeatureStore:
    """Return the store that the settings ask for. It connects to nothing and reads nothing yet."""
    if settings.redis and settings.tables:
        raise InputError("give --redis or --table, not both")
    if settings.redis:
        return RedisStore(RedisAddress(settings.redis, settings.prefix), settings.redis_timeout_ms)
    return MemoryStore(settings.tables) if settings.tables else FeatureStore()
