"""Rows of a request that share a form, on their way to becoming a graph's inputs."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from operator import itemgetter
from typing import Any

import numpy as np

from clickscore.data.values import canonical_text
from clickscore.encoding.encoder import Encoder, Inputs
from clickscore.encoding.fields import Rows
from clickscore.errors import BadValue, InputError
from clickscore_service.features.coders import Coders
from clickscore_service.features.forms import Form
from clickscore_service.features.records import Record, RecordCoder


class Layout:
    """Where each feature goes in one model's inputs."""

    def __init__(self, encoder: Encoder) -> None:
        self.schema, self.coders = encoder.schema, Coders(encoder)
        self.records = {entity: RecordCoder(self.schema, entity, self.coders) for entity in self.schema.entities}
        blocks = encoder.blocks()
        self.widths = {block.side: len(block.fields) for block in blocks if not block.is_list}
        self.list_blocks = {block.fields[0].name: block.name for block in blocks if block.is_list}
        self.columns = {
            field.name: column for block in blocks if not block.is_list for column, field in enumerate(block.fields)
        }
        self.record_columns = {
            entity: _as_index([self.columns[name] for name in coder.singles]) for entity, coder in self.records.items()
        }


def _as_index(columns: list[int]) -> Any:
    """A slice where one will do, since NumPy copies into it several times faster."""
    first = columns[0] if columns else 0
    is_run = columns == list(range(first, first + len(columns)))
    return slice(first, first + len(columns)) if is_run else np.array(columns)


class Sheet:
    """`rows` are objects, or with `bare` the values of the form's one key. `positions` are theirs in the request."""

    def __init__(self, layout: Layout, form: Form, rows: Sequence[Any], positions: Sequence[int], bare: bool) -> None:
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
            rule = self._layout.coders.raw[column]
            are_integers = self._bare and rule is canonical_text and set(map(type, self._rows)) == {int}
            self._raw[column] = self._coded(column, repr if are_integers else rule)
        return self._raw[column]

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
        for column, values in zip(coder.raws, self._records[entity][1 + len(coder.lists) :], strict=True):
            if column not in self.form.inline:
                self._raw[column] = values
        return problems

    def map_values(self, name: str, context: "Sheet") -> Iterable[Any]:
        source, at = self.form.from_maps[name]
        return map(context.raw(source)[0].get, self.raw(at), repeat(self._layout.schema.features[name].default))

    def inputs(self, context: "Sheet", on_bad_map: Callable[[str], None]) -> Inputs:
        layout, count, rules = self._layout, len(self._rows), self._layout.coders.features
        ids = np.empty((count, layout.widths.get(self.form.side, 0)), np.int32)
        lists: dict[str, Sequence[bytes]] = {}
        for entity, (packed, *others) in self._records.items():
            ids[:, layout.record_columns[entity]] = np.frombuffer(b"".join(packed), np.int32).reshape(count, -1)
            lists.update(zip(layout.records[entity].lists, others, strict=False))
        done = [layout.records[entity].key for entity in self._records]
        coded = {
            name: self._coded(name, rules[name]) for name in self.form.inline if name in rules and name not in done
        }
        for name in self.form.from_maps:
            coded[name] = self._coded_from_map(name, context, on_bad_map)
        for name in coded.keys() & layout.list_blocks.keys():
            lists[name] = coded.pop(name)
        if coded:
            flat = np.fromiter(chain.from_iterable(coded.values()), np.int32, len(coded) * count)
            ids.T[[layout.columns[name] for name in coded]] = flat.reshape(-1, count)
        inputs: Inputs = {layout.list_blocks[name]: _unpacked(members) for name, members in lists.items()}
        if ids.size:
            inputs[self.form.side] = ids
        return inputs

    def _coded_from_map(self, name: str, context: "Sheet", on_bad_map: Callable[[str], None]) -> list[int]:
        """A bad value counts as missing, and harms no other candidate."""
        rule, values = self._layout.coders.features[name], iter(self.map_values(name, context))
        coded: list[int] = []
        while len(coded) < len(self._rows):
            try:
                coded.extend(map(rule, values))
            except (BadValue, TypeError):
                coded.append(rule(None))
                on_bad_map(self.form.from_maps[name][0])
        return coded


def _unpacked(lists: Sequence[bytes]) -> Rows:
    longest = max(map(len, lists))
    padded = b"".join(map(bytes.ljust, lists, repeat(longest), repeat(b"\0")))
    return np.frombuffer(padded, np.int32).reshape(len(lists), -1)
