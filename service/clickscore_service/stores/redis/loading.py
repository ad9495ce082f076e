"""`clickscore features load`: a table into Redis."""

import json
import re
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from redis import Redis, RedisCluster, RedisError, Sentinel
from redis.cluster import ClusterNode
from redis.exceptions import RedisClusterException

from clickscore.data.names import Names
from clickscore.data.tables import open_table
from clickscore.errors import InputError, StoreDown, quoted
from clickscore.progress import progress
from clickscore.schema import ENTITY_NAME
from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.table_records import TableRecords

_KEYS_PER_WRITE = 1000  # Redis answers nobody else during one


def load_table(
    address: RedisAddress, entity: str, path: str, key: str, time: str | None, ttl: int | None, replace: bool
) -> str:
    if not re.fullmatch(ENTITY_NAME, entity):
        raise InputError(f"{quoted(entity)} is not an entity's name: use a-z, 0-9 and '_', starting with a letter")
    files = open_table(path, [key])
    try:
        with _client(address) as redis:
            if not replace:
                _keep_columns(redis.get(address.marker(entity)), files[0].names, entity)
            records = TableRecords(files, key, time) if time else TableRecords.with_any_time(files, key)
            for _ in records.batches():  # a row that cannot be read must show before anything is written
                pass
            _write(redis, address.key_prefix(entity), records, ttl)
            marker = {
                "columns": records.columns,
                "records": records.count,
                "loaded": datetime.now(UTC).isoformat(),
            }
            redis.set(address.marker(entity), json.dumps(marker))
    except (RedisError, RedisClusterException) as error:
        raise StoreDown(f"Redis: {address.describe(error)}") from None
    latest = f", each key's latest by '{records.time}'" if records.time else ""
    return f"loaded {records.count:,} {entity} records of {len(records.columns)} columns{latest}"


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


def _keep_columns(marker: object, names: Names, entity: str) -> None:
    try:
        earlier = [str(name) for name in json.loads(marker)["columns"]] if isinstance(marker, bytes) else []
    except (ValueError, TypeError, KeyError):  # another pipeline's marker
        earlier = []
    if dropped := [name for name in earlier if names.find(name) is None]:
        raise InputError(
            f"the last load of '{entity}' had columns that this file lacks: {', '.join(dropped)}. "
            "A served model may need them; to drop them, add --replace"
        )


def _write(redis: Any, prefix: str, records: TableRecords, ttl: int | None) -> None:
    with progress("loading", records.count) as advance:
        for batch in records.batches():
            items = ((prefix + key, record) for key, record in batch.items())
            while part := dict(islice(items, _KEYS_PER_WRITE)):
                if ttl is None and not isinstance(redis, RedisCluster):
                    redis.mset(part)
                else:
                    pipeline = redis.pipeline(transaction=False)
                    for key, record in part.items():
                        pipeline.set(key, record, ex=ttl)
                    pipeline.execute()
                advance(len(part))
