"""Where each feature goes in one model's inputs."""

from typing import Any

import numpy as np

from clickscore.encoding.encoder import Encoder
from clickscore_service.features.record_encoder import RecordEncoder
from clickscore_service.features.value_encoders import ValueEncoders


class InputLayout:
    """One version's encoders of values and records, and where their ids go in the model's inputs.

    Each side has one input, named after it, with a column for each single-valued feature. Each list or timestamp
    feature is an input of its own.
    """

    def __init__(self, encoder: Encoder) -> None:
        self.schema, self.coders = encoder.schema, ValueEncoders(encoder)
        self.record_encoders = {
            entity: RecordEncoder(self.schema, entity, self.coders) for entity in self.schema.entities
        }
        specs = encoder.input_specs()
        self.num_fields = {spec.side: len(spec.fields) for spec in specs if not spec.is_list}
        self.list_inputs = {spec.fields[0].name: spec.name for spec in specs if spec.is_list}  # feature -> input
        self.entities_with_candidate_lists = {
            entity
            for entity, record_encoder in self.record_encoders.items()
            if record_encoder.list_features and self.schema.entity_sides[entity] == "candidate"
        }
        # Columns in a side's input: of each single-valued feature, and of the packed row in each entity's records.
        self.feature_columns = {
            field.name: column for spec in specs if not spec.is_list for column, field in enumerate(spec.fields)
        }
        self.record_columns = {
            entity: _as_index([self.feature_columns[name] for name in record_encoder.single_features])
            for entity, record_encoder in self.record_encoders.items()
        }


def _as_index(columns: list[int]) -> Any:
    """A NumPy index for `columns`: a slice if they are consecutive, since copying into one is several times faster."""
    first = columns[0] if columns else 0
    is_consecutive = columns == list(range(first, first + len(columns)))
    return slice(first, first + len(columns)) if is_consecutive else np.array(columns)
