"""The experiments that `--models` and `--grid` ask for."""

import json
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from clickscore.errors import InputError
from clickscore.experiment.file import parse_yaml
from clickscore_training.config import Experiment, read_experiment


def variants(config: Path, overrides: Sequence[str], models: str | None, grid: Sequence[str]) -> dict[str, Experiment]:
    """Returns an experiment, by its label, for each combination of a model type and the grid's values.

    A named model has its defaults, unless it is the file's own type. `--set` and `--grid` then apply to all.
    """
    file_type = read_experiment(config).model.type
    types = list(dict.fromkeys(name.strip() for name in (models or file_type).split(",")))
    experiments = {}
    for model_type, *choices in product(types, *map(_parse_grid_option, grid)):
        model_override = [] if model_type == file_type else [f"model={json.dumps({'type': model_type})}"]
        label = " ".join([model_type, *(choice.removeprefix("model.").removeprefix("training.") for choice in choices)])
        experiments[label] = read_experiment(config, [*model_override, *overrides, *choices])
    if len({experiment.data for experiment in experiments.values()}) > 1:
        raise InputError("--grid cannot vary 'data': every model must be measured on the same rows")
    return experiments


def _parse_grid_option(option: str) -> list[str]:
    """Turns KEY=A,B into the overrides KEY=A and KEY=B."""
    key, equals, text = option.partition("=")
    values = parse_yaml(f"[{text}]", f"--grid {key}")
    if not equals or not values:
        raise InputError(f"--grid takes KEY=VALUE,VALUE,... such as model.dim=8,16; got '{option}'")
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for value in values]
