"""`clickscore.train`, the Python API for training.

At import this module needs nothing of the `train` extra, so that it can say when that is missing.
"""

import json
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, cast

from clickscore.errors import InputError
from clickscore_training.result import Published

_EXTRA_MODULES = ("torch", "matplotlib", "onnxscript", "safetensors", "sklearn", "yaml")


def require_extra() -> None:
    """Raises InputError, with the command to run, if the `train` extra is not installed."""
    if absent := [module for module in _EXTRA_MODULES if find_spec(module) is None]:
        raise InputError(
            f"training needs the extra clickscore[train] ({absent[0]} is not installed); "
            "in a checkout, run: pip install '.[train]'"
        )


def train(
    config: str | Path,
    overrides: Mapping[str, object] | None = None,
    *,
    repository: str | Path = "models",
    hold: bool = False,
    force: bool = False,
    device: Literal["auto", "cpu", "cuda"] = "auto",
) -> Published:
    """Trains a model and publishes it as a new version, as `clickscore train` does.

    `overrides` are like `--set`: {"model.dim": 16}. A version that fails a quality gate is returned as held; that
    raises nothing.
    """
    require_extra()
    from clickscore_training import pipeline

    assignments = [f"{key}={json.dumps(value, default=str)}" for key, value in (overrides or {}).items()]
    published = pipeline.train(Path(config), assignments, repository, hold=hold, force=force, device=device)
    return cast(Published, published)  # None only in the other ranks of a `torchrun`
