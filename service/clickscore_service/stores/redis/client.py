"""redis-py's blocking client, for the commands that write."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from redis import Redis, RedisCluster, RedisError, Sentinel
from redis.cluster import ClusterNode
from redis.exceptions import RedisClusterException

from clickscore.errors import StoreDown
from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.redis.capacity import command_batches

# Longer bears with a slow or busy Redis; shorter fails sooner on one that is gone.
_REPLY_TIMEOUT_SECONDS = 60
_CONNECT_TIMEOUT_SECONDS = 5


@contextmanager
def blocking_client(address: RedisAddress) -> Iterator[Any]:
    """Yield a client for this kind of Redis. Its errors within the block become StoreDown."""
    try:
        with _connect(address) as redis:
            yield redis
    except (RedisError, RedisClusterException) as error:
        raise StoreDown(f"Redis: {address.describe(error)}") from None


def _connect(address: RedisAddress) -> Any:
    timeouts: dict[str, Any] = {
        "socket_timeout": _REPLY_TIMEOUT_SECONDS,
        "socket_connect_timeout": _CONNECT_TIMEOUT_SECONDS,
    }
    if address.kind == "cluster":
        return RedisCluster(
            startup_nodes=[ClusterNode(*node) for node in address.nodes], **address.client_options | timeouts
        )
    if address.kind == "sentinel":
        sentinels = Sentinel(address.nodes, sentinel_kwargs=address.sentinel_options)
        return sentinels.master_for(address.service, **address.client_options | timeouts)
    return Redis.from_url(address.url, protocol=2, **timeouts)


def get_all(redis: Any, keys: Iterable[str]) -> Iterator[bytes | None]:
    """Read any number of keys."""
    mget = redis.mget_nonatomic if isinstance(redis, RedisCluster) else redis.mget
    return (value for part in command_batches(keys) for value in mget(part))


def set_all(redis: Any, prefix: str, records: Mapping[Any, str | bytes], ttl: int | None = None) -> None:
    """Write any number of records, each under `prefix` and its key."""
    for part in command_batches(records.items()):
        if ttl is None and not isinstance(redis, RedisCluster):
            redis.mset({f"{prefix}{key}": record for key, record in part})
        else:  # MSET sets no TTL, and cannot span a cluster's slots
            pipeline = redis.pipeline(transaction=False)
            for key, record in part:
                pipeline.set(f"{prefix}{key}", record, ex=ttl)
            pipeline.execute()
