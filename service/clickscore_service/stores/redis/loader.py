"""`clickscore features load`: write a table's records to Redis, and then the entity's marker."""

import json
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np

from clickscore.errors import BadValue, InputError, quote
from clickscore.progress import progress, say
from clickscore.schema import ENTITY_NAME, check_time_options
from clickscore.tables.reader import TableFile, describe_skipped, open_table
from clickscore.values.chunks import Chunk
from clickscore.values.names import NameIndex
from clickscore.values.times import NO_TIME, read_times, time_of
from clickscore_service.stores.base import MAX_RECORD_BYTES, parse_record
from clickscore_service.stores.redis.address import RedisAddress
from clickscore_service.stores.redis.capacity import CapacityCheck
from clickscore_service.stores.redis.client import blocking_client, get_all, set_all
from clickscore_service.stores.table_records import TableRecords

_MAX_BYTES_PER_CHARACTER = 4  # in UTF-8


@dataclass(frozen=True)
class TableOptions:
    """The table to load, and how to read it. `key` and `time` name columns."""

    path: str
    key: str
    time: str | None
    time_format: str | None
    columns: list[str] | None  # the names, for a file with no header


def load_table(address: RedisAddress, entity: str, options: TableOptions, ttl: int | None, replace: bool) -> str:
    """Load a table as an entity's records, which expire after `ttl` seconds if it is given. Returns a summary to print.

    It checks the whole table before the first write, and deletes no key. Without `replace`, it keeps stored records
    that are newer than their rows, and refuses a table that lacks a column of the last load.
    """
    if not re.fullmatch(ENTITY_NAME, entity):
        raise InputError(f"{quote(entity)} is not an entity's name: use a-z, 0-9 and '_', starting with a letter")
    check_time_options(options.time, options.time_format)
    files = open_table(options.path, [options.key], options.columns, every_column=True)
    prefix = address.key_prefix(entity)
    with blocking_client(address) as redis:
        last_marker = _parse_or_empty(redis.get(address.marker(entity)))
        last_load = {} if replace else last_marker
        _refuse_dropped_columns(last_load, files[0].names, entity)
        table = _open_records(files, options, last_load)
        capacity = CapacityCheck(redis, prefix)
        # A row that cannot be read, and a lack of room, must show before anything is written.
        capacity.check_room(_check_record_sizes(table.records(chunk)) for chunk in table.chunks())
        num_written = _write(redis, prefix, table, ttl, keep_newer=not replace)
        capacity.check_no_evictions(map(table.keys, table.chunks()))
        marker = {"columns": table.columns, "records": table.num_records, "loaded": datetime.now(UTC).isoformat()}
        marker |= {"time": table.time, "time_format": table.time_format} if table.time else {}
        marker |= {"may_be_empty": True} if last_marker.get("may_be_empty") is True else {}
        redis.set(address.marker(entity), json.dumps(marker))
    for line in describe_skipped(files):
        say(line)
    summary = f"loaded {num_written:,} {entity} records of {len(table.columns)} columns"
    if table.time:
        summary += f", each key's latest by '{table.time}'"
    if num_written < table.num_records:
        num_kept = table.num_records - num_written
        summary += f"; kept {num_kept:,} newer records that Redis had (--replace overwrites them)"
    return summary


def _open_records(files: list[TableFile], options: TableOptions, last_load: dict[str, Any]) -> TableRecords:
    """Open the table with the time column that was given, or else the last load's, or else an inferred one."""
    if options.time:
        return TableRecords(files, options.key, options.time, options.time_format)
    if isinstance(time := last_load.get("time"), str) and files[0].find(time):
        return TableRecords(files, options.key, time, last_load.get("time_format"))
    return TableRecords.with_inferred_time(files, options.key)


def _parse_or_empty(stored: bytes | None) -> dict[str, Any]:
    """Parse a stored JSON object. Anything else counts as empty, since another pipeline may have written it."""
    return (parse_record(stored) if stored else None) or {}


def _check_record_sizes(records: dict[str, str]) -> dict[str, str]:
    """Return `records`, unless one is too large for a server to read."""
    for key, record in records.items():
        if (
            len(record) > MAX_RECORD_BYTES // _MAX_BYTES_PER_CHARACTER
            and (size := len(record.encode())) > MAX_RECORD_BYTES
        ):
            raise InputError(
                f"nothing was loaded: the record of key {quote(key)} takes {size:,} bytes, over the limit of "
                f"{MAX_RECORD_BYTES:,}; shorten its lists and maps, or leave out columns that no model uses"
            )
    return records


def _refuse_dropped_columns(last_load: dict[str, Any], names: NameIndex, entity: str) -> None:
    last_columns = list(map(str, last_load["columns"])) if isinstance(last_load.get("columns"), list) else []
    if dropped := [name for name in last_columns if names.find(name) is None]:
        raise InputError(
            f"the last load of '{entity}' had columns that this file lacks: {', '.join(dropped)}. "
            "A served model may need them; to drop them, add --replace"
        )


def _write(redis: Any, prefix: str, table: TableRecords, ttl: int | None, keep_newer: bool) -> int:
    """Write the table's records, and return how many rows that was."""
    num_written = 0
    with progress("loading", table.num_records) as advance:
        for full_chunk in table.chunks():
            chunk = _drop_outdated_rows(redis, prefix, table, full_chunk) if keep_newer else full_chunk
            set_all(redis, prefix, table.records(chunk), ttl)
            num_written += len(chunk)
            advance(len(full_chunk))
    return num_written


def _drop_outdated_rows(redis: Any, prefix: str, table: TableRecords, chunk: Chunk) -> Chunk:
    """Return the rows that are at least as new as what Redis holds for their keys."""
    if not table.time or not len(chunk):
        return chunk
    stored = get_all(redis, (prefix + key for key in table.keys(chunk)))
    stored_times = map(partial(_stored_time, table.time, table.time_format), stored)
    return chunk.where(read_times(chunk, table.time, table.time_format) >= np.fromiter(stored_times, np.int64))


def _stored_time(name: str, time_format: str | None, stored: bytes | None) -> int:
    """Return the time in a stored record's column `name`. Without one it is NO_TIME, which is before all others."""
    values = _parse_or_empty(stored)
    try:
        time = time_of(values.get(name if name in values else NameIndex(values).find(name) or name), time_format)
    except BadValue as error:
        raise InputError(
            f"a stored record may be newer, since its '{name}' is unclear (--replace overwrites it): {error}"
        ) from None
    return NO_TIME if time is None else time
