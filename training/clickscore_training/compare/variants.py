"""The experiments that `--models` and `--grid` ask for."""

import json
from collections.abc import Sequence
from itertools import product
from pathlib import Path

from clickscore.errors import InputError
from clickscore_training.config import Experiment, parse_yaml, read_experiment


def variants(config: Path, overrides: Sequence[str], models: str | None, grid: Sequence[str]) -> dict[str, Experiment]:
    """A named model has its defaults, unless it is the file's own type. `--set` and `--grid` then apply to all."""
    own_type = read_experiment(config).model.type
    types = list(dict.fromkeys(name.strip() for name in (models or own_type).split(",")))
    named = {}
    for kind, *choices in product(types, *map(_axis, grid)):
        chosen = [] if kind == own_type else [f"model={json.dumps({'type': kind})}"]
        label = " ".join([kind, *(choice.removeprefix("model.").removeprefix("training.") for choice in choices)])
        named[label] = read_experiment(config, [*chosen, *overrides, *choices])
    if len({experiment.data for experiment in named.values()}) > 1:
        raise InputError("--grid cannot vary 'data': every model must be measured on the same rows")
    return named


def _axis(option: str) -> list[str]:
    key, equals, text = option.partition("=")
    values = parse_yaml(f"[{text}]", f"--grid {key}")
    if not equals or not values:
        raise InputError(f"--grid takes KEY=VALUE,VALUE,... such as model.dim=8,16; got '{option}'")
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for value in values]
