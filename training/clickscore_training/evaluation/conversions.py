"""The clicks that teach or measure conversions, and a model's conversion metrics on them."""

from collections.abc import Mapping

import numpy as np

from clickscore.bundle.metrics import ConversionAccuracy, MeasuredRate
from clickscore.encoding.encoder import Inputs
from clickscore.runtime.outputs import CONVERSION_LOGIT
from clickscore.values.chunks import Indices
from clickscore_training.data.conversion_split import ConversionSplit, is_learned
from clickscore_training.data.shards import Shard
from clickscore_training.data.split import Split
from clickscore_training.data.train_set import TrainSet
from clickscore_training.evaluation.metrics import Floats, Outcomes
from clickscore_training.evaluation.predict import evenly_spaced, predict_outputs
from clickscore_training.models.base import ClickModel

# The fields of an `Accuracy` that a `ConversionAccuracy` has under another name.
_RENAMED = {"rows": "clicks", "clicks": "conversions", "click_rate": "conversion_rate"}


class MatureClicks:
    """Some mature clicks of a train set, as encoded rows of their own. Their `outcomes` are the conversions.

    Clicks are never sampled down, so their weights need no correction.
    """

    def __init__(self, source: TrainSet, indices: Indices) -> None:
        self._source, self._indices = source, indices
        self.labels = source.all_labels(indices)
        self.outcomes = Outcomes(self.labels.conversions > 0, self.labels.weights.astype(np.float64))

    @classmethod
    def learned(cls, train_set: TrainSet) -> "MatureClicks":
        """Returns the clicks whose conversions a fit on the train set learns."""
        return cls(train_set, train_set.find(lambda rows: rows.clicks & is_learned(rows, train_set.conversions_until)))

    @classmethod
    def held_out(
        cls, split: Split, shards: Mapping[Split, Shard], conversion_split: ConversionSplit, train_set: TrainSet
    ) -> "MatureClicks":
        """Returns the clicks that measure conversions for "valid" or "test", under the train set's vocabulary."""
        sources: list[Split] = ["train", "valid"] if split == "valid" else [split]
        masks = [conversion_split.is_held_out(source, shards[source].labels) for source in sources]
        return cls(train_set.view_of(*(shards[source] for source in sources)), np.flatnonzero(np.concatenate(masks)))

    def __len__(self) -> int:
        return len(self._indices)

    def inputs(self, indices: Indices) -> Inputs:
        return self._source.inputs(self._indices[indices])

    def at_most(self, max_rows: int) -> "MatureClicks":
        """Returns an evenly spaced sample."""
        return MatureClicks(self._source, self._indices[evenly_spaced(self, max_rows)])

    def rate(self) -> MeasuredRate:
        """Returns the share of them that converted."""
        rate = self.outcomes.estimate(self.outcomes.clicks)
        return MeasuredRate(mean=rate.mean, error=rate.error)

    def logits(self, model: ClickModel) -> Floats:
        """Returns the model's conversion logit for each click."""
        return predict_outputs(model, self, [CONVERSION_LOGIT])[CONVERSION_LOGIT]

    def accuracy(self, logits: Floats) -> ConversionAccuracy:
        measured = self.outcomes.measure(logits)
        return ConversionAccuracy.model_validate({_RENAMED.get(name, name): value for name, value in measured.items()})
