"""Two passes over the log: one to learn the encoder, one to encode."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickscore.data.chunks import Chunk
from clickscore.data.joins import Matches
from clickscore.data.times import to_datetime
from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import Field
from clickscore.errors import InputError
from clickscore.progress import progress, say
from clickscore_training.config import Experiment
from clickscore_training.dataset.log import SPLITS, Log
from clickscore_training.dataset.selection import Split
from clickscore_training.dataset.shards import Shard
from clickscore_training.dataset.statistics import Statistics
from clickscore_training.dataset.tallies import ClicksByKey

_SAMPLE_ROWS = 20_000
_LEAST_MATCHED_SHARE = 0.05


@dataclass(frozen=True)
class Dataset:
    encoder: Encoder
    shards: dict[Split, Shard]
    final_splits: tuple[Split, ...]  # what the published model learns from
    sample: Chunk  # some raw training rows
    matches: Matches
    clicks_by_key: ClicksByKey


def prepare(
    experiment: Experiment, log: Log, folder: Path, inherited: Mapping[str, Field], check_joins: bool = True
) -> Dataset:
    refits = experiment.training.refit and log.selection.valid_from is not None
    final_splits: tuple[Split, ...] = ("train", "valid") if refits else ("train",)
    statistics, matches = Statistics(experiment.features, experiment.training), Matches()
    sample, clicks, counted = None, 0, 0
    with progress("counting") as advance:
        for rows in log.read(final_splits):
            statistics.add(rows)
            matches.add(rows.chunk)
            if rows.split == "train":
                clicks, counted = clicks + int(rows.clicks.sum()), counted + len(rows.clicks)
                if sample is None or len(sample) < min(len(rows.chunk), _SAMPLE_ROWS):
                    sample = rows.chunk.take(np.argsort(rows.draws)[-_SAMPLE_ROWS:])
            advance(len(rows.clicks))
    if sample is None:
        raise InputError(f"{log.files['train'][0].address} has no rows to train on")
    if clicks in (0, counted):
        raise InputError(f"'{log.data.label}' has one class only: {clicks:,} clicks in {counted:,} training rows")
    _report_joins(matches, check_joins)

    encoder = statistics.encoder(inherited)
    for name, feature in experiment.bias.items():
        if encoder.fields[name].rows(feature.default)[0] < encoder.fields[name].first_known:
            raise InputError(f"bias '{name}' is served at {feature.default!r}, which the log (almost) never has")
    shards = {split: Shard(folder / split, encoder) for split in SPLITS if split != "test" or log.data.test}
    clicks_by_key = ClicksByKey(experiment.features, log.joiner, log.data.negative_rate)
    with progress("encoding") as advance:
        for rows in log.read(shards):
            shards[rows.split].append(rows)
            clicks_by_key.add(rows)
            advance(len(rows.clicks))
    for split, shard in shards.items():
        _report_split(split, shard, timed=log.data.time is not None)
    return Dataset(encoder, shards, final_splits, sample, matches, clicks_by_key)


def _report_joins(matches: Matches, check: bool) -> None:
    for entity, share in matches.shares().items():
        if check and share < _LEAST_MATCHED_SHARE:
            raise InputError(
                f"{matches.line(entity)}; check that the log and the table write its key, and any time, "
                "the same way (--force trains anyway)"
            )
    for entity in matches.tried:
        say(matches.line(entity))


def _report_split(split: Split, shard: Shard, timed: bool) -> None:
    if not len(shard) or not shard.labels.weights.any():
        raise InputError(f"there are no {split} rows, or none with a weight; the log is too small or too recent")
    labels = shard.labels
    first, last = (to_datetime(int(time)) for time in (labels.times.min(), labels.times.max()))
    period = f", {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC" if timed else ""
    say(f"{split}: {len(shard):,} rows, {int(labels.clicks.sum()):,} clicks{period}")
