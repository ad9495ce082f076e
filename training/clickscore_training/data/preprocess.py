"""Turns a click log into an encoder and encoded shards, in two passes over its rows.

The first pass parses the log, gathers what the encoder and the gates need, and spills the parsed columns to disk.
The second encodes the spill, so the log is parsed only once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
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
from clickscore.tables.reader import describe_skipped
from clickscore.values.chunks import Chunk
from clickscore.values.times import to_datetime
from clickscore_training.config import Experiment
from clickscore_training.data.click_log import ClickLog, LogChunk
from clickscore_training.data.click_stats.collector import ClickStats
from clickscore_training.data.conversion_split import ConversionSplit, split_conversions
from clickscore_training.data.learned_rows import RowSampler
from clickscore_training.data.list_members import ListCheck
from clickscore_training.data.shards import Shard
from clickscore_training.data.spill import Spill, SpilledChunk
from clickscore_training.data.split import Split
from clickscore_training.data.vocabulary import VocabularyBuilder

# The most raw rows in `Dataset.sample`. More covers rarer values, and holds more memory throughout training.
_SAMPLE_ROWS = 20_000
# The share of rows that must find a match in each entity table. More catches keys that are only partly misspelt, and
# less allows tables that truly cover few of the log's keys.
MIN_MATCHED_SHARE = 0.05


@dataclass(frozen=True)
class Dataset:
    """A preprocessed log: its encoder, its encoded splits, and the statistics that were gathered while reading it."""

    encoder: Encoder
    shards: dict[Split, Shard]
    final_splits: tuple[Split, ...]  # what the published model learns from: "valid" too, if it is refitted
    sample: Chunk  # some raw training rows, all from one chunk, to make example requests from
    join_stats: JoinStats  # over `final_splits`
    click_stats: ClickStats
    row_sampler: RowSampler
    conversion_split: ConversionSplit | None  # None without `data.conversion`
    conversion_stats: ClickStats | None  # as `click_stats`, but of conversions among the mature clicks


def preprocess(
    experiment: Experiment, log: ClickLog, folder: Path, inherited: Mapping[str, Field], check_joins: bool = True
) -> Dataset:
    """Learn an encoder from the log, and encode every split into `folder`, which must outlive the result.

    `inherited` holds the fields of the version that a warm start begins from, and is otherwise empty. The vocabularies
    cover the validation rows too if the model will be refitted on them; `TrainSet` masks their values until then.
    """
    refits = experiment.training.refit and log.split_rule.valid_from is not None
    final_splits: tuple[Split, ...] = ("train", "valid") if refits else ("train",)
    splits: list[Split] = ["train", *log.held_out_splits]
    vocabulary = VocabularyBuilder(log.schema, experiment.training)
    join_stats = JoinStats()
    click_stats = ClickStats(experiment.features, log.joiner, log.data.negative_rate)
    conversion_stats = ClickStats(experiment.features, log.joiner, negative_rate=1) if log.data.conversion else None
    row_sampler = RowSampler(log.identifying_columns)
    list_check = ListCheck(experiment.features)
    spill = Spill(folder / "spill")
    sample = None
    num_clicks = num_rows = 0  # of the training split

    def parse(rows: LogChunk) -> tuple[LogChunk, dict[str, ParsedColumn]]:
        return rows, parse_features(rows.chunk, experiment.features, experiment.features.features)

    with progress("reading") as advance:
        # Reading, parsing and this loop each run on a thread of their own, one chunk apart.
        for rows, parsed in prefetch(map(parse, prefetch(log.read(splits)))):
            spill.add(SpilledChunk(rows.split, parsed, rows.labels))
            click_stats.add(rows, parsed)
            if conversion_stats and rows.labels.is_mature_click.any():
                clicks = rows.where(rows.labels.is_mature_click)
                converted = clicks.labels._replace(clicks=clicks.labels.conversions > 0)
                conversion_stats.add(*parse(replace(clicks, labels=converted)))
            if rows.split != "test":
                row_sampler.add(rows.chunk, parsed, is_valid=rows.split == "valid")
            list_check.add(rows.chunk)
            if rows.split in final_splits:
                vocabulary.count_values(parsed)
                join_stats.add(rows.chunk)
            if rows.split == "train":
                vocabulary.sample_numbers(parsed, rows.draws)
                num_clicks += int(rows.labels.clicks.sum())
                num_rows += len(rows.chunk)
                if sample is None or len(sample) < min(len(rows.chunk), _SAMPLE_ROWS):
                    sample = rows.chunk.take(np.argsort(rows.draws)[-_SAMPLE_ROWS:])
            advance(len(rows.chunk))
    list_check.finish()
    if sample is None:
        raise InputError(f"{log.files['train'][0].address} has no rows to train on")
    if num_clicks in (0, num_rows):
        raise InputError(f"'{log.data.label}' has one class only: {num_clicks:,} clicks in {num_rows:,} training rows")
    if check_joins:
        _check_joins(join_stats)

    encoder = vocabulary.build_encoder(inherited)
    del vocabulary  # free its counts, which cover every rare value too
    for name, feature in experiment.bias.items():
        if encoder.fields[name].encode(feature.default)[0] < encoder.fields[name].first_known:
            raise InputError(f"bias '{name}' is served at {feature.default!r}, which the log (almost) never has")
    shards = {split: Shard(folder / split, encoder) for split in splits}
    with progress("encoding", spill.num_rows) as advance:
        for part, columns in prefetch((part, encoder.encode_parsed(part.parsed, SIDES)) for part in spill.drain()):
            shards[part.split].append(columns, part.labels)
            advance(len(part.labels.clicks))
    for split, shard in shards.items():
        # Training needs weight on both clicks and non-clicks. Measuring needs it on either.
        if not (shard.totals.weights.all() if split == "train" else shard.totals.weights.any()):
            raise InputError(f"there are too few {split} rows with a weight; the log is too small or too recent")
    for message in [*describe_skipped(log.all_files), *map(join_stats.describe, join_stats.tried)]:
        say(message)
    for split, shard in shards.items():
        say(_describe(split, shard, has_time=log.data.time is not None))
    conversion_split = split_conversions(shards, log) if log.data.conversion else None
    return Dataset(
        encoder, shards, final_splits, sample, join_stats, click_stats, row_sampler, conversion_split, conversion_stats
    )


def _check_joins(join_stats: JoinStats) -> None:
    for entity, share in join_stats.shares().items():
        if share < MIN_MATCHED_SHARE:
            raise InputError(
                f"{join_stats.describe(entity)}; check that the log and the table write its key, and any time, "
                "the same way (--force trains anyway)"
            )


def _describe(split: Split, shard: Shard, has_time: bool) -> str:
    first, last = map(to_datetime, (shard.totals.first_time, shard.totals.last_time))
    period = f", {first:%Y-%m-%d %H:%M} to {last:%Y-%m-%d %H:%M} UTC" if has_time else ""
    return f"{split}: {len(shard):,} rows, {shard.totals.row_counts[1]:,.0f} clicks{period}"
