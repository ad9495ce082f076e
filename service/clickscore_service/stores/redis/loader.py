"""`clickscore features load`: a table into Redis."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np
from redis import Redis, RedisCluster, RedisError, Sentinel
from redis.cluster import ClusterNode
from redis.exceptions import RedisClusterException

from clickscore.errors import BadValue, InputError, StoreDown, quoted
from clickscore.progress import progress, say
from clickscore.schema import ENTITY_NAME, check_time_options
from clickscore.tables.reader import TableFile, open_table, skipped_rows
from clickscore.values.chunks import Chunk
from clickscore.values.names import NameIndex
from clickscore.values.times import NO_TIME, read_times, time_of
from clickscore_service.stores.record_format import MAX_RECORD_BYTES, cells_of
from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.redis.capacity import Capacity, in_commands
from clickscore_service.stores.table_records import TableRecords


@dataclass(frozen=True)
class TableOptions:
    path: str
    key: str
    time: str | None
    time_format: str | None
    columns: list[str] | None


def load_table(address: RedisAddress, entity: str, options: TableOptions, ttl: int | None, replace: bool) -> str:
    if not re.fullmatch(ENTITY_NAME, entity):
        raise InputError(f"{quoted(entity)} is not an entity's name: use a-z, 0-9 and '_', starting with a letter")
    check_time_options(options.time, options.time_format)
    files, prefix = (
        open_table(options.path, [options.key], options.columns, every_column=True),
        address.key_prefix(entity),
    )
    try:
        with _client(address) as redis:
            last_marker = _object(redis.get(address.marker(entity)))
            last_load = {} if replace else last_marker
            _keep_columns(last_load, files[0].names, entity)
            table, capacity = _records(files, options, last_load), Capacity(redis, prefix)
            # A row that cannot be read, and a lack of room, must show before anything is written.
            capacity.check_room(_within_limit(table.records(chunk)) for chunk in table.chunks())
            written = _write(redis, prefix, table, ttl, keeps_newer=not replace)
            capacity.check_kept(map(table.keys, table.chunks()))
            marker = {"columns": table.columns, "records": table.count, "loaded": datetime.now(UTC).isoformat()}
            marker |= {"time": table.time, "time_format": table.time_format} if table.time else {}
            marker |= {"may_be_empty": True} if last_marker.get("may_be_empty") is True else {}
            redis.set(address.marker(entity), json.dumps(marker))
    except (RedisError, RedisClusterException) as error:
        raise StoreDown(f"Redis: {address.describe(error)}") from None
    for line in skipped_rows(files):
        say(line)
    latest = f", each key's latest by '{table.time}'" if table.time else ""
    kept = f"; kept {table.count - written:,} newer records that Redis had (--replace overwrites them)"
    return f"loaded {written:,} {entity} records of {len(table.columns)} columns{latest}" + kept * (
        written < table.count
    )


def _records(files: list[TableFile], options: TableOptions, last_load: dict[str, Any]) -> TableRecords:
    """A history stays one, so a later load need not name its time again."""
    if options.time:
        return TableRecords(files, options.key, options.time, options.time_format)
    if isinstance(time := last_load.get("time"), str) and files[0].find(time):
        return TableRecords(files, options.key, time, last_load.get("time_format"))
    return TableRecords.with_any_time(files, options.key)


def _object(stored: bytes | None) -> dict[str, Any]:
    """Empty unless it is a JSON object: another pipeline may have written anything."""
    return (cells_of(stored) if stored else None) or {}


def _within_limit(records: dict[str, str]) -> dict[str, str]:
    for key, record in records.items():
        if len(record) > MAX_RECORD_BYTES // 4 and (size := len(record.encode())) > MAX_RECORD_BYTES:
            raise InputError(
                f"nothing was loaded: the record of key {quoted(key)} takes {size:,} bytes, over the limit of "
                f"{MAX_RECORD_BYTES:,}; shorten its lists and maps, or leave out columns that no model uses"
            )
    return records


def _client(address: RedisAddress) -> Any:
    timeouts: dict[str, Any] = {"socket_timeout": 60, "socket_connect_timeout": 5}
    if address.kind == "cluster":
        return RedisCluster(
            startup_nodes=[ClusterNode(*node) for node in address.nodes], **address.client_options | timeouts
        )
    if address.kind == "sentinel":
        sentinels = Sentinel(address.nodes, sentinel_kwargs=address.sentinel_options)
        return sentinels.master_for(address.service, **address.client_options | timeouts)
    return Redis.from_url(address.url, protocol=2, **timeouts)


def _keep_columns(last_load: dict[str, Any], names: NameIndex, entity: str) -> None:
    earlier = list(map(str, last_load["columns"])) if isinstance(last_load.get("columns"), list) else []
    if dropped := [name for name in earlier if names.find(name) is None]:
        raise InputError(
            f"the last load of '{entity}' had columns that this file lacks: {', '.join(dropped)}. "
            "A served model may need them; to drop them, add --replace"
        )


def _write(redis: Any, prefix: str, table: TableRecords, ttl: int | None, keeps_newer: bool) -> int:
    """Returns how many rows were written."""
    written = 0
    with progress("loading", table.count) as advance:
        for whole in table.chunks():
            chunk = _not_older(redis, prefix, table, whole) if keeps_newer else whole
            for part in in_commands(table.records(chunk).items()):
                if ttl is None and not isinstance(redis, RedisCluster):
                    redis.mset({prefix + key: record for key, record in part})
                else:
                    pipeline = redis.pipeline(transaction=False)
                    for key, record in part:
                        pipeline.set(prefix + key, record, ex=ttl)
                    pipeline.execute()
            written += len(chunk)
            advance(len(whole))
    return written


def _not_older(redis: Any, prefix: str, table: TableRecords, chunk: Chunk) -> Chunk:
    """The rows that are at least as new as what Redis holds for their keys."""
    if not table.time or not len(chunk):
        return chunk
    mget = redis.mget_nonatomic if isinstance(redis, RedisCluster) else redis.mget
    stored = (record for keys in in_commands(prefix + key for key in table.keys(chunk)) for record in mget(keys))
    held = map(partial(_time_in, table.time, table.time_format), stored)
    return chunk.where(read_times(chunk, table.time, table.time_format) >= np.fromiter(held, np.int64))


def _time_in(name: str, time_format: str | None, stored: bytes | None) -> int:
    """NO_TIME, which is before all others, for a record that has none."""
    cells = _object(stored)
    try:
        moment = time_of(cells.get(name if name in cells else NameIndex(cells).find(name) or name), time_format)
    except BadValue as error:
        raise InputError(
            f"a stored record may be newer, since its '{name}' is unclear (--replace overwrites it): {error}"
        ) from None
    return NO_TIME if moment is None else moment
