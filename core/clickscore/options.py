"""Command-line options that several commands share."""

from typing import Annotated, Literal

from typer import Argument, Option

DEFAULT_REPOSITORY = "models"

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
DeviceName = Annotated[Literal["auto", "cpu", "cuda"], Option("--device", help="auto uses CUDA if it works.")]
