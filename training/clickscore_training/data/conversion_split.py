"""Decides which clicks teach conversions, and which validate them.

The validation rows are often the log's latest, and so too young for their conversions to have arrived. The latest
mature clicks of the training rows then make up for them. Those rows still teach clicks, which tells nothing of whether
a click converted.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import InputError
from clickscore.experiment.settings import DataConfig
from clickscore_training.data.click_log import ClickLog
from clickscore_training.data.shards import IMMATURE, Labels, Shard
from clickscore_training.data.split import MAX_TIME, VALID_SHARE, Split

# Conversions, and clicks without one. More refuses more small logs; fewer lets noise set the output, or pass it.
_MIN_TO_LEARN = 20
MIN_TO_VALIDATE = 10


@dataclass(frozen=True)
class ConversionSplit:
    """The mature clicks that are held out: all those of the held-out splits, and the training rows' after a time."""

    train_until: int = MAX_TIME  # the last time of a training row whose conversion is learned before a refit

    @classmethod
    def choose(cls, train: Labels, valid: Labels, learned_until: int) -> "ConversionSplit":
        """If some validation clicks are immature, hold out enough training clicks to reach `VALID_SHARE` of the mature.

        None is held out whose conversion an ancestor has learned, which is up to `learned_until`.
        """
        times, num_valid = np.sort(train.times[train.is_mature_click]), int(valid.is_mature_click.sum())
        shortfall = round(VALID_SHARE * (len(times) + num_valid)) - num_valid
        if shortfall <= 0 or num_valid == valid.clicks.sum():
            return cls()
        # Rows with the same time stay together, and those with the first time always train.
        return cls(max(int(times[-shortfall]) - 1, int(times[0]), learned_until))

    def is_held_out(self, split: Split, labels: Labels) -> NDArray[np.bool_]:
        """Whether each of a split's rows is a click that measures conversions."""
        return labels.is_mature_click & ((labels.times > self.train_until) | (split != "train"))

    def validating(self, train: Labels, valid: Labels) -> Labels:
        """The labels of the clicks that validate conversions: the training rows', then the validation rows'."""
        return Labels.concat(
            [train.take(self.is_held_out("train", train)), valid.take(self.is_held_out("valid", valid))]
        )


def is_learned(labels: Labels, until: int) -> NDArray[np.bool_]:
    """Whether each row, clicked or not, teaches conversions in a fit that learns them up to a time."""
    learned: NDArray[np.bool_] = (labels.conversions != IMMATURE) & (labels.times <= until)
    return learned


def rarer_outcome_count(clicks: Labels) -> int:
    """The number of some mature clicks that converted, or that did not, whichever is less. Each must have a weight."""
    return int(np.bincount(clicks.conversions[clicks.weights > 0], minlength=2).min())


def split_conversions(shards: Mapping[Split, Shard], log: ClickLog) -> ConversionSplit:
    """Choose an encoded log's split. Raises InputError if it leaves too few conversions to learn from."""
    train = shards["train"].labels
    split = ConversionSplit.choose(train, shards["valid"].labels, log.conversions_learned_until)
    learned = train.take(train.clicks & is_learned(train, split.train_until))
    if rarer_outcome_count(learned) < _MIN_TO_LEARN:
        raise InputError(_too_few(learned, log.data))
    return split


def _too_few(learned: Labels, data: DataConfig) -> str:
    age = f" that are older than conversion_delay {data.conversion_delay}" if data.conversion_delay else ""
    return (
        f"'{data.conversion}' has {learned.conversions.sum():,} conversions in the {len(learned.clicks):,} training "
        f"clicks{age}, and needs {_MIN_TO_LEARN} clicks with one and {_MIN_TO_LEARN} without; "
        f"use a longer {'data.window' if data.window else 'log'}, or remove data.conversion"
    )


def read_validating_clicks(log: ClickLog) -> tuple[Labels, int]:
    """Read the log for the clicks that would validate conversions. Also returns how many are training rows."""
    parts: dict[Split, list[Labels]] = {"train": [], "valid": []}
    for rows in log.read(parts):
        for split, clicks in parts.items():
            clicks.append(rows.labels.take(rows.labels.clicks & (rows.split == split)))
    train, valid = map(Labels.concat, parts.values())
    conversion_split = ConversionSplit.choose(train, valid, log.conversions_learned_until)
    return conversion_split.validating(train, valid), int(conversion_split.is_held_out("train", train).sum())
