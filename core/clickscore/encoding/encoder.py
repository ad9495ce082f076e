"""The encoder: all of a model's fields, laid out as the inputs of its graphs."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from clickscore.cpus import parallel_map
from clickscore.encoding.fields import CategoryField, Field, ListField, NumberField, TimestampField, VectorField
from clickscore.encoding.parsing import ParsedColumn, parse_features
from clickscore.encoding.ragged import PADDING, IdArray, Ragged, pad_lists
from clickscore.encoding.vectors import Scaling, Vectors, stack_vectors
from clickscore.schema import SIDES, Schema, Side
from clickscore.values.chunks import Chunk, Indices
from clickscore.values.grammar import Grammar
from clickscore.values.hashing import Hashes

# A batch, by graph input: ids as (num_rows, fields) or (num_rows, longest list), and floats as (num_rows, size).
Inputs = dict[str, NDArray[Any]]
Column = IdArray | Ragged | Vectors
Columns = Mapping[str, Column]  # any number of rows, by graph input, with lists unpadded and vectors unrepeated
SERVED_SIDES: tuple[Side, ...] = ("context", "candidate")

_FIELDS_FILE = "encoder.json"  # each number's edges, each vector's scaling, and each vocabulary's size
_VOCABULARY_FILE = "vocabulary.npy"  # all vocabularies' hashes, end to end
_NO_HASHES = np.empty(0, np.uint64)


@dataclass(frozen=True)
class InputSpec:
    """One input of a model's graphs: a matrix with a row for each example.

    Of kind `fields`, it has a column for each of a side's single-valued fields. Of kind `list`, it holds the members of
    one field, padded to the longest in the batch. Of kind `vector`, it holds one field's floats in place of ids.
    """

    name: str
    side: Side
    kind: Literal["fields", "list", "vector"]
    fields: tuple[Field, ...]
    dtype: type[np.generic] = np.int32

    @property
    def is_list(self) -> bool:
        return self.kind == "list"

    @property
    def fixed_width(self) -> int:
        """The number of columns, unless the input is a list."""
        return (self.kind == "vector" and self.fields[0].feature.size) or len(self.fields)

    def columns(self) -> Iterator[tuple[Field, slice]]:
        """Each field, with the input's columns that hold it."""
        for index, field in enumerate(self.fields):
            yield field, slice(None) if self.is_list else slice(index, index + 1)


