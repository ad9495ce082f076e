"""Commands that need only a repository: `score` and `models`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from clickscore.cli.options import DEFAULT_REPOSITORY, DeviceName, ModelName, RepositoryPath, Tables

if TYPE_CHECKING:
    from clickscore.registry.operations import RolloutCommands

app = Typer()
models = Typer(help="See and steer which versions are served.")
app.add_typer(models, name="models")

Version = Annotated[int, Argument(metavar="VERSION", min=1)]


@app.command()
def score(
    name: ModelName,
    file: Annotated[str, Argument(metavar="FILE", help="The rows to score: a file, a folder or a glob.")],
    out: Annotated[Path, Option(help="The file to write: .csv, .tsv or .jsonl, perhaps with .gz; or .parquet.")],
    keep: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Copy this column of FILE to the output. Repeat for more.")
    ] = None,
    version: Annotated[int | None, Option(min=1, help="Default: the served version.")] = None,
    table: Tables = None,
    history: Annotated[
        list[str] | None, Option(metavar="LOG", help="The click log that history features count. Repeat for more.")
    ] = None,
    device: DeviceName = "auto",
    repository: RepositoryPath = DEFAULT_REPOSITORY,
) -> None:
    """Write a click probability for each row of a file, and a conversion's if the model has it."""
    from clickscore.progress import say
    from clickscore.scoring import load
    from clickscore.tables.joins import parse_table_options

    model = load(name, version, repository, device)
    num_rows = model.score_to_file(file, parse_table_options(table or []), out, keep or [], history or [])
    say(f"wrote {num_rows:,} scores from {name} version {model.version} to {out}")


@models.command("list")
def list_versions(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Default: every model.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    repository: RepositoryPath = DEFAULT_REPOSITORY,
) -> None:
    """Show each version's state, and why it is held or refused."""
    from clickscore.registry.listing import format_listing
    from clickscore.registry.repository import Repository

    print(format_listing(Repository(repository), name, as_json))


def _rollout_commands(repository: str, name: str) -> "RolloutCommands":
    from clickscore.registry.operations import RolloutCommands
    from clickscore.registry.repository import Repository

    return RolloutCommands(Repository(repository), name)


@models.command()
def promote(name: ModelName, version: Version, repository: RepositoryPath = DEFAULT_REPOSITORY) -> None:
    """Release a held, withdrawn, canary or shadow version."""
    print(_rollout_commands(repository, name).promote(version))


@models.command()
def rollback(name: ModelName, repository: RepositoryPath = DEFAULT_REPOSITORY) -> None:
    """Withdraw the served version. Later versions still go live."""
    print(_rollout_commands(repository, name).rollback())


@models.command()
def pin(name: ModelName, version: Version, repository: RepositoryPath = DEFAULT_REPOSITORY) -> None:
    """Serve this version, whatever is published later."""
    print(_rollout_commands(repository, name).pin(version))


@models.command()
def unpin(name: ModelName, repository: RepositoryPath = DEFAULT_REPOSITORY) -> None:
    """Follow the newest good version again."""
    print(_rollout_commands(repository, name).pin(None))


@models.command()
def canary(
    name: ModelName,
    version: Version,
    percent: Annotated[float, Argument(metavar="PERCENT", min=0, max=100, help="0 ends the canary.")],
    repository: RepositoryPath = DEFAULT_REPOSITORY,
) -> None:
    """Send a share of traffic to a version."""
    print(_rollout_commands(repository, name).canary(version, percent))


@models.command()
def shadow(
    name: ModelName,
    version: Version,
    stop: Annotated[bool, Option("--stop", help="End the shadow.")] = False,
    repository: RepositoryPath = DEFAULT_REPOSITORY,
) -> None:
    """Also score requests with a version, and report the difference in the metrics."""
    print(_rollout_commands(repository, name).shadow(version, stop))


@models.command()
def repair(
    name: ModelName,
    pin: Annotated[int | None, Option(metavar="VERSION", min=1, help="Needed if there is no backup.")] = None,
    repository: RepositoryPath = DEFAULT_REPOSITORY,
) -> None:
    """Restore a damaged or deleted state.json from its backup."""
    print(_rollout_commands(repository, name).repair(pin))


@models.command()
def prune(
    name: ModelName,
    keep: Annotated[int, Option(min=0, help="How many of the newest versions to keep.")],
    repository: RepositoryPath = DEFAULT_REPOSITORY,
) -> None:
    """Delete old versions, except the served one, the one before it, and a pin, canary or shadow."""
    print(_rollout_commands(repository, name).prune(keep))
