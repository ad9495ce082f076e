"""Infers how an entity table joins the log: by which key, and as of which time if it is a history."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clickscore.errors import InputError, quote
from clickscore.schema import ENTITY_NAME
from clickscore.tables.key_index import KeyIndex, RepeatedKey
from clickscore.tables.reader import open_table
from clickscore.values.names import fold_name
from clickscore_training.data.preprocess import MIN_MATCHED_SHARE
from clickscore_training.init import hints
from clickscore_training.init.columns import ColumnProfile
from clickscore_training.init.samples import is_negligible, sample_table

# Replaced rows that a history needs before a column can be seen to mark the latest ones. More misses such a column in
# a short history, and fewer blames one that differs there by chance.
_MIN_REPLACED_ROWS = 3


@dataclass(frozen=True)
class Join:
    """How one table joins."""

    key: str  # the log's column, or another entity's as ENTITY.COLUMN
    table_key: str
    time: str | None  # the table's column that says from when a row holds, if keys repeat
    index: KeyIndex  # of the whole table


class TableProfile:
    """An entity table's files, a sample of its rows, and a profile of each column."""

    def __init__(self, entity: str, path: str, log_names: list[str], columns: list[str] | None) -> None:
        """`log_names` are the log's columns, which help to recognize a header. `columns` is for a table with none."""
        if not re.fullmatch(ENTITY_NAME, entity):
            raise InputError(f"{quote(entity)} is not an entity's name: use a-z, 0-9 and '_', starting with a letter")
        self.entity = entity
        self.files = open_table(path, [*log_names, "id", f"{entity}_id"], columns, every_column=True)
        self.sample = sample_table(self.files)
        self.columns = {name.strip(): ColumnProfile(self.sample, name) for name in self.sample.chunk.columns}

    def columns_known_later(self, join: Join) -> list[str]:
        """A history's columns that change when a row is replaced, such as valid_to. They leak what came after it.

        They are found by name, or by having one value in each key's latest row and in hardly any other.
        """
        if not join.time:
            return []
        is_latest = join.index.is_latest()[self.sample.indices]
        num_replaced = int((~is_latest).sum())

        def marks_latest(column: ColumnProfile) -> bool:
            mark = np.bincount(column.codes[is_latest], minlength=1).argmax()
            num_exceptions = int(((column.codes == mark) != is_latest).sum())
            return num_replaced >= _MIN_REPLACED_ROWS and is_negligible(num_exceptions, num_replaced)

        return [
            name for name, column in self.columns.items() if hints.END_OF_VALIDITY.search(name) or marks_latest(column)
        ]


class _KeyRank(NamedTuple):
    """The evidence that two columns are a table's join key, strongest first. The greatest tuple wins."""

    is_key_like: bool  # the table's column is unique, or named as an id
    names_entity: bool  # as user_id does for the entity user
    is_direct: bool  # the other column is the log's own
    is_unique: bool
    num_distinct: int
    has_same_name: bool


def find_join(
    table: TableProfile,
    log_columns: Mapping[str, ColumnProfile],
    parent_columns: Mapping[str, ColumnProfile],
    log_has_time: bool,
) -> Join:
    """Choose a table's key by the columns' names, and check that the sampled values match. Raises `InputError` if not.

    `parent_columns` are those of the tables that join the log directly, as ENTITY.COLUMN.
    """
    options = [
        *_key_options(table, log_columns, is_direct=True),
        *_key_options(table, parent_columns, is_direct=False),
    ]
    if not options:
        raise InputError(
            f"{table.files[0].address} shares no column with the log or another table, so '{table.entity}' has no key; "
            f"if it has no header, name its columns with --table-columns {table.entity}=A,B,C"
        )
    _, key, table_key, source = max(options, key=lambda option: option[0])
    index, time = _index_table(table, table_key, log_has_time)
    matched = float(np.mean(index.indices_of(source.hashes) >= 0))
    if matched < MIN_MATCHED_SHARE:
        raise InputError(
            f"only {matched:.1%} of the rows' '{key}' are in {table.files[0].address}; check how both write it"
        )
    return Join(key, table_key, time, index)


def _key_options(
    table: TableProfile, sources: Mapping[str, ColumnProfile], is_direct: bool
) -> Iterator[tuple[_KeyRank, str, str, ColumnProfile]]:
    """Yield each pair of a source and a table column that are named alike: its rank, both names, and the source."""
    for name, source in sources.items():
        bare_name = fold_name(name if is_direct else name.partition(".")[2])
        names_entity = hints.stem(bare_name) == hints.stem(table.entity)
        for table_name, column in table.columns.items():
            has_same_name = bare_name == fold_name(table_name)
            has_same_stem = hints.stem(bare_name) == hints.stem(table_name) != ""
            is_id = hints.suggests(table_name, hints.ID)
            if not (has_same_name or has_same_stem or (names_entity and is_id)):
                continue
            if column.is_time or source.feature["type"] == "list" or column.feature["type"] == "list":
                continue
            is_key_like = column.is_unique or is_id
            rank = _KeyRank(is_key_like, names_entity, is_direct, column.is_unique, column.num_distinct, has_same_name)
            yield rank, name, table_name, source


def _index_table(table: TableProfile, key: str, log_has_time: bool) -> tuple[KeyIndex, str | None]:
    """Index a table by its key. If keys repeat, take it for a history, and return the name of its time column too."""
    files = table.files
    try:
        return KeyIndex(files, key, None), None
    except RepeatedKey:
        times = [
            name
            for name, column in table.columns.items()
            if column.can_be_row_time and not hints.END_OF_VALIDITY.search(name)
        ]
        if not times or not log_has_time:
            raise

        def rank(name: str) -> tuple[int, float]:
            """Prefer the column that tells a key's rows apart; of two, the earlier, which is when a row began."""
            column = table.columns[name]
            return len(set(zip(table.columns[key].codes, column.codes, strict=True))), -float(np.median(column.times))

        time = max(times, key=rank)
        return KeyIndex(files, key, time), time
