"""How many rows one run of a graph may take, given how long their lists are.

A run pads each list to its longest row, attention matches each member with each row, and a cross of lists holds every
combination of their members. So a run's memory and time follow its *cells*: the 4-byte values that the graph works out
for the lists, padding included.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from clickscore.encoding.encoder import Encoder, Inputs, InputSpec
from clickscore.encoding.ragged import PADDING
from clickscore.errors import TooLarge
from clickscore.schema import MAX_LIST_LENGTH, Feature
from clickscore.values.chunks import Indices

Lengths = Mapping[str, int | NDArray[np.int64]]  # by list input: each row's length, or one length for all rows

# Cells in one run. More spread a run's fixed cost; fewer take less memory, and keep other requests waiting less.
CPU_CELLS, GPU_CELLS = 2**21, 2**26
# In one cross of one row, which cannot be split. More serves longer lists, at 24 bytes for each combination.
MAX_COMBINATIONS = 2**23

_CELLS_BESIDE_EMBEDDING = 4  # for a member: its id as int32 and as int64, and its first-order weight
_CELLS_PER_COMBINATION = 6  # its product, and its id, as int64; and its weight
_CELLS_PER_ATTENDED_ID = 12  # a member's column once its list is reversed, as int64; its ids; and its masks
_CELLS_PER_MATCH = 6  # of a member with a query: its similarity, its score before and after masking, and its weight


class BatchLimits:
    """One model's limit on the size of a run, in cells. Safe to call from several threads.

    `model` is the manifest's model settings. Where a method takes `slate`, that means a run with one row of context, so
    what depends on the context alone is not counted for each row. Each of `num_outputs` has crosses of its own.
    """

    def __init__(self, encoder: Encoder, model: Mapping[str, Any], max_cells: int, num_outputs: int = 1) -> None:
        specs = {field.name: spec for spec in encoder.input_specs() for field in spec.fields}
        lists = {name: spec for name, spec in specs.items() if spec.is_list}
        self.max_cells = max_cells
        self.max_lengths = {spec.name: _max_length(spec.fields[0].feature) for spec in lists.values()}
        self._features = {spec.name: name for name, spec in lists.items()}
        # The list inputs whose lengths multiply, and whether only the context is involved -> cells for each product.
        terms: Counter[tuple[tuple[str, ...], bool]] = Counter()
        attention = encoder.schema.attention.values()
        width = _embedding_width(model, len(specs) + len(attention))
        for spec in lists.values():
            terms[_term_key([spec])] += width + _CELLS_BESIDE_EMBEDDING
        for field in attention if width else ():
            # Parallel lists are padded to the longest of them, which the sum of their lengths bounds.
            attended = [lists[name] for name in field.over]
            is_context_only = all(spec.side == "context" for spec in attended)
            for spec in attended:
                terms[(spec.name,), is_context_only] += len(attended) * (3 * width + _CELLS_PER_ATTENDED_ID)
                terms[(spec.name,), False] += len(attended) * _CELLS_PER_MATCH
        for cross in _crosses(model, list(specs)) if lists else ():
            terms[_term_key([specs[name] for name in cross])] += num_outputs * _CELLS_PER_COMBINATION
        self._terms = [(names, is_context_only, cells) for (names, is_context_only), cells in terms.items() if names]
        self._large_crosses = [
            names for names, _, _ in self._terms if prod(map(self.max_lengths.__getitem__, names)) > MAX_COMBINATIONS
        ]

    def cells(self, lengths: Lengths, slate: bool = False) -> tuple[Any, Any]:
        """Return the cells that a run takes once, and those for each row. Lengths that are arrays give arrays."""
        once = per_row = 0
        for names, is_context_only, weight in self._terms:
            cells: Any = weight
            for name in names:
                cells = cells * lengths[name]
            if slate and is_context_only:
                once = once + cells
            else:
                per_row = per_row + cells
        return once, per_row

    def widths(self, longest: int) -> dict[str, int]:
        """Return each list input's width when all are padded to `longest`, or to their own maximum if that is less."""
        return {name: min(longest, max_length) for name, max_length in self.max_lengths.items()}

    def rows_that_fit(self, widths: Mapping[str, int], slate: bool = False) -> int:
        """Return how many rows of these widths are within the limit. At 0, a row needs a run of its own."""
        return int(self.max_cells // max(1, self.cells(widths, slate)[1]))

    def check(self, lengths: Lengths) -> None:
        """Raise TooLarge for a row that is too large even for a run of its own."""
        for names in self._large_crosses:
            largest = np.max(prod(lengths[name] for name in names), initial=0)
            if largest > MAX_COMBINATIONS:
                crossed = " x ".join(f"'{self._features[name]}'" for name in names)
                raise TooLarge(
                    f"the cross {crossed} has {largest:,} combinations in one row, over the limit of "
                    f"{MAX_COMBINATIONS:,}; shorten these lists, or give the features a max_length"
                )

    def groups(self, lengths: Lengths, num_rows: int, max_rows: int, slate: bool = False) -> Iterator[Indices]:
        """Yield the row indices of each run: every row once, and rows with lists of similar lengths together.

        A group has up to `max_rows` rows. Padded to its own longest lists it is within the limit, or is one row.
        """
        self.check(lengths)
        if self.rows_that_fit(_longest(lengths), slate) >= min(num_rows, max_rows):
            yield from (np.arange(start, min(start + max_rows, num_rows)) for start in range(0, num_rows, max_rows))
            return
        columns = {
            name: np.broadcast_to(list_lengths, num_rows).astype(np.int64) for name, list_lengths in lengths.items()
        }
        order = np.lexsort([np.frexp(column)[1] for column in columns.values()])  # by length, in powers of two
        start = 0
        while start < num_rows:
            window = order[start : start + max_rows]
            widths = {name: np.maximum.accumulate(list_lengths[window]) for name, list_lengths in columns.items()}
            cells = self.cells(widths, slate)[1] * np.arange(1, len(window) + 1)  # of each prefix of the window
            size = max(1, int(np.count_nonzero(cells <= self.max_cells)))
            yield window[:size]
            start += size

    def split(self, inputs: Inputs, max_rows: int) -> Iterator[tuple[Indices, Inputs]]:
        """Split a padded batch by `groups`. Yields each group's row indices, and its inputs without spare padding."""
        lengths = {name: np.count_nonzero(inputs[name] != PADDING, axis=1) for name in self.max_lengths}
        for indices in self.groups(lengths, len(next(iter(inputs.values()))), max_rows):
            widths = _longest({name: list_lengths[indices] for name, list_lengths in lengths.items()})
            yield indices, {name: ids[indices, : widths.get(name)] for name, ids in inputs.items()}


def _longest(lengths: Lengths) -> dict[str, int]:
    return {name: int(np.max(list_lengths, initial=1)) for name, list_lengths in lengths.items()}


def _max_length(feature: Feature) -> int:
    """Return the most ids that one value of a feature can have."""
    return 2 if feature.type == "timestamp" else feature.max_length or MAX_LIST_LENGTH


def _term_key(specs: Sequence[InputSpec]) -> tuple[tuple[str, ...], bool]:
    """Return the list inputs among `specs`, whose lengths multiply, and whether all of `specs` are the context's."""
    names = sorted(spec.name for spec in specs if spec.is_list)
    return tuple(names), all(spec.side == "context" for spec in specs)


def _embedding_width(model: Mapping[str, Any], num_fields: int) -> int:
    """Return the floats that are looked up for one id. FFM has a vector for each field, and FGCNN up to two tables."""
    return int(model.get("dim", 0)) * {"ffm": num_fields, "fgcnn": 2}.get(model.get("type", ""), 1)


def _crosses(model: Mapping[str, Any], features: list[str]) -> list[Sequence[str]]:
    """List the model's feature crosses. Poly2 crosses every pair."""
    if model.get("type") == "poly2":
        return list(combinations(features, 2))
    return list(model.get("classifier", model).get("crosses", ()))
