"""Encoded lists, kept end to end so that one long list costs only its own length. Only a batch is padded."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from clickscore.values.chunks import Indices

IdArray = NDArray[np.int32]
PADDING = 0


@dataclass(frozen=True)
class Ragged:
    """A list for each row. Rows with the same list may share its members."""

    members: IdArray
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, members: IdArray, lengths: NDArray[np.int64], codes: Indices) -> "Ragged":
        """From the distinct lists' members and lengths, and each row's index into those lists."""
        return cls(members, (lengths.cumsum() - lengths)[codes], lengths[codes])

    def __getitem__(self, rows: Indices | slice) -> IdArray:
        """(rows, their longest list), padded."""
        starts, lengths = self.starts[rows], self.lengths[rows]
        places = np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)
        return padded(self.members[places], lengths)

    def uses(self) -> NDArray[np.int64]:
        """How many rows hold each of `members`."""
        size = len(self.members) + 1
        changes = np.bincount(self.starts, minlength=size) - np.bincount(self.starts + self.lengths, minlength=size)
        return changes.cumsum()[:-1]


def renumbered(column: IdArray | Ragged, rows: IdArray) -> IdArray | Ragged:
    """With each table row replaced by its entry in `rows`."""
    return replace(column, members=rows[column.members]) if isinstance(column, Ragged) else rows[column]


def padded(members: IdArray, lengths: NDArray[np.int64]) -> IdArray:
    """Lists that lie end to end, as one row each."""
    block = np.full((len(lengths), lengths.max(initial=1)), PADDING, np.int32)
    block[np.arange(block.shape[1]) < lengths[:, None]] = members
    return block
