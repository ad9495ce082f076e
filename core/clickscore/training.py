"""The way from the core to training, which is an extra and is imported only when it is used."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from clickscore.errors import InputError

_EXTRA_MODULES = ("torch", "matplotlib", "onnxscript", "safetensors", "sklearn", "yaml")


@dataclass(frozen=True)
class Published:
    name: str
    version: int
    held: bool
    failed_gates: list[str]
    trained_until: datetime | None
    metrics: dict[str, Any]


def require_extra() -> None:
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
    """As `clickscore train`. `overrides` are like `--set`: {"model.dim": 16}."""
    require_extra()
    assignments = [f"{key}={json.dumps(value, default=str)}" for key, value in (overrides or {}).items()]
    pipeline = import_module("clickscore_training.pipeline")
    published: Published = pipeline.train(Path(config), assignments, repository, hold=hold, force=force, device=device)
    return published
