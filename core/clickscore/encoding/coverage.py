"""The shares of each feature's values that are missing, and that training never saw."""

import numpy as np

from clickscore.encoding.encoder import Encoder, Inputs
from clickscore.encoding.ragged import PADDING

SCAN_ROWS = 4096  # a batch for `add`: with lists of 1,000 it takes 16 MB, and fewer rows mean more calls


class CoverageCounter:
    def __init__(self, encoder: Encoder) -> None:
        self._blocks = encoder.input_specs()
        self._counts = {block.name: np.zeros((3, len(block.fields)), np.int64) for block in self._blocks}

    def add(self, inputs: Inputs) -> None:
        for block in self._blocks:
            ids = inputs[block.name].reshape(-1, len(block.fields))
            missing, unseen = np.array([(field.missing, field.unseen) for field in block.fields], np.int32).T
            self._counts[block.name] += [found.sum(axis=0) for found in (ids != PADDING, ids == missing, ids == unseen)]

    def shares(self) -> dict[str, dict[str, float]]:
        """By feature, and then by `missing` and `unseen`."""
        return {
            field.name: {"missing": missing / max(total, 1), "unseen": unseen / max(total, 1)}
            for block in self._blocks
            for field, (total, missing, unseen) in zip(block.fields, self._counts[block.name].T.tolist(), strict=True)
        }
