"""Command-line options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

DEFAULT_REPOSITORY = "models"

Config = Annotated[Path, Argument(metavar="CONFIG", help="The experiment file.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a setting, such as model.dim=16.")
]
Work = Annotated[
    Path | None,
    Option(envvar="CLICKSCORE_WORK", help="For encoded rows, checkpoints and history. Default: ~/.cache/clickscore."),
]
ModelName = Annotated[str, Argument(metavar="NAME", help="The model's name.")]
RepositoryPath = Annotated[
    str,
    Option(
        "--repository",
        envvar="CLICKSCORE_REPOSITORY",
        metavar="PATH",
        help="The folder of models, or s3://BUCKET/PREFIX.",
    ),
]
Tables = Annotated[
    list[str] | None, Option("--table", metavar="ENTITY=FILE", help="An entity's table. Repeat for each.")
]
TimeFormat = Annotated[
    str | None,
    Option(metavar="FORMAT", help="How the time is written: a pattern such as %y%m%d%H, epoch_s, epoch_ms or excel."),
]
ColumnNames = Annotated[str | None, Option(metavar="A,B,C", help="The columns' names, for a file with no header.")]
DeviceName = Annotated[Literal["auto", "cpu", "cuda"], Option("--device", help="auto uses CUDA if it works.")]
