"""Gradient-boosted trees, by LightGBM: a baseline for `clickscore compare`, which is not served."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from clickscore_training.models.base import ModelConfig


class GBDTConfig(ModelConfig):
    """LightGBM's settings. It builds no PyTorch module: `compare` trains it on the encoded rows."""

    trees: PositiveInt = 2000  # at most
    leaves: Annotated[int, Field(ge=2)] = 63
    rate: PositiveFloat = 0.05  # the learning rate
    rows_per_leaf: PositiveInt = 100  # at least
