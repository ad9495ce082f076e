"""Commands that need the `train` extra."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from clickscore.errors import InputError
from clickscore.options import DEFAULT_REPOSITORY, DeviceName, RepositoryPath

app = Typer()

HELD_STATUS = 3
_EXTRA_MODULES = ("torch", "onnxscript", "safetensors", "sklearn", "yaml")

Config = Annotated[Path, Argument(metavar="CONFIG", help="The experiment file.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting, such as model.dim=16.")
]
Work = Annotated[
    Path | None,
    Option(envvar="CLICKSCORE_WORK", help="Where encoded rows and checkpoints go. Default: ~/.cache/clickscore."),
]


def _require_extra() -> None:
    if absent := [module for module in _EXTRA_MODULES if find_spec(module) is None]:
        raise InputError(
            f"training needs the extra clickscore[train] ({absent[0]} is not installed); "
            "in a checkout, run: pip install '.[train]'"
        )


@app.command()
def demo(
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    folder: Annotated[Path | None, Option(help="Keep the files in this new folder. Default: a temporary one.")] = None,
) -> None:
    """Train on a synthetic ad log, serve the model, and print a request to try."""
    _require_extra()
    from clickscore_training.demo import run_demo

    raise Exit(run_demo(port, folder))


@app.command()
def train(
    config: Config,
    overrides: Overrides = None,
    hold: Annotated[bool, Option("--hold", help="Publish, but take no traffic until promoted.")] = False,
    force: Annotated[bool, Option("--force", help="Skip the quality gates.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False,
    device: DeviceName = "auto",
    work: Work = None,
    repository: RepositoryPath = DEFAULT_REPOSITORY,
) -> None:
    """Train a model and publish it as a new version. Exits with 3 if a quality gate holds it."""
    _require_extra()
    from clickscore.bundles.repository import Repository
    from clickscore.progress import say
    from clickscore_training import pipeline, summary
    from clickscore_training.config import read_experiment

    experiment = read_experiment(config, overrides or [])
    result = pipeline.train(
        experiment, config.parent, Repository(repository), hold=hold, force=force, device=device, work=work
    )
    for reason in result.failed_gates:
        say(f"held: {reason}")
    print(summary.as_json(result) if as_json else summary.as_text(result))
    if result.failed_gates:
        raise Exit(HELD_STATUS)
