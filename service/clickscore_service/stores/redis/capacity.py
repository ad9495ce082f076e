"""Check that a load fits in Redis. One that evicts accepts every write, and silently drops other records for it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

from redis import RedisCluster, ResponseError

from clickscore.errors import InputError

T = TypeVar("T")

_KEYS_PER_COMMAND = 1000  # more needs fewer round trips, and Redis answers nobody else during a command
_BYTES_PER_KEY = 50  # the least that Redis takes for a key, beside the key's and the value's own bytes
_REMEDY = "raise its maxmemory, and set maxmemory-policy to noeviction"


def command_batches(items: Iterable[T]) -> Iterator[list[T]]:
    """Split `items` into lists that are small enough for one command each."""
    remaining = iter(items)
    while part := list(islice(remaining, _KEYS_PER_COMMAND)):
        yield part


class CapacityCheck:
    """Checks one load's memory before and after it. Build it before the first write, since it notes Redis's state then.

    Its methods take keys without `prefix`.
    """

    def __init__(self, redis: Any, prefix: str) -> None:
        self._redis, self._prefix = redis, prefix
        self._info_before = self._read_info()

    def _read_info(self) -> list[dict[str, Any]]:
        """Return each primary's INFO, or an empty list if the command is forbidden."""
        with suppress(ResponseError):
            if isinstance(self._redis, RedisCluster):
                return [self._redis.get_redis_connection(node).info() for node in self._redis.get_primaries()]
            return [self._redis.info()]
        return []

    def check_room(self, batches: Iterable[Mapping[str, str]]) -> None:
        """Refuse a load whose new keys cannot fit. Each batch holds records by key.

        It goes through all batches even if Redis has no limit, so that an error in making one comes before any write.
        """
        is_limited = bool(self._info_before) and all(info.get("maxmemory") for info in self._info_before)
        needed_bytes = 0.0
        for batch in filter(None, batches):
            if is_limited:
                size = sum(map(len, [*batch, *batch.values()])) + len(batch) * (len(self._prefix) + _BYTES_PER_KEY)
                needed_bytes += size * self._count_absent(list(batch)) / len(batch)
        if needed_bytes and needed_bytes > (
            free_bytes := sum(max(0, info["maxmemory"] - info["used_memory"]) for info in self._info_before)
        ):
            raise InputError(
                f"nothing was loaded: the new records need over {needed_bytes / 1e6:,.1f} MB, "
                f"and Redis has {free_bytes / 1e6:,.1f} MB left under its limit; {_REMEDY}"
            )

    def check_no_evictions(self, batches: Iterable[Sequence[str]]) -> None:
        """Raise InputError if Redis evicted keys during the load. Where INFO does not say, look for each loaded key."""
        info_after = self._read_info()
        if not info_after or not all("evicted_keys" in info for info in info_after):
            num_lost, description = sum(map(self._count_absent, batches)), "of the records just loaded are gone already"
        else:
            num_lost = sum(info["evicted_keys"] for info in info_after) - sum(
                info["evicted_keys"] for info in self._info_before
            )
            description = "keys were evicted during the load, so records are missing"
        if num_lost > 0:
            raise InputError(f"Redis is full: {num_lost:,} {description}; {_REMEDY}, and load again")

    def _count_absent(self, keys: Sequence[str]) -> int:
        return len(keys) - sum(
            self._redis.exists(*part) for part in command_batches(self._prefix + key for key in keys)
        )
