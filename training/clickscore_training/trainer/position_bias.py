"""Learn the bias fields' terms by comparing each ad with itself.

Better ads get better slots, and a regularised model never learns all of an ad's quality. Trained
with the rest, a slot's term would take the remainder, and every ad would be served as if it were
one of those that win the default slot. So each ad gets a free click rate of its own here (a
Poisson fit with fixed effects), and only differences within an ad move the terms.
"""

import numpy as np
import torch

from clickscore.runtime.session import probabilities
from clickscore_training.data.train_set import TrainSet
from clickscore_training.evaluation.predict import predict, read_batches
from clickscore_training.models.base import ClickModel

_MOST_CLICKS, _MOST_NON_CLICKS = 100_000, 400_000
_ROUNDS = 60
_PRIOR_CLICKS = 2.0  # keeps a term where it is if the rows say little about it


class BiasTerms:
    def __init__(self, stage: TrainSet, upstream_shift: float, seed: int) -> None:
        self._stage = stage
        self._rows, non_click_rate = stage.sample(_MOST_CLICKS, _MOST_NON_CLICKS, np.random.default_rng(seed))
        self._shift = upstream_shift - np.log(non_click_rate)
        self._clicks, weights = stage.labels(self._rows)
        self._weights = weights / stage.mean_weight
        ad = stage.encoder.most_varied("candidate")
        columns = [field.name == ad for field in stage.encoder.input_specs(["candidate"])[0].fields]
        values, ads = [], []
        for inputs in read_batches(stage, self._rows):
            values.append(inputs["bias"])
            ads.append(inputs["candidate"][:, columns.index(True)].copy() if ad else np.zeros(len(inputs["bias"]), int))
        self._values, self._ads = np.concatenate(values).T, np.unique(np.concatenate(ads), return_inverse=True)[1]

    def start(self, model: ClickModel) -> None:
        """The plain differences between slots are the prior, for ads that never change theirs."""
        if not self._stage.inherited.any():
            self.update(model, within_ads=False)
        self.update(model)

    def update(self, model: ClickModel, within_ads: bool = True) -> None:
        """Leaves the total of predicted clicks as it is."""
        assert model.bias is not None
        logits = predict(model, self._stage, self._rows) + self._shift
        observed, before = self._weights * self._clicks, self._weights @ probabilities(logits)
        ads, change = self._ads * within_ads, np.zeros(len(model.bias.weight))
        fields = [np.unique(values, return_inverse=True) for values in self._values]
        for _ in range(_ROUNDS):
            for table_rows, values in fields:
                expected = self._weights * probabilities(logits)
                expected *= (np.bincount(ads, observed) / np.maximum(np.bincount(ads, expected), 1e-30))[ads]
                slope = np.bincount(values, observed - expected) - _PRIOR_CLICKS * change[table_rows]
                step = np.clip(slope / (np.bincount(values, expected) + _PRIOR_CLICKS), -1, 1)
                change[table_rows] += step
                logits += step[values]
                level = np.log(before / (self._weights @ probabilities(logits)))
                logits += level
                model.intercept.data += float(level)
        model.bias.weight.data += torch.from_numpy(change).to(model.intercept)[:, None]
