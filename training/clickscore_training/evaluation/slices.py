"""What a split's rows lack: which have a new key or no record, and each feature's coverage."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clickscore.bundle.manifest import Coverage
from clickscore.encoding.coverage import SCAN_ROWS, CoverageCounter
from clickscore_training.data.train_set import TrainSet


@dataclass(frozen=True)
class ColdStartSlices:
    groups: dict[str, NDArray[np.bool_]]
    coverage: dict[str, Coverage]


def cold_start_slices(stage: TrainSet) -> ColdStartSlices:
    """`new_keys`: an entity's key, or with no entities any category, is unseen. `no_record`: an entity is absent."""
    schema = stage.encoder.schema
    keys = [name for name in schema.features if name in schema.keys] or [*schema.context, *schema.candidate]
    records = [[name for name in schema.columns_of(entity) if name in schema.features] for entity in schema.entities]
    groups = {"new_keys": np.zeros(len(stage), bool), "no_record": np.zeros(len(stage), bool)}
    coverage = CoverageCounter(stage.encoder)
    for start in range(0, len(stage), SCAN_ROWS):
        rows = np.arange(start, min(start + SCAN_ROWS, len(stage)))
        inputs, missing = stage.inputs(rows), {}
        coverage.add(inputs)
        for block in stage.encoder.input_specs():
            for field, columns in block.columns():
                ids = inputs[block.name][:, columns]
                missing[field.name] = ids[:, 0] == field.missing
                if field.name in keys:
                    groups["new_keys"][rows] |= (ids == field.unseen).any(axis=1)
        for names in filter(None, records):
            groups["no_record"][rows] |= np.all([missing[name] for name in names], axis=0)
    return ColdStartSlices(groups, {name: Coverage(**shares) for name, shares in coverage.shares().items()})
