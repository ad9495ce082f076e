"""Lists of ids, kept end to end so that one long list costs only its own length. Only a batch is padded."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from clickscore.values.chunks import Indices

IdArray = NDArray[np.int32]
PADDING = 0  # the id that fills out a short list


@dataclass(frozen=True)
class Ragged:
    """A list of ids for each row, as a span of `members`. Rows with the same list may share a span."""

    members: IdArray
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, members: IdArray, lengths: NDArray[np.int64], codes: Indices) -> "Ragged":
        """Build one from the distinct lists' members and lengths, and each row's index into those lists."""
        return cls(members, (lengths.cumsum() - lengths)[codes], lengths[codes])

    def __getitem__(self, indices: Indices | slice) -> IdArray:
        """Return some rows as a padded matrix: (num_rows, the length of their longest list)."""
        starts, lengths = self.starts[indices], self.lengths[indices]
        member_indices = np.arange(lengths.sum()) + (starts - lengths.cumsum() + lengths).repeat(lengths)
        return pad_lists(self.members[member_indices], lengths)

    def member_counts(self) -> NDArray[np.int64]:
        """Count, for each entry of `members`, the rows whose span includes it."""
        size = len(self.members) + 1
        changes = np.bincount(self.starts, minlength=size) - np.bincount(self.starts + self.lengths, minlength=size)
        return changes.cumsum()[:-1]


def remap_ids(column: IdArray | Ragged, new_ids: IdArray) -> IdArray | Ragged:
    """Replace each id in a column by its entry in `new_ids`."""
    return replace(column, members=new_ids[column.members]) if isinstance(column, Ragged) else new_ids[column]


def pad_lists(members: IdArray, lengths: NDArray[np.int64]) -> IdArray:
    """Turn lists that lie end to end into a matrix with a row for each, padded on the right."""
    matrix = np.full((len(lengths), lengths.max(initial=1)), PADDING, np.int32)
    matrix[np.arange(matrix.shape[1]) < lengths[:, None]] = members
    return matrix
