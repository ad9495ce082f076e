"""Rows of a request that share a plan, and so can be looked up and encoded a column at a time."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from operator import is_, itemgetter
from typing import Any

import numpy as np

from clickscore.encoding.encoder import Inputs
from clickscore.encoding.fields import NumberField
from clickscore.errors import BadValue, InputError
from clickscore.values.scalars import MAX_TEXT_LENGTH
from clickscore_service.features.encoded import PackedLists, stack_packed
from clickscore_service.features.history_keys import ValuesOf
from clickscore_service.features.history_lookup import HistoryLookup
from clickscore_service.features.plan import FeaturePlan, InputLayout
from clickscore_service.features.record_encoder import EncodedRecord

# The types of bare keys that have a fast path.
_ALL_INTEGERS = {int}
_ALL_TEXTS = {str}


class RowGroup:
    """A request's context, or some of its candidates that were sent with the same names. It lives for one request.

    `rows` are JSON objects. With `bare_key_types`, they are instead values of the plan's one key, of those types.
    `indices` are the rows' places among the request's candidates. Attach each planned entity's records, then `encode`.
    """

    __slots__ = ("_bare_key_types", "_layout", "_parsed", "_record_parts", "_rows", "history", "indices", "plan")

    def __init__(
        self,
        layout: InputLayout,
        plan: FeaturePlan,
        rows: Sequence[Any],
        indices: Sequence[int],
        bare_key_types: set[type] | None = None,
    ) -> None:
        self._layout, self.plan = layout, plan
        self._rows, self.indices = rows, indices
        self._bare_key_types = bare_key_types
        self._parsed: dict[str, Sequence[Any]] = {}  # by column, each row's canonical key or its map
        # By entity, the records transposed and without their problems: the packed rows, each list, each key or map.
        self._record_parts: dict[str, list[tuple[Any, ...]]] = {}
        self.history: dict[str, HistoryLookup] = {}  # by table

    def inline_values(self, column: str) -> Iterable[Any]:
        """Each row's value as it was sent, or None for an optional column that was left out."""
        spelling = self.plan.inline[column]
        if spelling is None:
            return repeat(None, len(self._rows))
        return self._rows if self._bare_key_types else map(itemgetter(spelling), self._rows)

    def parsed_values(self, column: str) -> Sequence[Any]:
        """Each row's canonical key text, or its map, whether the column is inline or in an attached record."""
        if column not in self._parsed:
            parse = self._layout.value_encoders.parsers[column]
            if self._bare_key_types == _ALL_INTEGERS and column in self._layout.schema.keys:
                parse = repr  # gives an integer's canonical text, and is quicker
            self._parsed[column] = self._convert_inline(column, parse)
        return self._parsed[column]

    def lookup_keys(self, column: str) -> Sequence[Any]:
        """Each row's key for the fetcher, which is its canonical text.

        Bare keys that are all integers, or all texts within the limit, are returned as they were sent instead. So those
        that hit the cache are never parsed.
        """
        is_plain = self._bare_key_types == _ALL_INTEGERS or (
            self._bare_key_types == _ALL_TEXTS and max(map(len, self._rows)) <= MAX_TEXT_LENGTH
        )
        return self._rows if is_plain and self.plan.inline.get(column) else self.parsed_values(column)

    def _convert_inline(self, column: str, convert: Callable[[Any], Any]) -> list[Any]:
        """Apply `convert` to an inline column. A bad value raises an InputError that names its row."""
        converted: list[Any] = []
        try:
            # `extend` keeps the results from before an error, so their number is the index of the bad row.
            converted.extend(map(convert, self.inline_values(column)))
        except (BadValue, TypeError) as error:
            row = "context" if self.plan.side == "context" else f"candidates[{self.indices[len(converted)]}]"
            cause = error if isinstance(error, BadValue) else "expected one value, got a list or an object"
            raise InputError(f"{row}, '{column}': {cause}") from None
        return converted

    def attach_records(self, entity: str, records: Sequence[EncodedRecord]) -> Sequence[Any]:
        """Keep an entity's records, one for each row. Returns each record's `RecordProblem`, or None."""
        encoder = self._layout.record_encoders[entity]
        problems, *self._record_parts[entity] = zip(*records, strict=True)
        for index, column in enumerate(encoder.parsed_columns, 1 + len(encoder.list_features)):
            if column not in self.plan.inline:
                self._parsed[column] = self._record_parts[entity][index]
        return problems

    def stored_lists(self, entity: str) -> Sequence[Sequence[bytes]]:
        """For each list feature of the entity's records, each row's packed list."""
        return self._record_parts[entity][1 : 1 + len(self._layout.record_encoders[entity].list_features)]

    def start_history_lookup(self, table: str, context: "RowGroup") -> HistoryLookup:
        """Find the rows' keys in a history table. The records that they come from must be attached."""
        lookup = HistoryLookup(self._layout.history_encoders[table], self._key_values(context), len(self._rows))
        self.history[table] = lookup
        return lookup

    def _key_values(self, context: "RowGroup") -> ValuesOf:
        sides = self._layout.schema.column_sides
        return lambda column: (context if sides[column] == "context" else self).parsed_values(column)

    def history_values(self, table: str, context: "RowGroup") -> dict[str, Any]:
        """A history table's features for the rows, as `HistoryLookup.features` gives them."""
        return self.history[table].features(self._key_values(context))

    def map_values(self, name: str, context: "RowGroup") -> Iterable[Any]:
        """Each row's raw value of a user x ad feature: its entry in the context's map, or else the default."""
        source = self.plan.from_maps[name]
        return map(context.parsed_values(source.map)[0].get, self.parsed_values(source.key), repeat(source.default))

    def encode(self, context: "RowGroup", on_bad_map: Callable[[str], None]) -> tuple[Inputs, PackedLists]:
        """Return the side's (rows, fields) input, if it has single-valued fields, and its packed lists and vectors.

        `on_bad_map` is called with the map's column for each bad value that a row takes from a map.
        """
        layout, num_rows, encoders = self._layout, len(self._rows), self._layout.value_encoders.features
        if entity := self.plan.sole_entity:  # one join of the records' packed rows is the whole input
            return {self.plan.side: stack_packed(self._record_parts[entity][0])}, {}
        ids = np.empty((num_rows, layout.num_fields.get(self.plan.side, 0)), np.int32)
        lists: dict[str, Sequence[bytes]] = {}
        for entity, (packed_rows, *other_parts) in self._record_parts.items():
            ids[:, layout.record_columns[entity]] = stack_packed(packed_rows)
            lists.update(zip(layout.record_encoders[entity].list_features, other_parts, strict=False))
        for table, names in self.plan.history.items():
            values = self.history_values(table, context)
            for name in names:
                if isinstance(field := layout.fields[name], NumberField):
                    ids[:, layout.feature_columns[name]] = field.encode_numbers(values[name])
                else:
                    lists[name] = values[name]
        # Inline values come after the records, so that they overwrite the stored ones.
        encoded = {name: self._convert_inline(name, encoders[name]) for name in self.plan.to_encode}
        for name in self.plan.from_maps:
            encoded[name] = self._encode_from_map(name, context, on_bad_map)
        for name in encoded.keys() & layout.list_inputs.keys():
            lists[name] = encoded.pop(name)
        if encoded:  # all columns at once, since a NumPy call for each would cost more than a small group's values
            flat = np.fromiter(chain.from_iterable(encoded.values()), np.int32, len(encoded) * num_rows)
            ids.T[[layout.feature_columns[name] for name in encoded]] = flat.reshape(-1, num_rows)
        for _, vector in layout.vectors[self.plan.side]:
            is_missing = np.fromiter(map(is_, lists[vector.name], repeat(vector.packed_missing)), bool, num_rows)
            ids[:, layout.feature_columns[vector.name]] = np.where(is_missing, vector.missing, vector.first_known)
        fields: Inputs = {self.plan.side: ids} if ids.size else {}
        return fields, {layout.list_inputs[name]: packed for name, packed in lists.items()}

    def _encode_from_map(self, name: str, context: "RowGroup", on_bad_map: Callable[[str], None]) -> list[int]:
        """Each row's id for a user x ad feature. A bad value counts as missing, and harms no other candidate."""
        encode, values = self._layout.value_encoders.features[name], iter(self.map_values(name, context))
        ids: list[int] = []
        while len(ids) < len(self._rows):  # one pass, unless a bad value interrupts it: then it resumes after that one
            try:
                ids.extend(map(encode, values))
            except (BadValue, TypeError):
                ids.append(encode(None))
                on_bad_map(self.plan.from_maps[name].map)
        return ids
