"""The whole experiment file: `clickscore.experiment`'s sections, and those on the model and its training."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, StringConstraints

from clickscore.config import BaseConfig, Share
from clickscore.experiment.file import read_sections
from clickscore.experiment.settings import ExperimentData, Rate
from clickscore.registry.repository import MODEL_NAME
from clickscore_training.models import AnyModel
from clickscore_training.models.memory import MAX_MEMORY_GB


class TrainingConfig(BaseConfig):
    """The `training` section. If `batch_size` or `embedding_l2` is None, it follows the size of the data."""

    epochs: PositiveInt = 20
    batch_size: Annotated[int, Field(ge=2)] | None = None
    seed: NonNegativeInt = 0
    learning_rate: PositiveFloat = 1e-3
    patience: PositiveInt = 2  # epochs in a row with no gain, before training stops
    embedding_l2: NonNegativeFloat | None = None
    min_count: PositiveInt = 2  # this and the next two are defaults for the features' own keys
    max_values: PositiveInt | None = None
    buckets: Annotated[int, Field(ge=2, le=10_000)] = 16
    hide: Annotated[Share, Field(le=0.25)] = 0.02  # the rate of feature dropout
    negative_rate: Rate = 1.0  # the share of the logged non-clicks that each epoch keeps
    recalibrate: bool = False  # shift the logits to match the validation rows' click rate
    refit: bool = True  # train again with the validation rows, if they were cut from the log's end
    warm_start: bool = False  # start from the served version's weights
    teacher: Annotated[str, StringConstraints(pattern=f"^{MODEL_NAME}(@[1-9][0-9]*)?$")] | None = None
    teacher_share: Rate = 0.7  # the weight of the teacher's scores against the labels
    sparse: bool = False  # update only the embeddings that a batch uses
    precision: Literal["float32", "bfloat16"] = "float32"
    max_memory_gb: PositiveFloat = MAX_MEMORY_GB


class ServingConfig(BaseConfig):
    """The `serving` section: how the model is exported."""

    precision: Literal["float32", "int8", "float16"] = "float32"


class Experiment(ExperimentData):
    """A whole experiment file. Each bundle stores one, so old bundles must still pass its validation."""

    model: AnyModel
    training: TrainingConfig = TrainingConfig()
    serving: ServingConfig = ServingConfig()

    def check_size(self) -> None:
        """Refuse a model that is estimated to need more than `training.max_memory_gb`.

        This is not part of validation, since a published version's settings must always open.
        """
        self.model.check_size(self.features, self.training.max_memory_gb, 2 if self.data.conversion else 1)


def read_experiment(path: Path, overrides: Iterable[str] = ()) -> Experiment:
    """Read and validate an experiment file. `overrides` are the KEY=VALUE texts of `--set`, with YAML values."""
    return Experiment.parse(read_sections(path, overrides), str(path))
