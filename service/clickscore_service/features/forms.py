"""What the names in a context or a candidate mean: which columns are inline, and what is left to look up.

Callers send the same names again and again, so this is worked out once for each set of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from clickscore.data.names import Names
from clickscore.errors import InputError, did_you_mean
from clickscore.schema import Schema, Side

_REMEMBERED_FORMS, _MOST_REMEMBERED_TEXT = 256, 16_384


@dataclass
class Form:
    side: Side
    inline: dict[str, str | None] = field(default_factory=dict)  # column -> its spelling; None if left out
    lookups: dict[str, None] = field(default_factory=dict)  # entities
    from_maps: dict[str, tuple[str, str]] = field(default_factory=dict)  # feature -> its map and key
    ignored: list[str] = field(default_factory=list)


class Forms:
    def __init__(self, schema: Schema, store_has: Callable[[str], bool]) -> None:
        self._schema, self._store_has = schema, store_has
        self._remembered = lru_cache(_REMEMBERED_FORMS)(self._work_out)
        supplied = schema.request_columns(["candidate"])
        keys = [name for name in supplied if name in {entity.key for entity in schema.entities.values()}]
        self.bare_keys = keys or [name for name in supplied if not schema.is_optional(name)]

    def of(self, side: Side, names: tuple[str, ...], maps: frozenset[str] = frozenset()) -> Form:
        """`maps` are those that the candidates need from the context."""
        is_short = sum(map(len, names)) + 50 * len(names) < _MOST_REMEMBERED_TEXT
        return (self._remembered if is_short else self._work_out)(side, names, maps)

    def _work_out(self, side: Side, names: tuple[str, ...], maps: frozenset[str]) -> Form:
        form, given = Form(side), Names(names)
        for column in [*self._schema.on(side), *sorted(maps)]:
            self._place(form, column, given)
        known = {given.find(column) for column, own in self._schema.column_sides.items() if own == side}
        form.ignored = [name for name in names if name not in known]
        return form

    def _place(self, form: Form, column: str, given: Names) -> None:
        feature, entity = self._schema.features.get(column), self._schema.entity_of(column)
        if (spelled := given.find(column)) is not None:
            form.inline[column] = spelled
        elif feature and feature.source and feature.at:
            self._place(form, feature.at, given)
            form.from_maps[column] = feature.source, feature.at
        elif entity and self._store_has(entity):
            self._place(form, self._schema.entities[entity].key, given)
            form.lookups[entity] = None
        elif self._schema.is_optional(column):
            form.inline[column] = None
        else:
            unknown = [name for name in given.all[:200] if name not in self._schema.column_sides]
            near = did_you_mean(column, unknown).replace("did you mean", "is it misspelt as")
            remedy = f"; or start the server with --redis or --table {entity}=FILE" if entity else ""
            raise InputError(f"lacks '{column}'{near}; send a value, or null if it is unknown{remedy}")
