"""Where `features refresh --redis` writes. A history table is stored as an entity is, with a marker of its own."""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import polars as pl

from clickscore.history.records import Marker
from clickscore.history_schema import TABLE_PREFIX
from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.redis.capacity import CapacityCheck, command_batches
from clickscore_service.stores.redis.client import blocking_client, get_all, set_all

_KEYS_PER_SCAN = 2000  # more need fewer round trips, and Redis answers nobody else during one
_RECORD_KEY = re.compile(rb"(?P<table>[^:]+):(?P<key>-?[0-9]{1,19})")


class RedisHistoryWriter:
    """A `HistoryWriter` on Redis. Get one from `open_redis_writer`."""

    def __init__(self, redis: Any, address: RedisAddress) -> None:
        self._redis, self._address = redis, address
        self.address = f"{address.url} {address.marker('')}"
        self._capacity = CapacityCheck(redis, address.marker(""))

    def read_marker(self, table: str) -> Marker | None:
        return Marker.parse(self._redis.get(self._address.marker(table)))

    def write_marker(self, table: str, marker: Marker) -> None:
        self._capacity.check_no_evictions(())  # a lost record would pass for a key with no history
        self._redis.set(self._address.marker(table), marker.model_dump_json())

    def stored_keys(self, tables: Sequence[str]) -> dict[str, pl.Series]:
        keys = {table.encode(): array("q") for table in tables}
        prefix = self._address.marker("").encode()
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", prefix) + TABLE_PREFIX.encode() + b"*"
        for name in self._redis.scan_iter(pattern, _KEYS_PER_SCAN) if tables else ():
            if (match := _RECORD_KEY.fullmatch(name, len(prefix))) and match["table"] in keys:
                keys[match["table"]].append(int(match["key"]))
        return {table.decode(): pl.Series(np.array(found, np.int64)).unique() for table, found in keys.items()}

    def read(self, table: str, keys: list[int]) -> list[bytes | None]:
        return list(get_all(self._redis, self._full_keys(table, keys)))

    def write(self, table: str, records: dict[int, bytes], deleted: list[int]) -> None:
        set_all(self._redis, self._address.key_prefix(table), records)
        for part in command_batches(self._full_keys(table, deleted)):
            self._redis.delete(*part)

    def _full_keys(self, table: str, keys: list[int]) -> Iterator[str]:
        return map(self._address.key_prefix(table).__add__, map(str, keys))


@contextmanager
def open_redis_writer(address: RedisAddress) -> Iterator[RedisHistoryWriter]:
    """Connect to Redis for a refresh."""
    with blocking_client(address) as redis:
        yield RedisHistoryWriter(redis, address)
