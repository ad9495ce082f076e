"""Where each feature goes in one model's inputs."""

from typing import Any

import numpy as np

from clickscore.encoding.encoder import Encoder
from clickscore_service.features.record_encoder import RecordEncoder
from clickscore_service.features.value_encoders import ValueEncoders


class InputLayout:
    def __init__(self, encoder: Encoder) -> None:
        self.schema, self.coders = encoder.schema, ValueEncoders(encoder)
        self.records = {entity: RecordEncoder(self.schema, entity, self.coders) for entity in self.schema.entities}
        blocks = encoder.input_specs()
        self.widths = {block.side: len(block.fields) for block in blocks if not block.is_list}
        self.list_blocks = {block.fields[0].name: block.name for block in blocks if block.is_list}
        self.with_candidate_lists = {
            entity
            for entity, own in self.records.items()
            if own.lists and self.schema.entity_sides[entity] == "candidate"
        }
        self.columns = {
            field.name: column for block in blocks if not block.is_list for column, field in enumerate(block.fields)
        }
        self.record_columns = {
            entity: _as_index([self.columns[name] for name in coder.singles]) for entity, coder in self.records.items()
        }


def _as_index(columns: list[int]) -> Any:
    """A slice where one will do, since NumPy copies into it several times faster."""
    first = columns[0] if columns else 0
    is_run = columns == list(range(first, first + len(columns)))
    return slice(first, first + len(columns)) if is_run else np.array(columns)
