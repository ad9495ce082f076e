"""Rows of a request that share a form, on their way to becoming a graph's inputs."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from clickscore.encoding.encoder import Inputs
from clickscore.errors import BadValue, InputError
from clickscore.values.scalars import MAX_TEXT_LENGTH
from clickscore_service.features.encoded import PackedLists, stack
from clickscore_service.features.layout import InputLayout
from clickscore_service.features.plan import FeaturePlan
from clickscore_service.features.record_encoder import Record

_INTEGERS, _TEXTS = {int}, {str}


class RowGroup:
    """`rows` are objects, or values of the form's one key, whose types are `bare`. `positions` are in the request."""

    __slots__ = ("_bare", "_layout", "_raw", "_records", "_rows", "form", "positions")

    def __init__(
        self,
        layout: InputLayout,
        form: FeaturePlan,
        rows: Sequence[Any],
        positions: Sequence[int],
        bare: set[type] | None = None,
    ) -> None:
        self._layout, self.form, self._rows, self.positions, self._bare = layout, form, rows, positions, bare
        self._raw: dict[str, Sequence[Any]] = {}
        self._records: dict[str, list[tuple[Any, ...]]] = {}

    def inline(self, column: str) -> Iterable[Any]:
        spelled = self.form.inline[column]
        if spelled is None:
            return repeat(None, len(self._rows))
        return self._rows if self._bare else map(itemgetter(spelled), self._rows)

    def raw(self, column: str) -> Sequence[Any]:
        """Each row's key text, or map."""
        if column not in self._raw:
            rule, is_key = self._layout.coders.raw[column], column not in self._layout.schema.maps
            self._raw[column] = self._coded(column, repr if self._bare == _INTEGERS and is_key else rule)
        return self._raw[column]

    def keys(self, column: str) -> Sequence[Any]:
        """Each row's key: as it was sent if that is an integer or valid text, and else its canonical text."""
        is_plain = self._bare == _INTEGERS or (self._bare == _TEXTS and max(map(len, self._rows)) <= MAX_TEXT_LENGTH)
        return self._rows if is_plain and self.form.inline.get(column) else self.raw(column)

    def _coded(self, column: str, rule: Callable[[Any], Any]) -> list[Any]:
        coded: list[Any] = []
        try:
            coded.extend(map(rule, self.inline(column)))
        except (BadValue, TypeError) as error:
            row = "context" if self.form.side == "context" else f"candidates[{self.positions[len(coded)]}]"
            cause = error if isinstance(error, BadValue) else "expected one value, got a list or an object"
            raise InputError(f"{row}, '{column}': {cause}") from None
        return coded

    def take_records(self, entity: str, records: Sequence[Record]) -> Sequence[Any]:
        """Returns each record's problem."""
        coder = self._layout.records[entity]
        problems, *self._records[entity] = zip(*records, strict=True)
        for at, column in enumerate(coder.raws, 1 + len(coder.lists)):
            if column not in self.form.inline:
                self._raw[column] = self._records[entity][at]
        return problems

    def stored_lists(self, entity: str) -> Sequence[Sequence[bytes]]:
        """For each list feature of the entity's records, each row's packed members."""
        return self._records[entity][1 : 1 + len(self._layout.records[entity].lists)]

    def map_values(self, name: str, context: "RowGroup") -> Iterable[Any]:
        source = self.form.from_maps[name]
        return map(context.raw(source.map)[0].get, self.raw(source.key), repeat(source.default))

    def inputs(self, context: "RowGroup", on_bad_map: Callable[[str], None]) -> tuple[Inputs, PackedLists]:
        """The single-valued fields' input, and the lists."""
        layout, count, rules = self._layout, len(self._rows), self._layout.coders.features
        if entity := self.form.whole_record:
            return {self.form.side: stack(self._records[entity][0])}, {}
        ids = np.empty((count, layout.widths.get(self.form.side, 0)), np.int32)
        lists: dict[str, Sequence[bytes]] = {}
        for entity, (packed, *others) in self._records.items():
            ids[:, layout.record_columns[entity]] = stack(packed)
            lists.update(zip(layout.records[entity].lists, others, strict=False))
        coded = {name: self._coded(name, rules[name]) for name in self.form.to_encode}
        for name in self.form.from_maps:
            coded[name] = self._coded_from_map(name, context, on_bad_map)
        for name in coded.keys() & layout.list_blocks.keys():
            lists[name] = coded.pop(name)
        if coded:
            flat = np.fromiter(chain.from_iterable(coded.values()), np.int32, len(coded) * count)
            ids.T[[layout.columns[name] for name in coded]] = flat.reshape(-1, count)
        return {self.form.side: ids} if ids.size else {}, {layout.list_blocks[name]: own for name, own in lists.items()}

    def _coded_from_map(self, name: str, context: "RowGroup", on_bad_map: Callable[[str], None]) -> list[int]:
        """A bad value counts as missing, and harms no other candidate."""
        rule, values = self._layout.coders.features[name], iter(self.map_values(name, context))
        coded: list[int] = []
        while len(coded) < len(self._rows):
            try:
                coded.extend(map(rule, values))
            except (BadValue, TypeError):
                coded.append(rule(None))
                on_bad_map(self.form.from_maps[name].map)
        return coded
