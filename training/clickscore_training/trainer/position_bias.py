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

# The size of the sample. More rows give steadier terms; fewer are quicker to score again after each epoch.
_MAX_CLICKS, _MAX_NON_CLICKS = 100_000, 400_000
_ROUNDS = 60  # of Newton steps; more converge better where ads seldom change slots, and take longer
# The prior's weight, in clicks. More keeps a term where it is if the rows say little; less follows their noise.
_PRIOR_CLICKS = 2.0
_MAX_STEP = 1  # of a term in one round, in logits; more needs fewer rounds, and may overshoot


class PositionBiasEstimator:
    """Fits `model.bias` outside gradient descent, on a fixed sample of the training rows.

    An "ad" is a value of the most varied candidate field, and a "slot" is a value of a bias field.
    """

    def __init__(self, train_set: TrainSet, upstream_shift: float, seed: int) -> None:
        self._train_set = train_set
        self._indices, non_click_rate = train_set.sample(_MAX_CLICKS, _MAX_NON_CLICKS, np.random.default_rng(seed))
        self._shift = upstream_shift - np.log(non_click_rate)
        self._clicks, weights = train_set.labels(self._indices)
        self._weights = weights / train_set.mean_weight
        ad_field = train_set.encoder.largest_category("candidate")
        is_ad_column = [field.name == ad_field for field in train_set.encoder.input_specs(["candidate"])[0].fields]
        bias_ids, ads = [], []
        for inputs in read_batches(train_set, self._indices):
            bias_ids.append(inputs["bias"])
            if ad_field:
                ads.append(inputs["candidate"][:, is_ad_column.index(True)].copy())
            else:
                ads.append(np.zeros(len(inputs["bias"]), int))
        self._bias_ids = np.concatenate(bias_ids).T  # (bias fields, rows)
        self._ads = np.unique(np.concatenate(ads), return_inverse=True)[1]  # (rows,), numbered from 0

    def initialize(self, model: ClickModel) -> None:
        """Sets the terms before the first epoch.

        Unless this is a warm start, the plain differences between slots come first. They are the prior for ads that
        never change their slot.
        """
        if not self._train_set.is_inherited.any():
            self.update(model, within_ads=False)
        self.update(model)

    def update(self, model: ClickModel, within_ads: bool = True) -> None:
        """Refits the terms in place, and moves the intercept so that the total of predicted clicks stays as it is.

        Without `within_ads`, all rows count as one ad.
        """
        assert model.bias is not None
        logits = predict(model, self._train_set, self._indices) + self._shift
        observed = self._weights * self._clicks
        total_clicks = self._weights @ probabilities(logits)
        ads = self._ads if within_ads else np.zeros_like(self._ads)
        change = np.zeros(len(model.bias.weight))
        fields = [np.unique(column, return_inverse=True) for column in self._bias_ids]
        for _ in range(_ROUNDS):
            for ids, codes in fields:
                expected = self._weights * probabilities(logits)
                # Give each ad its own rate: scale its expected clicks to its observed ones.
                expected *= (np.bincount(ads, observed) / np.maximum(np.bincount(ads, expected), 1e-30))[ads]
                gradient = np.bincount(codes, observed - expected) - _PRIOR_CLICKS * change[ids]
                step = np.clip(gradient / (np.bincount(codes, expected) + _PRIOR_CLICKS), -_MAX_STEP, _MAX_STEP)
                change[ids] += step
                logits += step[codes]
                intercept_shift = np.log(total_clicks / (self._weights @ probabilities(logits)))
                logits += intercept_shift
                model.intercept.data += float(intercept_shift)
        model.bias.weight.data += torch.from_numpy(change).to(model.intercept)[:, None]
