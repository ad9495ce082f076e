"""Warm starts: begin from the served version's weights, under a vocabulary that has grown."""

import numpy as np
import torch
from numpy.typing import NDArray

from clickscore.encoding.encoder import Encoder
from clickscore.encoding.ragged import PADDING
from clickscore.progress import say
from clickscore.schema import SIDES, Schema
from clickscore.values.hashing import find_sorted
from clickscore_training.config import Experiment
from clickscore_training.data.click_log import ClickLog
from clickscore_training.export.restore import RestoredModel
from clickscore_training.layers.embedding import FieldEmbedding
from clickscore_training.models.base import ClickModel
from clickscore_training.trainer.held_out import hold_out_unlearned


def choose_warm_start(
    experiment: Experiment, served: RestoredModel | None, log: ClickLog
) -> tuple[RestoredModel | None, ClickLog]:
    """Returns the version to start from (None for scratch), and the log to train on.

    After a warm start the log holds out only those rows that the version has not learned from.
    """
    if not experiment.training.warm_start:
        return None, log
    if served is None:
        say("no version is served yet, so training starts from scratch")
    elif served.experiment.model != experiment.model or not _same_fields(served.encoder.schema, experiment.features):
        say(f"the served version {served.version} has another model or other features, so training starts from scratch")
    elif narrowed := hold_out_unlearned(served, log):
        say(f"starting from the weights of version {served.version}")
        return served, narrowed
    else:
        say(
            f"the served version {served.version} may have learned from all but a few of the validation rows"
            f"{' or their conversions' if experiment.data.conversion else ''}, "
            "so training starts from scratch; a warm start needs newer rows, and data.time to tell them by"
        )
    return None, log


def _same_fields(one: Schema, other: Schema) -> bool:
    """Returns whether two schemas have the same fields, in the same order, and computed and encoded the same way."""

    def fields(schema: Schema) -> list[object]:
        features = [
            (
                side,
                name,
                feature.type,
                feature.buckets,
                feature.hash_buckets,
                feature.shares,
                feature.zone,
                feature.size,
            )
            for side in SIDES
            for name, feature in schema.on(side).items()
        ]
        return [features, list(schema.attention.items()), schema.history.features if schema.history else {}]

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
        earlier_ids[known] = earlier_field.first_known + find_sorted(earlier_field.hashes, field.hashes)
        inherited[known] = earlier_ids[known] != earlier_field.unseen
    return earlier_ids, inherited


def copy_weights(model: ClickModel, earlier: ClickModel, earlier_ids: NDArray[np.int32]) -> None:
    """Loads an earlier model's weights, with its embeddings moved to their new ids.

    A new value starts from the embedding of `unseen`, which is how it was scored until now. If only one of the
    two has a conversion network, that is left out.
    """
    weights = model.state_dict() | earlier.state_dict()
    for name, layer in earlier.named_modules():
        if isinstance(layer, FieldEmbedding):
            weights[f"{name}.weight"] = layer.weight.detach()[torch.from_numpy(earlier_ids)]
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
