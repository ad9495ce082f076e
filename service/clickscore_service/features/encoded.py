"""A request as embedding ids, and the helpers that turn packed ids into arrays.

A packed row or list is the `bytes` of its int32 ids. The candidates' lists stay packed until a run takes them, so one
long list pads only the rows that run with it. So do their vectors, as the `bytes` of float32s.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat

import numpy as np

from clickscore.encoding.encoder import Inputs
from clickscore.encoding.ragged import IdArray
from clickscore.encoding.vectors import stack_vectors
from clickscore.runtime.batch_limits import Lengths
from clickscore.values.chunks import Indices

PackedLists = dict[str, Sequence[bytes]]  # by list input, each row's packed list, which it shares with its record
RowIndex = slice | Indices  # picks some of a request's rows

ID_BYTES = 4  # the size of an int32


@dataclass(slots=True)
class EncodedRequest:
    """One request's model inputs, with a row for each candidate. Each dict is keyed by the name of a graph input.

    The rows are in the order of their groups, which may not be the request's. The arrays may be read-only.
    """

    context: Inputs  # (1, fields), (1, length) for each list, and (1, size) for each vector
    candidate_fields: Inputs  # the candidates' single-valued fields: (rows, fields)
    candidate_lists: PackedLists  # the candidates' lists
    list_widths: dict[str, int]  # for each list input of either side, the length of its longest list
    num_rows: int
    request_indices: Indices | None  # each row's index among the candidates; None if they made one group
    candidate_vectors: PackedLists = field(default_factory=dict)

    def candidate_inputs(self, indices: RowIndex | None = None) -> Inputs:
        """The candidate inputs of some rows, or of all, padded to the longest lists among them."""
        if indices is None:
            if not (self.candidate_lists or self.candidate_vectors):
                return self.candidate_fields
            inputs = dict(self.candidate_fields)
            for name, packed in self.candidate_lists.items():
                inputs[name] = pad_lists(packed, self.list_widths[name])
        else:
            inputs = {name: ids[indices] for name, ids in self.candidate_fields.items()}
            for name, packed in self.candidate_lists.items():
                inputs[name] = pad_lists(_take(packed, indices))
        for name, packed in self.candidate_vectors.items():
            inputs[name] = stack_vectors(packed if indices is None else _take(packed, indices))
        return inputs

    def list_lengths(self) -> Lengths:
        """The lists' lengths: one for each row of a candidate list, and a single number for a context list."""
        by_row = {
            name: np.fromiter(map(len, packed), np.int64) // ID_BYTES for name, packed in self.candidate_lists.items()
        }
        return {**self.list_widths, **by_row}


def _take(packed: Sequence[bytes], indices: RowIndex) -> Sequence[bytes]:
    return packed[indices] if isinstance(indices, slice) else list(map(packed.__getitem__, indices.tolist()))


def concat_lists(parts: Sequence[PackedLists]) -> PackedLists:
    """Concatenate the rows of several groups or requests. The packed lists themselves are not copied."""
    if len(parts) == 1:
        return parts[0]
    return {name: list(chain.from_iterable(part[name] for part in parts)) for name in parts[0]}


def bytes_held(columns: Iterable[Sequence[bytes]]) -> int:
    """The size of columns of packed lists. Equal lists count once, since rows with the same record share its lists."""
    return sum(map(len, set(chain.from_iterable(columns))))


def max_list_length(lists: Sequence[bytes]) -> int:
    """The number of ids in the longest of some packed lists."""
    return max(map(len, lists)) // ID_BYTES


def pad_lists(lists: Sequence[bytes], width: int = 0) -> IdArray:
    """Pad packed lists with id 0 into a read-only (lists, width) array. Giving `width` saves finding the longest."""
    return stack_packed(
        list(map(bytes.ljust, lists, repeat(ID_BYTES * (width or max_list_length(lists))), repeat(b"\0")))
    )


def stack_packed(packed: Sequence[bytes]) -> IdArray:
    """Stack packed rows of one length into a read-only (rows, length) array, which is a view of their joined bytes."""
    return np.ndarray((len(packed), len(packed[0]) // ID_BYTES), np.int32, b"".join(packed))
