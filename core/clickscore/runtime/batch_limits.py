"""How many rows one run of a graph may take, given how long their lists are.

A run pads each list to its longest row, and a cross of lists holds every combination of their members. So a run's
memory and time follow its *cells*: the 4-byte values that the graph works out for the lists, padding included.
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

# In one run. More spreads a run's fixed cost thinner; fewer takes less memory, and keeps other requests waiting less.
CPU_CELLS, GPU_CELLS = 2**21, 2**26
# In one cross of one row, which cannot be split. More serves longer lists, at 24 bytes for each combination.
MAX_COMBINATIONS = 2**23

_CELLS_BESIDE_EMBEDDING = 4  # for a member: its id as int32 and as int64, and its first-order weight
_CELLS_PER_COMBINATION = 6  # its product, and its row of the table, as int64; and its weight


class BatchLimits:
    """One model's limit on a run. `model` is the manifest's model settings. Safe to call from several threads.

    With `slate`, a run takes one row of context, so what depends on the context alone is not counted for each row.
    """

    def __init__(self, encoder: Encoder, model: Mapping[str, Any], most_cells: int) -> None:
        blocks = {field.name: block for block in encoder.input_specs() for field in block.fields}
        lists = {name: block for name, block in blocks.items() if block.is_list}
        self.most_cells = most_cells
        self.max_lengths = {block.name: _max_length(block.fields[0].feature) for block in lists.values()}
        self._features = {block.name: name for name, block in lists.items()}
        # The list inputs whose lengths multiply, and whether only the context is involved -> cells for each product.
        terms: Counter[tuple[tuple[str, ...], bool]] = Counter()
        for block in lists.values():
            terms[_term([block])] += _embedding_width(model, len(blocks)) + _CELLS_BESIDE_EMBEDDING
        for cross in _crosses(model, list(blocks)) if lists else ():
            terms[_term([blocks[name] for name in cross])] += _CELLS_PER_COMBINATION
        self._terms = [(names, of_context, cells) for (names, of_context), cells in terms.items() if names]
        self._large_crosses = [
            names for names, _, _ in self._terms if prod(map(self.max_lengths.__getitem__, names)) > MAX_COMBINATIONS
        ]

    def cells(self, lengths: Lengths, slate: bool = False) -> tuple[Any, Any]:
        """The cells that a run takes once, and those for a row: an array if some lengths are."""
        once = per_row = 0
        for names, of_context, weight in self._terms:
            cells: Any = weight
            for name in names:
                cells = cells * lengths[name]
            if slate and of_context:
                once = once + cells
            else:
                per_row = per_row + cells
        return once, per_row

    def widths(self, longest: int) -> dict[str, int]:
        """Each list input's width when all are padded to `longest`, as far as they can be that long."""
        return {name: min(longest, most) for name, most in self.max_lengths.items()}

    def rows_that_fit(self, widths: Mapping[str, int], slate: bool = False) -> int:
        """How many rows of these widths are within the limit. At 0, a row needs a run of its own."""
        return int(self.most_cells // max(1, self.cells(widths, slate)[1]))

    def check(self, lengths: Lengths) -> None:
        """Refuse a row that is too large even for a run of its own."""
        for names in self._large_crosses:
            if (most := np.max(prod(lengths[name] for name in names), initial=0)) > MAX_COMBINATIONS:
                crossed = " x ".join(f"'{self._features[name]}'" for name in names)
                raise TooLarge(
                    f"the cross {crossed} has {most:,} combinations in one row, over the limit of "
                    f"{MAX_COMBINATIONS:,}; shorten these lists, or give the features a max_length"
                )

    def groups(self, lengths: Lengths, rows: int, most_rows: int, slate: bool = False) -> Iterator[Indices]:
        """The row indices of each run: every row once, and rows with lists of like lengths together.

        A group has up to `most_rows` rows. Padded to its own longest lists it is within the limit, or is one row.
        """
        self.check(lengths)
        if self.rows_that_fit(_longest(lengths), slate) >= min(rows, most_rows):
            yield from (np.arange(start, min(start + most_rows, rows)) for start in range(0, rows, most_rows))
            return
        columns = {name: np.broadcast_to(own, rows).astype(np.int64) for name, own in lengths.items()}
        order, start = np.lexsort([np.frexp(own)[1] for own in columns.values()]), 0  # by powers of two
        while start < rows:
            window = order[start : start + most_rows]
            widths = {name: np.maximum.accumulate(own[window]) for name, own in columns.items()}
            cells = self.cells(widths, slate)[1] * np.arange(1, len(window) + 1)  # of each prefix of the window
            size = max(1, int(np.count_nonzero(cells <= self.most_cells)))
            yield window[:size]
            start += size

    def split(self, inputs: Inputs, most_rows: int) -> Iterator[tuple[Indices, Inputs]]:
        """Padded inputs by `groups`: each group's row indices, and its inputs without the padding that it can spare."""
        lengths = {name: np.count_nonzero(inputs[name] != PADDING, axis=1) for name in self.max_lengths}
        for rows in self.groups(lengths, len(next(iter(inputs.values()))), most_rows):
            widths = _longest({name: own[rows] for name, own in lengths.items()})
            yield rows, {name: ids[rows, : widths.get(name)] for name, ids in inputs.items()}


def _longest(lengths: Lengths) -> dict[str, int]:
    return {name: int(np.max(own, initial=1)) for name, own in lengths.items()}


def _max_length(feature: Feature) -> int:
    return 2 if feature.type == "timestamp" else feature.max_length or MAX_LIST_LENGTH


def _term(blocks: Sequence[InputSpec]) -> tuple[tuple[str, ...], bool]:
    names = sorted(block.name for block in blocks if block.is_list)
    return tuple(names), all(block.side == "context" for block in blocks)


def _embedding_width(model: Mapping[str, Any], fields: int) -> int:
    """FFM has a vector for each field, and FGCNN up to two tables."""
    return int(model.get("dim", 0)) * {"ffm": fields, "fgcnn": 2}.get(model.get("type", ""), 1)


def _crosses(model: Mapping[str, Any], features: list[str]) -> list[Sequence[str]]:
    if model.get("type") == "poly2":
        return list(combinations(features, 2))
    return list(model.get("classifier", model).get("crosses", ()))
