"""All of a model's fields, laid out as the inputs of its graphs."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Literal, Self

import numpy as np

from clickscore.cpus import parallel_map
from clickscore.encoding.fields import CategoryField, Field, ListField, NumberField, TimestampField
from clickscore.encoding.parsing import ParsedColumn, parse_features
from clickscore.encoding.ragged import PADDING, IdArray, Ragged, padded
from clickscore.schema import SIDES, Schema, Side
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.grammar import Grammar
from clickscore.values.hashing import Hashes

Inputs = dict[str, IdArray]  # a batch, by graph input
Columns = Mapping[str, IdArray | Ragged]  # any number of rows, by graph input
SERVED_SIDES: tuple[Side, ...] = ("context", "candidate")

_FIELDS_FILE, _VOCABULARY_FILE = "encoder.json", "vocabulary.npy"
_NO_HASHES = np.empty(0, np.uint64)


@dataclass(frozen=True)
class InputSpec:
    """One input of a model's graphs: a matrix with a row for each example.

    Of kind `fields`, it has a column for each of a side's single-valued fields. Of kind `list`, it holds the members of
    one field, padded to the longest in the batch.
    """

    name: str
    side: Side
    kind: Literal["fields", "list"]
    fields: tuple[Field, ...]
    dtype: type[np.generic] = np.int32

    @property
    def is_list(self) -> bool:
        return self.kind == "list"

    def columns(self) -> Iterator[tuple[Field, slice]]:
        """Each field, with the input's columns that hold it."""
        for index, field in enumerate(self.fields):
            yield field, slice(None) if self.is_list else slice(index, index + 1)


class Encoder:
    def __init__(
        self, schema: Schema, vocabularies: Mapping[str, Hashes], edges: Mapping[str, Sequence[float]]
    ) -> None:
        self.schema, self.grammar = schema, Grammar.of(schema)
        self.fields: dict[str, Field] = {}
        self.num_embeddings = PADDING + 1
        for name, feature in schema.features.items():
            if feature.type == "number":
                field: Field = NumberField(name, feature, self.num_embeddings, edges[name])
            elif feature.type == "timestamp":
                field = TimestampField(name, feature, self.num_embeddings)
            else:
                kind = ListField if feature.type == "list" else CategoryField
                hashes = _NO_HASHES if feature.shares else vocabularies[name]
                field = kind(name, feature, self.num_embeddings, hashes, self.grammar)
            self.fields[name] = field
            self.num_embeddings = field.end
        self.vocabularies = {
            name: field
            for name, field in self.fields.items()
            if isinstance(field, CategoryField) and not field.feature.shares
        }
        for field in self.fields.values():
            if isinstance(field, CategoryField) and field.feature.shares:
                field.share(self.vocabularies[field.feature.shares])
        self._input_specs = [block for side in SIDES for block in self._lay_out(side)]

    def _lay_out(self, side: Side) -> list[InputSpec]:
        fields = [self.fields[name] for name in self.schema.on(side)]
        single = tuple(field for field in fields if field.feature.is_single)
        lists = [field for field in fields if not field.feature.is_single]
        blocks = [InputSpec(f"{side}_list_{number}", side, "list", (field,)) for number, field in enumerate(lists)]
        return [InputSpec(side, side, "fields", single), *blocks] if single else blocks

    def input_specs(self, sides: Iterable[Side] = SERVED_SIDES) -> list[InputSpec]:
        return [block for block in self._input_specs if block.side in sides]

    def most_varied(self, side: Side) -> str | None:
        """The category with the most values: on the candidate's side, the nearest to naming the ad."""
        names = [name for name, feature in self.schema.on(side).items() if feature.type == "category"]
        return max(names, key=lambda name: len(self.vocabularies[name].hashes), default=None)

    def encode_chunk(self, chunk: Chunk) -> Inputs:
        """As one padded batch, which suits few rows or short lists."""
        return take_batch(self.encode_columns(chunk), slice(None))

    def encode_columns(self, chunk: Chunk) -> Columns:
        return self.encode_parsed(parse_features(chunk, self.schema, [*self.schema.context, *self.schema.candidate]))

    def encode_parsed(self, readings: Mapping[str, ParsedColumn], sides: Iterable[Side] = SERVED_SIDES) -> Columns:
        encoded: dict[str, IdArray | Ragged] = {}
        for block in self.input_specs(sides):
            columns = parallel_map(lambda field: field.encode_column(readings[field.name]), block.fields)
            # Stacked as rows and then turned: writing a column at a time would stride through all of memory each time.
            encoded[block.name] = (
                columns[0] if block.is_list else np.stack([each[:][:, 0] for each in columns]).T.copy()
            )
        return encoded

    def encode_rows(self, rows: Sequence[Mapping[str, object]], side: Side) -> Inputs:
        """Encode value by value, as the service does."""
        inputs = {}
        for block in self.input_specs([side]):
            encoded = [[each for field in block.fields for each in field.encode(row[field.name])] for row in rows]
            inputs[block.name] = padded(
                np.fromiter(chain.from_iterable(encoded), np.int32), np.fromiter(map(len, encoded), np.int64)
            )
        return inputs

    def save(self, folder: Path) -> None:
        edges = {name: {"edges": field.edges} for name, field in self.fields.items() if isinstance(field, NumberField)}
        described = edges | {name: {"values": len(field.hashes)} for name, field in self.vocabularies.items()}
        hashes = [_NO_HASHES, *(field.hashes for field in self.vocabularies.values())]
        (folder / _FIELDS_FILE).write_text(json.dumps(described))
        np.save(folder / _VOCABULARY_FILE, np.concatenate(hashes))

    @classmethod
    def load(cls, schema: Schema, folder: Path) -> Self:
        hashes = np.asarray(np.load(folder / _VOCABULARY_FILE, mmap_mode="r"))
        vocabularies, edges, start = {}, {}, 0
        for name, field in json.loads((folder / _FIELDS_FILE).read_bytes()).items():
            if "edges" in field:
                edges[name] = field["edges"]
            else:
                vocabularies[name] = hashes[start : start + field["values"]]
                start += field["values"]
        return cls(schema, vocabularies, edges)


def take_batch(columns: Columns, rows: Indices | slice) -> Inputs:
    return {name: column[rows] for name, column in columns.items()}


def concat_batches(batches: Sequence[Inputs]) -> Inputs:
    """Several batches as one. Lists are padded to the longest."""
    if len(batches) == 1:
        return batches[0]
    inputs = {}
    for name in batches[0]:
        blocks = [batch[name] for batch in batches]
        widths = {block.shape[1] for block in blocks}
        if len(widths) > 1:
            blocks = [np.pad(block, [(0, 0), (0, max(widths) - block.shape[1])]) for block in blocks]
        inputs[name] = np.concatenate(blocks)
    return inputs
