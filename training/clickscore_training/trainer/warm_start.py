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
    """Returns whether two schemas have the same features, in the same order and encoded the same way."""

    def fields(schema: Schema) -> list[object]:
        return [
            (side, name, feature.type, feature.buckets, feature.hash_buckets, feature.shares, feature.zone)
            for side in SIDES
            for name, feature in schema.on(side).items()
        ]

    return fields(one) == fields(other)


def map_to_earlier_ids(encoder: Encoder, earlier: Encoder) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """Returns two arrays indexed by id: the earlier encoder's id for that value, and whether it knew the value."""
    earlier_ids, inherited = np.full(encoder.num_embeddings, PADDING, np.int32), np.ones(encoder.num_embeddings, bool)
    for name, field in encoder.fields.items():
        if name not in encoder.vocabularies and not field.feature.shares:
            earlier_ids[field.ids] = earlier.fields[name].ids
        earlier_ids[[field.missing, field.unseen]] = earlier.fields[name].missing, earlier.fields[name].unseen
    for name, field in encoder.vocabularies.items():
        known, earlier_field = slice(field.first_known, field.end), earlier.vocabularies[name]
        earlier_ids[known] = earlier_field.first_known + positions(earlier_field.hashes, field.hashes)
        inherited[known] = earlier_ids[known] != earlier_field.unseen
    return earlier_ids, inherited


def copy_weights(model: ClickModel, earlier: ClickModel, earlier_ids: NDArray[np.int32]) -> None:
    """Loads an earlier model's weights, with its embeddings moved to their new ids.

    A new value starts from the embedding of `unseen`, which is how it was scored until now.
    """
    weights = earlier.state_dict()
    for name, layer in earlier.named_modules():
        if isinstance(layer, FieldEmbedding):
            weights[f"{name}.weight"] = layer.weight.detach()[torch.from_numpy(earlier_ids)]
    model.load_state_dict(weights)
