"""A request as table rows. Its candidates' lists are padded only when a run takes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat

import numpy as np

from clickscore.encoding.encoder import Inputs
from clickscore.encoding.ragged import IdArray
from clickscore.runtime.batch_limits import Lengths
from clickscore.values.chunks import Indices

PackedLists = dict[str, Sequence[bytes]]  # by list input, each row's members as packed int32, shared with its record
RowIndex = slice | Indices

ID_BYTES = 4


@dataclass(slots=True)
class EncodedRequest:
    context: Inputs
    singles: Inputs  # the candidates' single-valued fields
    lists: PackedLists  # the candidates' lists
    widths: dict[str, int]  # by list input of either side, its longest row
    rows: int
    positions: Indices | None  # of each row in the request, unless they are in order

    def candidates(self, rows: RowIndex | None = None) -> Inputs:
        """The candidate inputs of some rows, or of all, padded to the longest lists among them."""
        if rows is None:
            if not self.lists:
                return self.singles
            return self.singles | {name: pad(own, self.widths[name]) for name, own in self.lists.items()}
        inputs = {name: block[rows] for name, block in self.singles.items()}
        for name, own in self.lists.items():
            inputs[name] = pad(own[rows] if isinstance(rows, slice) else list(map(own.__getitem__, rows.tolist())))
        return inputs

    def lengths(self) -> Lengths:
        own = {name: np.fromiter(map(len, lists), np.int64) // ID_BYTES for name, lists in self.lists.items()}
        return {**self.widths, **own}


def joined(parts: Sequence[PackedLists]) -> PackedLists:
    """Several batches' lists, end to end."""
    if len(parts) == 1:
        return parts[0]
    return {name: list(chain.from_iterable(part[name] for part in parts)) for name in parts[0]}


def bytes_held(columns: Iterable[Sequence[bytes]]) -> int:
    """The size of packed lists. Rows that have the same record share its lists."""
    return sum(map(len, set(chain.from_iterable(columns))))


def width_of(lists: Sequence[bytes]) -> int:
    return max(map(len, lists)) // ID_BYTES


def pad(lists: Sequence[bytes], width: int = 0) -> IdArray:
    """Packed lists as one row each. `width` spares finding the longest."""
    return stack(list(map(bytes.ljust, lists, repeat(ID_BYTES * (width or width_of(lists))), repeat(b"\0"))))


def stack(packed: Sequence[bytes]) -> IdArray:
    """Packed rows of one length as a block."""
    return np.ndarray((len(packed), len(packed[0]) // ID_BYTES), np.int32, b"".join(packed))
