"""Start from an earlier version's weights, under a vocabulary that has grown."""

import numpy as np
import torch
from numpy.typing import NDArray

from clickscore.encoding.encoder import Encoder
from clickscore.encoding.ragged import PADDING
from clickscore.schema import SIDES, Schema
from clickscore.values.hashing import positions
from clickscore_training.layers.embedding import FieldEmbedding
from clickscore_training.models.base import ClickModel


def same_fields(one: Schema, other: Schema) -> bool:
    def fields(schema: Schema) -> list[object]:
        return [
            (side, name, each.type, each.buckets, each.hash_buckets, each.shares, each.zone)
            for side in SIDES
            for name, each in schema.on(side).items()
        ]

    return fields(one) == fields(other)


def earlier_rows(encoder: Encoder, earlier: Encoder) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """For each table row: the row that the earlier encoder gave its value, and whether it knew that value."""
    rows, inherited = np.full(encoder.num_embeddings, PADDING, np.int32), np.ones(encoder.num_embeddings, bool)
    for name, field in encoder.fields.items():
        if name not in encoder.vocabularies and not field.feature.shares:
            rows[field.ids] = earlier.fields[name].ids
        rows[[field.missing, field.unseen]] = earlier.fields[name].missing, earlier.fields[name].unseen
    for name, field in encoder.vocabularies.items():
        known, before = slice(field.first_known, field.end), earlier.vocabularies[name]
        rows[known] = before.first_known + positions(before.hashes, field.hashes)
        inherited[known] = rows[known] != before.unseen
    return rows, inherited


def take_weights(model: ClickModel, earlier: ClickModel, rows: NDArray[np.int32]) -> None:
    """A new value starts from the `unseen` row, which is how it was scored until now."""
    weights = earlier.state_dict()
    for name, layer in earlier.named_modules():
        if isinstance(layer, FieldEmbedding):
            weights[f"{name}.weight"] = layer.weight.detach()[torch.from_numpy(rows)]
    model.load_state_dict(weights)
