"""How each table joins the log, and what it offers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from clickscore.data.keys import KeyIndex, RepeatedKey
from clickscore.data.names import folded
from clickscore.data.tables import open_table
from clickscore.errors import InputError, quoted
from clickscore.schema import ENTITY_NAME
from clickscore_training.drafting import hints
from clickscore_training.drafting.columns import Column
from clickscore_training.drafting.samples import sample_of


class Table:
    def __init__(self, entity: str, path: str, log_names: list[str]) -> None:
        if not re.fullmatch(ENTITY_NAME, entity):
            raise InputError(f"{quoted(entity)} is not an entity's name: use a-z, 0-9 and '_', starting with a letter")
        self.entity, self.files = entity, open_table(path, [*log_names, "id", f"{entity}_id"])
        sample = sample_of(self.files)
        self.rows, self.columns = sample.rows, {name.strip(): Column(sample, name) for name in sample.chunk.columns}


@dataclass(frozen=True)
class Join:
    key: str  # the log's column, or another entity's
    table_key: str
    time: str | None


def find_join(table: Table, log: Mapping[str, Column], others: Mapping[str, Column], log_has_time: bool) -> Join:
    """`others` are the columns of tables that join the log directly, as ENTITY.COLUMN."""
    options = []
    for is_direct, sources in ((True, log), (False, others)):
        for name, source in sources.items():
            own_name = folded(name if is_direct else name.partition(".")[2])
            for table_name, column in table.columns.items():
                is_named = re.sub(r"[ _-]?(id|key)$", "", own_name).removesuffix("s") == table.entity.removesuffix("s")
                is_alike = own_name == folded(table_name) or (is_named and hints.suggests(table_name, hints.ID))
                if (
                    is_alike
                    and not column.is_time
                    and source.feature["type"] != "list"
                    and column.feature["type"] != "list"
                ):
                    is_key_like = column.is_unique or hints.suggests(table_name, hints.ID)
                    options.append(
                        (
                            (is_key_like, is_named, is_direct, column.is_unique, column.distinct),
                            name,
                            table_name,
                            source,
                        )
                    )
    if not options:
        raise InputError(
            f"{table.files[0].address} shares no column with the log or another table, so '{table.entity}' has no key"
        )
    _, key, table_key, source = max(options, key=lambda option: option[0])
    index, time = _index(table, table_key, log_has_time)
    matched = float(np.mean(index.rows_of(source.hashes) >= 0))
    if matched < 0.05:
        raise InputError(
            f"only {matched:.1%} of the rows' '{key}' are in {table.files[0].address}; check how both write it"
        )
    return Join(key, table_key, time)


def _index(table: Table, key: str, log_has_time: bool) -> tuple[KeyIndex, str | None]:
    files = table.files
    try:
        return KeyIndex(files, key, None), None
    except RepeatedKey:
        times = [name for name, column in table.columns.items() if column.is_time]
        if not times or not log_has_time:
            raise
        time = max(
            times, key=lambda name: len(set(zip(table.columns[key].codes, table.columns[name].codes, strict=True)))
        )
        return KeyIndex(files, key, time), time
