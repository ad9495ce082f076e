"""How each table joins the log, and what it offers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from clickscore.errors import InputError, quoted
from clickscore.schema import ENTITY_NAME
from clickscore.tables.key_index import KeyIndex, RepeatedKey
from clickscore.tables.reader import open_table
from clickscore.values.names import folded
from clickscore_training.init import hints
from clickscore_training.init.columns import ColumnProfile
from clickscore_training.init.samples import are_few, sample_of


class TableProfile:
    def __init__(self, entity: str, path: str, log_names: list[str], columns: list[str] | None) -> None:
        if not re.fullmatch(ENTITY_NAME, entity):
            raise InputError(f"{quoted(entity)} is not an entity's name: use a-z, 0-9 and '_', starting with a letter")
        self.entity, self.files = (
            entity,
            open_table(path, [*log_names, "id", f"{entity}_id"], columns, every_column=True),
        )
        self.sample = sample_of(self.files)
        self.columns = {name.strip(): ColumnProfile(self.sample, name) for name in self.sample.chunk.columns}

    def closed_later(self, join: "Join") -> list[str]:
        """A history's columns that change when a row is replaced, such as valid_to: they tell what came after it."""
        if not join.time:
            return []
        is_latest = join.index.is_latest()[self.sample.positions]

        def marks_latest(column: ColumnProfile) -> bool:
            mark = np.bincount(column.codes[is_latest], minlength=1).argmax()
            return (~is_latest).sum() >= 3 and are_few(
                int(((column.codes == mark) != is_latest).sum()), int((~is_latest).sum())
            )

        return [
            name for name, column in self.columns.items() if hints.CLOSES_A_ROW.search(name) or marks_latest(column)
        ]


@dataclass(frozen=True)
class Join:
    key: str  # the log's column, or another entity's
    table_key: str
    time: str | None
    index: KeyIndex


def find_join(
    table: TableProfile, log: Mapping[str, ColumnProfile], others: Mapping[str, ColumnProfile], log_has_time: bool
) -> Join:
    """`others` are the columns of tables that join the log directly, as ENTITY.COLUMN."""
    options = []
    for is_direct, sources in ((True, log), (False, others)):
        for name, source in sources.items():
            own_name = folded(name if is_direct else name.partition(".")[2])
            for table_name, column in table.columns.items():
                is_named = hints.stem(own_name) == hints.stem(table.entity)
                is_alike = hints.stem(own_name) == hints.stem(table_name) != "" or own_name == folded(table_name)
                is_alike |= is_named and hints.suggests(table_name, hints.ID)
                if (
                    is_alike
                    and not column.is_time
                    and source.feature["type"] != "list"
                    and column.feature["type"] != "list"
                ):
                    is_key_like = column.is_unique or hints.suggests(table_name, hints.ID)
                    options.append(
                        (
                            (
                                is_key_like,
                                is_named,
                                is_direct,
                                column.is_unique,
                                column.distinct,
                                own_name == folded(table_name),
                            ),
                            name,
                            table_name,
                            source,
                        )
                    )
    if not options:
        raise InputError(
            f"{table.files[0].address} shares no column with the log or another table, so '{table.entity}' has no key; "
            f"if it has no header, name its columns with --table-columns {table.entity}=A,B,C"
        )
    _, key, table_key, source = max(options, key=lambda option: option[0])
    index, time = _index(table, table_key, log_has_time)
    matched = float(np.mean(index.rows_of(source.hashes) >= 0))
    if matched < 0.05:
        raise InputError(
            f"only {matched:.1%} of the rows' '{key}' are in {table.files[0].address}; check how both write it"
        )
    return Join(key, table_key, time, index)


def _index(table: TableProfile, key: str, log_has_time: bool) -> tuple[KeyIndex, str | None]:
    files = table.files
    try:
        return KeyIndex(files, key, None), None
    except RepeatedKey:
        times = [
            name
            for name, column in table.columns.items()
            if column.is_every_rows_time and not hints.CLOSES_A_ROW.search(name)
        ]
        if not times or not log_has_time:
            raise

        def fitness(name: str) -> tuple[int, float]:
            """The column that tells a key's rows apart; of two, the earlier, which is when a row began."""
            column = table.columns[name]
            return len(set(zip(table.columns[key].codes, column.codes, strict=True))), -float(np.median(column.times))

        time = max(times, key=fitness)
        return KeyIndex(files, key, time), time
