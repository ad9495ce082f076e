"""Cold-start slices of a split: the rows with a new key or no record, whose metrics are reported apart."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clickscore.bundle.manifest import Coverage
from clickscore.encoding.coverage import SCAN_ROWS, CoverageCounter
from clickscore_training.data.train_set import TrainSet


@dataclass(frozen=True)
class ColdStartSlices:
    """Which of a split's rows are in each slice, and how often each feature is missing or unseen."""

    masks: dict[str, NDArray[np.bool_]]  # by slice name
    coverage: dict[str, Coverage]  # by feature


def cold_start_slices(split_rows: TrainSet) -> ColdStartSlices:
    """Finds the slices and the coverage in one pass over a split.

    In `new_keys`, an entity's key is unseen; if no key is a feature, any unseen value counts. In `no_record`, all of
    some entity's features are missing.
    """
    schema = split_rows.encoder.schema
    keys = [name for name in schema.features if name in schema.keys] or [*schema.context, *schema.candidate]
    features_by_entity = [
        [name for name in schema.columns_of(entity) if name in schema.features] for entity in schema.entities
    ]
    masks = {"new_keys": np.zeros(len(split_rows), bool), "no_record": np.zeros(len(split_rows), bool)}
    coverage = CoverageCounter(split_rows.encoder)
    for start in range(0, len(split_rows), SCAN_ROWS):
        indices = np.arange(start, min(start + SCAN_ROWS, len(split_rows)))
        inputs = split_rows.inputs(indices)
        missing = {}
        coverage.add(inputs)
        for spec in split_rows.encoder.input_specs():
            for field, columns in spec.columns():
                ids = inputs[spec.name][:, columns]
                missing[field.name] = field.is_missing(ids)
                if field.name in keys:
                    masks["new_keys"][indices] |= (ids == field.unseen).any(axis=1)
        for names in filter(None, features_by_entity):
            masks["no_record"][indices] |= np.all([missing[name] for name in names], axis=0)
    return ColdStartSlices(masks, {name: Coverage(**shares) for name, shares in coverage.shares().items()})
