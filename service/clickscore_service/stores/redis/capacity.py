"""Whether Redis has room for a load. A Redis that evicts accepts every write, and drops other records for it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from redis import RedisCluster, ResponseError

from clickscore.errors import InputError

T = TypeVar("T")

_KEYS_PER_COMMAND = 1000  # Redis answers nobody else during one
_BYTES_PER_KEY = 50  # Redis's own, at least, beside the key's and the value's
_REMEDY = "raise its maxmemory, and set maxmemory-policy to noeviction"


def in_commands(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while part := list(islice(remaining, _KEYS_PER_COMMAND)):
        yield part


class Capacity:
    """Built before a load's first write."""

    def __init__(self, redis: Any, prefix: str) -> None:
        self._redis, self._prefix = redis, prefix
        self._before = self._primaries()

    def _primaries(self) -> list[dict[str, Any]]:
        """What INFO says of each; nothing where it is forbidden."""
        with suppress(ResponseError):
            if isinstance(self._redis, RedisCluster):
                return [self._redis.get_redis_connection(node).info() for node in self._redis.get_primaries()]
            return [self._redis.info()]
        return []

    def check_room(self, batches: Iterable[Mapping[str, str]]) -> None:
        """Refuse a load whose new keys cannot fit."""
        is_limited = bool(self._before) and all(info.get("maxmemory") for info in self._before)
        needed = 0.0
        for batch in filter(None, batches):
            if is_limited:
                size = sum(map(len, [*batch, *batch.values()])) + len(batch) * (len(self._prefix) + _BYTES_PER_KEY)
                needed += size * self._absent(list(batch)) / len(batch)
        if needed and needed > (free := sum(max(0, info["maxmemory"] - info["used_memory"]) for info in self._before)):
            raise InputError(
                f"nothing was loaded: the new records need over {needed / 1e6:,.1f} MB, "
                f"and Redis has {free / 1e6:,.1f} MB left under its limit; {_REMEDY}"
            )

    def check_kept(self, batches: Iterable[Sequence[str]]) -> None:
        """After the load. Where Redis does not say whether it evicted, look for each key."""
        after = self._primaries()
        if not after or not all("evicted_keys" in info for info in after):
            lost, what = sum(map(self._absent, batches)), "of the records just loaded are gone already"
        else:
            lost = sum(info["evicted_keys"] for info in after) - sum(info["evicted_keys"] for info in self._before)
            what = "keys were evicted during the load, so records are missing"
        if lost > 0:
            raise InputError(f"Redis is full: {lost:,} {what}; {_REMEDY}, and load again")

    def _absent(self, keys: Sequence[str]) -> int:
        return len(keys) - sum(self._redis.exists(*part) for part in in_commands(self._prefix + key for key in keys))
