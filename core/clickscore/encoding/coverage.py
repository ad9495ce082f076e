"""Count how often each feature is missing, or has a value that is not in its vocabulary."""

import numpy as np

from clickscore.encoding.encoder import Encoder, Inputs
from clickscore.encoding.ragged import PADDING

SCAN_ROWS = 4096  # in a batch for `add`; fewer mean more calls, and more take more memory (16 MB for lists of 1,000)


class CoverageCounter:
    """Counts missing and unseen ids over encoded batches. Each member of a list counts, and padding does not."""

    def __init__(self, encoder: Encoder) -> None:
        self._specs = encoder.input_specs()
        self._counts = {spec.name: np.zeros((3, len(spec.fields)), np.int64) for spec in self._specs}

    def add(self, inputs: Inputs) -> None:
        for spec in self._specs:
            ids = inputs[spec.name].reshape(-1, len(spec.fields))
            missing, unseen = np.array([(field.missing, field.unseen) for field in spec.fields], np.int32).T
            self._counts[spec.name] += [mask.sum(axis=0) for mask in (ids != PADDING, ids == missing, ids == unseen)]

    def shares(self) -> dict[str, dict[str, float]]:
        """Return the shares so far, by feature and then by "missing" and "unseen"."""
        return {
            field.name: {"missing": missing / max(total, 1), "unseen": unseen / max(total, 1)}
            for spec in self._specs
            for field, (total, missing, unseen) in zip(spec.fields, self._counts[spec.name].T.tolist(), strict=True)
        }
