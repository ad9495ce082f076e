"""Two passes over the rows: one to read them and learn the encoder, and one to encode them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickscore.cpus import prefetch
from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import Field
from clickscore.encoding.parsing import ParsedColumn, parse_features
from clickscore.errors import InputError
from clickscore.progress import progress, say
from clickscore.schema import SIDES
from clickscore.tables.joins import JoinStats
from clickscore.tables.reader import skipped_rows
from clickscore.values.chunks import Chunk
from clickscore.values.times import to_datetime
from clickscore_training.config import Experiment
from clickscore_training.data.click_log import ClickLog, Impressions
from clickscore_training.data.click_stats.collector import ClickStats
from clickscore_training.data.learned_rows import RowSampler
from clickscore_training.data.list_members import ListCheck
from clickscore_training.data.shards import Shard
from clickscore_training.data.spill import Spill, SpilledChunk
from clickscore_training.data.split import Split
from clickscore_training.data.vocabulary import VocabularyBuilder

_SAMPLE_ROWS = 20_000
_LEAST_MATCHED_SHARE = 0.05


@dataclass(frozen=True)
class Dataset:
    encoder: Encoder
    shards: dict[Split, Shard]
    final_splits: tuple[Split, ...]  # what the published model learns from
    sample: Chunk  # some raw training rows
    matches: JoinStats
    clicks_by_key: ClickStats
    row_sampler: RowSampler


def preprocess(
    experiment: Experiment, log: ClickLog, folder: Path, inherited: Mapping[str, Field], check_joins: bool = True
) -> Dataset:
    refits = experiment.training.refit and log.selection.valid_from is not None
    final_splits: tuple[Split, ...] = ("train", "valid") if refits else ("train",)
    statistics, matches = VocabularyBuilder(experiment.features, experiment.training), JoinStats()
    clicks_by_key, spill = ClickStats(experiment.features, log.joiner, log.data.negative_rate), Spill(folder / "spill")
    splits: list[Split] = ["train", *log.held_out_splits]
    sample, clicks, counted, row_sampler = None, 0, 0, RowSampler(log.identifying_columns)
    lists = ListCheck(experiment.features)

    def with_readings(rows: Impressions) -> tuple[Impressions, dict[str, ParsedColumn]]:
        return rows, parse_features(rows.chunk, experiment.features, experiment.features.features)

    with progress("reading") as advance:
        for rows, readings in prefetch(map(with_readings, prefetch(log.read(splits)))):
            spill.add(SpilledChunk(rows.split, readings, rows.labels))
            clicks_by_key.add(rows, readings)
            if rows.split != "test":
                row_sampler.add(rows.chunk, readings, is_valid=rows.split == "valid")
            lists.add(rows.chunk)
            if rows.split in final_splits:
                statistics.count(readings)
                matches.add(rows.chunk)
            if rows.split == "train":
                statistics.sample(readings, rows.draws)
                clicks, counted = clicks + int(rows.labels.clicks.sum()), counted + len(rows.chunk)
                if sample is None or len(sample) < min(len(rows.chunk), _SAMPLE_ROWS):
                    sample = rows.chunk.take(np.argsort(rows.draws)[-_SAMPLE_ROWS:])
            advance(len(rows.chunk))
    lists.finish()
    if sample is None:
        raise InputError(f"{log.files['train'][0].address} has no rows to train on")
    if clicks in (0, counted):
        raise InputError(f"'{log.data.label}' has one class only: {clicks:,} clicks in {counted:,} training rows")
    if check_joins:
        _check_joins(matches)

    encoder = statistics.encoder(inherited)
    del statistics  # it holds every rare value too
    for name, feature in experiment.bias.items():
        if encoder.fields[name].encode(feature.default)[0] < encoder.fields[name].first_known:
            raise InputError(f"bias '{name}' is served at {feature.default!r}, which the log (almost) never has")
    shards = {split: Shard(folder / split, encoder) for split in splits}
    with progress("encoding", spill.rows) as advance:
        for part, inputs in prefetch((part, encoder.encode_parsed(part.readings, SIDES)) for part in spill.drain()):
            shards[part.split].append(inputs, part.labels)
            advance(len(part.labels.clicks))
    for split, shard in shards.items():
        if not (shard.totals.weights.all() if split == "train" else shard.totals.weights.any()):
            raise InputError(f"there are too few {split} rows with a weight; the log is too small or too recent")
    for line in [*skipped_rows(log.all_files), *map(matches.line, matches.tried)]:
        say(line)
    for split, shard in shards.items():
        say(_describe(split, shard, timed=log.data.time is not None))
    return Dataset(encoder, shards, final_splits, sample, matches, clicks_by_key, row_sampler)


def _check_joins(matches: JoinStats) -> None:
    for entity, share in matches.shares().items():
        if share < _LEAST_MATCHED_SHARE:
            raise InputError(
                f"{matches.line(entity)}; check that the log and the table write its key, and any time, "
                "the same way (--force trains anyway)"
            )


def _describe(split: Split, shard: Shard, timed: bool) -> str:
    first, last = map(to_datetime, (shard.totals.first_time, shard.totals.last_time))
    period = f", {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC" if timed else ""
    return f"{split}: {len(shard):,} rows, {shard.totals.rows[1]:,.0f} clicks{period}"
