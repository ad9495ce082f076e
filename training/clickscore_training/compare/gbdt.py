"""The LightGBM baseline, on the same encoded rows. It holds them in memory."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from clickscore.cpus import usable_cpus
from clickscore.encoding.encoder import concat_batches
from clickscore.schema import SIDES
from clickscore_training.compare.latency import median_ms
from clickscore_training.compare.results import SLATE
from clickscore_training.config import Experiment
from clickscore_training.data.preprocess import Dataset
from clickscore_training.data.split import Split
from clickscore_training.data.train_set import TrainSet
from clickscore_training.evaluation.metrics import Floats
from clickscore_training.evaluation.predict import read_batches
from clickscore_training.models.gbdt import GBDTConfig

_LIST_COLUMNS = 3  # trees cannot sum a list, so they get its first members


def _matrix(stage: TrainSet) -> tuple[NDArray[np.float32], list[int]]:
    """Bucket numbers are ordered; the other columns are categories."""
    lists = {block.name: _LIST_COLUMNS for block in stage.encoder.input_specs() if block.is_list}
    cut = [{name: ids[:, : lists.get(name)].copy() for name, ids in batch.items()} for batch in read_batches(stage)]
    inputs, categories = concat_batches(cut), []
    columns: list[NDArray[np.float32]] = []
    for block in stage.encoder.input_specs(SIDES):
        ids = np.pad(inputs[block.name], [(0, 0), (0, _LIST_COLUMNS)])
        for at, field in enumerate(block.fields * (_LIST_COLUMNS if block.is_list else 1)):
            if field.feature.type != "number":
                categories.append(len(columns))
            columns.append(np.where(ids[:, at] >= field.unseen, ids[:, at] - field.unseen, np.nan).astype(np.float32))
    return np.column_stack(columns), categories


def fit_trees(
    experiment: Experiment, settings: GBDTConfig, dataset: Dataset
) -> tuple[dict[Split, Floats], Callable[[], float]]:
    """The held-out rows' logits, and a way to time a slate."""
    import lightgbm  # it takes a second to import, and only this model needs it

    shards = dataset.shards
    stage = TrainSet(
        dataset.encoder, [shards["train"]], experiment.training, np.zeros(dataset.encoder.num_embeddings, bool)
    )
    matrices = {split: _matrix(stage.view_of(shard)) for split, shard in shards.items()}
    train, valid = (
        lightgbm.Dataset(rows, labels.clicks, weight=labels.weights / stage.mean_weight, categorical_feature=categories)
        for split in ("train", "valid")
        for (rows, categories), labels in [(matrices[split], shards[split].labels)]
    )
    parameters = {
        "objective": "binary",
        "learning_rate": settings.rate,
        "num_leaves": settings.leaves,
        "min_data_in_leaf": settings.rows_per_leaf,
        "feature_fraction": 0.5,
        "cat_smooth": 100,
        "cat_l2": 100,
        "max_cat_threshold": 4,
        "lambda_l1": settings.l1 * len(stage),
        "lambda_l2": 10 + settings.l2 * len(stage),
        "seed": experiment.training.seed,
        "deterministic": True,
        "force_row_wise": True,
        "num_threads": usable_cpus(),
        "verbosity": -1,
    }
    stopping = lightgbm.early_stopping(30, verbose=False)
    booster = lightgbm.train(parameters, train, settings.trees, [valid], callbacks=[stopping])
    logits: dict[Split, Floats] = {
        split: np.asarray(booster.predict(rows, raw_score=True)) + np.log(experiment.data.negative_rate)
        for split, (rows, _) in matrices.items()
        if split != "train"
    }
    return logits, partial(median_ms, partial(booster.predict, matrices["valid"][0][:SLATE], num_threads=1))