class Encoder:
    """Turns a model's raw feature values into embedding ids, grouped by graph input.

    All fields share one embedding table of `num_embeddings` ids, in which each has a range. `vocabularies` has the
    sorted hashes of each category or list that shares no other's, `edges` has each number's bucket edges, and
    `scalings` each vector's scaling. The constructor chooses the `Field` class for each feature type.
    """

    def __init__(
        self,
        schema: Schema,
        vocabularies: Mapping[str, Hashes],
        edges: Mapping[str, Sequence[float]],
        scalings: Mapping[str, Scaling] | None = None,
    ) -> None:
        self.schema, self.grammar = schema, Grammar.of(schema)
        self.fields: dict[str, Field] = {}
        self.num_embeddings = PADDING + 1
        for name, feature in schema.features.items():
            if feature.type == "number":
                field: Field = NumberField(name, feature, self.num_embeddings, edges[name])
            elif feature.type == "timestamp":
                field = TimestampField(name, feature, self.num_embeddings)
            elif feature.type == "vector":
                field = VectorField(name, feature, self.num_embeddings, (scalings or {})[name])
            else:
                field_type = ListField if feature.type == "list" else CategoryField
                hashes = _NO_HASHES if feature.shares else vocabularies[name]
                field = field_type(name, feature, self.num_embeddings, hashes, self.grammar)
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
        self._input_specs = [spec for side in SIDES for spec in self._specs_for_side(side)]
        self._vector_specs = [
            (InputSpec(f"{spec.side}_vector_{index}", spec.side, "vector", (vector,), np.float32), vector)
            for spec in self._input_specs
            for index, vector in enumerate(field for field in spec.fields if isinstance(field, VectorField))
        ]

    def _specs_for_side(self, side: Side) -> list[InputSpec]:
        """Lay out one side's inputs: one for all its single-valued fields, and one for each other field."""
        fields = [self.fields[name] for name in self.schema.on(side)]
        single = tuple(field for field in fields if field.feature.is_single)
        lists = [field for field in fields if not field.feature.is_single]
        list_specs = [InputSpec(f"{side}_list_{index}", side, "list", (field,)) for index, field in enumerate(lists)]
        return [InputSpec(side, side, "fields", single), *list_specs] if single else list_specs

    def input_specs(self, sides: Iterable[Side] = SERVED_SIDES) -> list[InputSpec]:
        """List the graph inputs that hold the ids of these sides: by default, those that a request has."""
        return [spec for spec in self._input_specs if spec.side in sides]

    def vector_specs(self, sides: Iterable[Side] = SERVED_SIDES) -> list[tuple[InputSpec, VectorField]]:
        """List the graph inputs that hold the floats of these sides' vectors, each with its field."""
        return [(spec, field) for spec, field in self._vector_specs if spec.side in sides]

    def graph_specs(self, sides: Iterable[Side] = SERVED_SIDES) -> list[InputSpec]:
        """List all graph inputs of these sides: the ids, and then the floats."""
        return [*self.input_specs(sides), *(spec for spec, _ in self.vector_specs(sides))]

    def locate(self, name: str) -> tuple[InputSpec, int]:
        """Find the input that holds a feature's ids, and the feature's index among that input's fields."""
        field = self.fields[name]
        return next((spec, spec.fields.index(field)) for spec in self._input_specs if field in spec.fields)

    def largest_category(self, side: Side) -> str | None:
        """Name a side's category with the largest vocabulary.

        On the candidate's side, it is the nearest to an ad id.
        """
        names = [name for name, feature in self.schema.on(side).items() if feature.type == "category"]
        return max(names, key=lambda name: len(self.vocabularies[name].hashes), default=None)

    def encode_chunk(self, chunk: Chunk) -> Inputs:
        """Encode a chunk as one padded batch, which suits few rows or short lists."""
        return take_batch(self.encode_columns(chunk), slice(None))

    def encode_columns(self, chunk: Chunk) -> Columns:
        """Encode a chunk's context and candidate features, leaving lists unpadded."""
        return self.encode_parsed(parse_features(chunk, self.schema, [*self.schema.context, *self.schema.candidate]))

    def encode_parsed(
        self, parsed_columns: Mapping[str, ParsedColumn], sides: Iterable[Side] = SERVED_SIDES
    ) -> Columns:
        """Encode columns that `parse_features` has parsed, leaving lists unpadded."""
        encoded: dict[str, Column] = {}
        for spec in self.input_specs(sides):
            columns = parallel_map(lambda field: field.encode_column(parsed_columns[field.name]), spec.fields)
            # Stacked and then transposed: writing a column at a time would stride through all of memory each time.
            encoded[spec.name] = (
                columns[0] if spec.is_list else np.stack([column[:][:, 0] for column in columns]).T.copy()
            )
        for spec, vector in self.vector_specs(sides):
            encoded[spec.name] = vector.column_floats(parsed_columns[vector.name])
        return encoded

    def encode_rows(self, rows: Sequence[Mapping[str, object]], side: Side) -> Inputs:
        """Encode one side of some rows as a padded batch, value by value, as the service does."""
        inputs: Inputs = {}
        for spec, vector in self.vector_specs([side]):
            inputs[spec.name] = stack_vectors([vector.packed_floats(row[vector.name]) for row in rows])
        for spec in self.input_specs([side]):
            encoded = [[id_ for field in spec.fields for id_ in field.encode(row[field.name])] for row in rows]
            inputs[spec.name] = pad_lists(
                np.fromiter(chain.from_iterable(encoded), np.int32), np.fromiter(map(len, encoded), np.int64)
            )
        return inputs

    def save(self, folder: Path) -> None:
        """Write the bucket edges, the scalings and the vocabularies. The schema is stored in the manifest."""
        edges = {name: {"edges": field.edges} for name, field in self.fields.items() if isinstance(field, NumberField)}
        scalings = {field.name: {"scaling": np.array(field.scaling).tolist()} for _, field in self._vector_specs}
        sizes = {name: {"values": len(field.hashes)} for name, field in self.vocabularies.items()}
        hashes = [_NO_HASHES, *(field.hashes for field in self.vocabularies.values())]
        (folder / _FIELDS_FILE).write_text(json.dumps(edges | scalings | sizes))
        np.save(folder / _VOCABULARY_FILE, np.concatenate(hashes))

    @classmethod
    def load(cls, schema: Schema, folder: Path) -> Self:
        """Read what `save` wrote. The vocabularies are memory-mapped."""
        hashes = np.asarray(np.load(folder / _VOCABULARY_FILE, mmap_mode="r"))
        vocabularies, edges, scalings, start = {}, {}, {}, 0
        for name, field in json.loads((folder / _FIELDS_FILE).read_bytes()).items():
            if "edges" in field:
                edges[name] = field["edges"]
            elif "scaling" in field:
                scalings[name] = Scaling(*np.array(field["scaling"]))
            else:
                vocabularies[name] = hashes[start : start + field["values"]]
                start += field["values"]
        return cls(schema, vocabularies, edges, scalings)


def take_batch(columns: Columns, indices: Indices | slice) -> Inputs:
    """Select some rows as a batch, with lists padded to the longest among them."""
    return {name: column[indices] for name, column in columns.items()}


def holds_ids(batch_input: NDArray[Any]) -> bool:
    """Whether one input of a batch holds ids, and not a vector's floats."""
    return batch_input.dtype != np.float32


def concat_batches(batches: Sequence[Inputs]) -> Inputs:
    """Concatenate batches. Lists are padded to the longest."""
    if len(batches) == 1:
        return batches[0]
    inputs = {}
    for name in batches[0]:
        arrays = [batch[name] for batch in batches]
        widths = {ids.shape[1] for ids in arrays}
        if len(widths) > 1:
            arrays = [np.pad(ids, [(0, 0), (0, max(widths) - ids.shape[1])]) for ids in arrays]
        inputs[name] = np.concatenate(arrays)
    return inputs
