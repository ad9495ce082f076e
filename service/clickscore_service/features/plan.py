"""What the names in a context or a candidate mean: which columns are inline, and what is left to look up.

Callers send the same names again and again, so this is worked out once for each set of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from clickscore.errors import InputError, did_you_mean
from clickscore.schema import Side
from clickscore.sources import FromMap, FromRecord
from clickscore.values.names import NameIndex
from clickscore_service.features.layout import InputLayout

_REMEMBERED_FORMS, _MOST_REMEMBERED_TEXT = 256, 16_384


@dataclass
class FeaturePlan:
    side: Side
    inline: dict[str, str | None] = field(default_factory=dict)  # column -> its spelling; None if left out
    lookups: dict[str, None] = field(default_factory=dict)  # entities
    from_maps: dict[str, FromMap] = field(default_factory=dict)  # by feature
    ignored: list[str] = field(default_factory=list)
    to_encode: list[str] = field(default_factory=list)  # inline features that come with no record
    whole_record: str | None = None  # the entity whose record is the side's one input as it stands


class FeaturePlanner:
    def __init__(self, layout: InputLayout, store_has: Callable[[str], bool]) -> None:
        schema = layout.schema
        self._layout, self._schema, self._store_has = layout, schema, store_has
        self._remembered: dict[object, FeaturePlan] = {}
        supplied = schema.request_columns(["candidate"])
        keys = [name for name in supplied if name in {entity.key for entity in schema.entities.values()}]
        self.bare_keys = tuple(keys or [name for name in supplied if not schema.is_optional(name)])

    def of(self, side: Side, names: tuple[str, ...], maps: frozenset[str] = frozenset()) -> FeaturePlan:
        """`maps` are those that the candidates need from the context."""
        form = self._remembered.get((side, names, maps))
        if form is None:
            form = self._work_out(side, names, maps)
            if len(self._remembered) == _REMEMBERED_FORMS:
                self._remembered.clear()
            if sum(map(len, names)) + 50 * len(names) < _MOST_REMEMBERED_TEXT:
                self._remembered[side, names, maps] = form
        return form

    def _work_out(self, side: Side, names: tuple[str, ...], maps: frozenset[str]) -> FeaturePlan:
        form, given = FeaturePlan(side), NameIndex(names)
        for column in [*self._schema.on(side), *sorted(maps)]:
            self._place(form, column, given)
        known = {given.find(column) for column, own in self._schema.column_sides.items() if own == side}
        form.ignored = [name for name in names if name not in known]
        records = {entity: self._layout.records[entity] for entity in form.lookups}
        with_records = {record.key for record in records.values()}
        form.to_encode = [name for name in form.inline if name in self._schema.features and name not in with_records]
        if not form.to_encode and not form.from_maps:
            wanted = list(self._schema.on(side))
            form.whole_record = next((entity for entity, own in records.items() if own.singles == wanted), None)
        return form

    def _place(self, form: FeaturePlan, column: str, given: NameIndex) -> None:
        source = self._schema.sources[column]
        if (spelled := given.find(column)) is not None:
            form.inline[column] = spelled
        elif isinstance(source, FromMap):
            self._place(form, source.key, given)
            form.from_maps[column] = source
        elif isinstance(source, FromRecord) and self._store_has(source.entity):
            self._place(form, source.key, given)
            form.lookups[source.entity] = None
        elif self._schema.is_optional(column):
            form.inline[column] = None
        else:
            unknown = [name for name in given.all[:200] if name not in self._schema.column_sides]
            near = did_you_mean(column, unknown).replace("did you mean", "is it misspelt as")
            entity = source.entity if isinstance(source, FromRecord) else None
            remedy = f"; or start the server with --redis or --table {entity}=FILE" if entity else ""
            raise InputError(f"lacks '{column}'{near}; send a value, or null if it is unknown{remedy}")
