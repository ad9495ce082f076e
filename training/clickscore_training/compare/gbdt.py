"""The LightGBM baseline, on the same encoded rows. It holds them in memory."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from clickscore.cpus import usable_cpus
from clickscore.encoding.encoder import concat_batches
from clickscore.schema import SIDES
from clickscore_training.compare.latency import median_ms
from clickscore_training.compare.results import SLATE_SIZE
from clickscore_training.config import Experiment
from clickscore_training.data.preprocess import Dataset
from clickscore_training.data.split import Split
from clickscore_training.data.train_set import TrainSet
from clickscore_training.evaluation.metrics import Floats
from clickscore_training.evaluation.predict import read_batches
from clickscore_training.models.gbdt import GBDTConfig

# Trees cannot sum a list, so they get its first members. More show them more of it; fewer take less memory and time.
_LIST_COLUMNS = 3
# Strong regularisation, since ids have many rare values. Stronger memorises fewer of them; weaker fits finer effects.
_REGULARISATION = {"feature_fraction": 0.5, "cat_smooth": 100, "cat_l2": 100, "max_cat_threshold": 4}
_BASE_L2 = 10  # on the leaves, beside the model's `l2`; it trades the same
_PATIENCE = 30  # trees without a gain before stopping; more get past a plateau, and fewer stop sooner


def _feature_matrix(train_set: TrainSet) -> tuple[NDArray[np.float32], list[int]]:
    """Returns the rows as a (rows, columns) matrix, and the indices of its categorical columns.

    A number's buckets are ordered, so its column is not categorical. Missing values and padding are NaN. A vector adds
    a column for each of its floats.
    """
    widths = {spec.name: _LIST_COLUMNS for spec in train_set.encoder.input_specs() if spec.is_list}
    batches = [
        {name: ids[:, : widths.get(name)].copy() for name, ids in batch.items()} for batch in read_batches(train_set)
    ]
    inputs = concat_batches(batches)
    categorical_columns = []
    columns: list[NDArray[np.float32]] = []
    for spec in train_set.encoder.input_specs(SIDES):
        ids = np.pad(inputs[spec.name], [(0, 0), (0, _LIST_COLUMNS)])
        for column, field in enumerate(spec.fields * (_LIST_COLUMNS if spec.is_list else 1)):
            if field.feature.type != "number":
                categorical_columns.append(len(columns))
            columns.append(
                np.where(ids[:, column] >= field.unseen, ids[:, column] - field.unseen, np.nan).astype(np.float32)
            )
    columns += [inputs[spec.name] for spec, _ in train_set.encoder.vector_specs()]
    return np.column_stack(columns), categorical_columns


def fit_gbdt(
    experiment: Experiment, config: GBDTConfig, dataset: Dataset
) -> tuple[dict[Split, Floats], Callable[[], float]]:
    """Trains LightGBM. Returns the held-out rows' logits, and a function that times a slate in milliseconds."""
    import lightgbm  # it takes a second to import, and only this model needs it

    shards = dataset.shards
    train_set = TrainSet(
        dataset.encoder, [shards["train"]], experiment.training, np.zeros(dataset.encoder.num_embeddings, bool)
    )
    matrices = {split: _feature_matrix(train_set.view_of(shard)) for split, shard in shards.items()}

    def lightgbm_dataset(split: Split) -> lightgbm.Dataset:
        matrix, categorical_columns = matrices[split]
        labels = shards[split].labels
        weights = labels.weights / train_set.mean_weight
        return lightgbm.Dataset(matrix, labels.clicks, weight=weights, categorical_feature=categorical_columns)

    train, valid = lightgbm_dataset("train"), lightgbm_dataset("valid")
    parameters = {
        "objective": "binary",
        "learning_rate": config.rate,
        "num_leaves": config.leaves,
        "min_data_in_leaf": config.rows_per_leaf,
        **_REGULARISATION,
        "lambda_l1": config.l1 * len(train_set),
        "lambda_l2": _BASE_L2 + config.l2 * len(train_set),
        "seed": experiment.training.seed,
        "deterministic": True,
        "force_row_wise": True,
        "num_threads": usable_cpus(),
        "verbosity": -1,
    }
    stopping = lightgbm.early_stopping(_PATIENCE, verbose=False)
    booster = lightgbm.train(parameters, train, config.trees, [valid], callbacks=[stopping])
    logits: dict[Split, Floats] = {
        split: np.asarray(booster.predict(matrix, raw_score=True)) + np.log(experiment.data.negative_rate)
        for split, (matrix, _) in matrices.items()
        if split != "train"
    }
    return logits, partial(median_ms, partial(booster.predict, matrices["valid"][0][:SLATE_SIZE], num_threads=1))
