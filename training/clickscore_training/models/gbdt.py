"""Gradient-boosted trees, by LightGBM: a baseline for `clickscore compare`, which is not served."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from clickscore_training.models.base import ModelConfig


class GBDTConfig(ModelConfig):
    trees: PositiveInt = 2000
    leaves: Annotated[int, Field(ge=2)] = 63
    rate: PositiveFloat = 0.05
    rows_per_leaf: PositiveInt = 100
