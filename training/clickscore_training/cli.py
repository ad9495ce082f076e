"""The commands that need the `train` extra: demo, init, train and compare.

Each imports what it needs when it runs, so that the other commands start quickly and work without the extra.
"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from clickscore.cli.options import (
    DEFAULT_REPOSITORY,
    ColumnNames,
    Config,
    DeviceName,
    Overrides,
    RepositoryPath,
    Tables,
    TimeFormat,
    Work,
)
from clickscore.errors import InputError
from clickscore_training.api import require_extra

app = Typer()

HELD_STATUS = 3  # the exit status of `train` when a quality gate holds the version


@app.command()
def demo(
    port: Annotated[int, Option(min=1, max=65535)] = 8000,
    folder: Annotated[Path | None, Option(help="Keep the files in this new folder. Default: a temporary one.")] = None,
) -> None:
    """Train on a synthetic ad log, serve the model, and print a request to try."""
    require_extra()
    from clickscore_training.demo import run_demo

    raise Exit(run_demo(port, folder))


@app.command()
def init(
    log: Annotated[str, Argument(metavar="LOG", help="The click log: a file, a folder or a glob.")],
    label: Annotated[str, Option(metavar="COLUMN", help="The column that says whether the ad was clicked.")],
    table: Tables = None,
    name: Annotated[str | None, Option(help="The model's name. Default: from --out, or from the log's path.")] = None,
    out: Annotated[Path | None, Option(help="The experiment file to write. Default: NAME.yaml.")] = None,
    enable: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="It is known before the ad is shown. Repeat for more.")
    ] = None,
    time: Annotated[str | None, Option(metavar="COLUMN", help="When the ad was shown. Default: found.")] = None,
    time_format: TimeFormat = None,
    columns: ColumnNames = None,
    table_columns: Annotated[list[str] | None, Option(metavar="ENTITY=A,B,C", help="The same for a table.")] = None,
    history: Annotated[bool, Option("--history", help="Also count features from the log's earlier rows.")] = False,
) -> None:
    """Look at a log and its tables, and write an experiment file that trains as it stands."""
    require_extra()
    from clickscore.tables.joins import parse_table_options
    from clickscore_training.init.command import InitOptions, write_draft

    column_lists = parse_table_options(table_columns or [], "--table-columns takes ENTITY=A,B,C")
    names = {entity: listed.split(",") for entity, listed in column_lists.items()}
    stated = InitOptions(time, time_format, columns.split(",") if columns else None, names, enable or (), history)
    print(write_draft(log, label, parse_table_options(table or []), name, out, stated))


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
    require_extra()
    from clickscore.progress import say
    from clickscore_training import pipeline
    from clickscore_training.result import format_json, format_text

    result = pipeline.train(config, overrides or [], repository, hold=hold, force=force, device=device, work=work)
    if result is None:
        return
    for reason in result.failed_gates:
        say(f"held: {reason}")
    print(format_json(result) if as_json else format_text(result))
    if result.failed_gates:
        raise Exit(HELD_STATUS)


@app.command()
def compare(
    config: Config,
    models: Annotated[str | None, Option(metavar="A,B,C", help="Model types. Default: the file's.")] = None,
    grid: Annotated[list[str] | None, Option(metavar="KEY=V1,V2", help="Try each value. Repeat for more keys.")] = None,
    seeds: Annotated[int, Option(min=1, help="Runs of each model.")] = 10,
    overrides: Overrides = None,
    user: Annotated[str | None, Option(metavar="COLUMN", help="For per-user AUC. Default: the context's key.")] = None,
    out: Annotated[
        Path | None, Option(help="The HTML page; JSON goes beside it. Default: NAME-comparison.html.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    device: DeviceName = "auto",
    work: Work = None,
    repository: RepositoryPath = DEFAULT_REPOSITORY,
) -> None:
    """Train several models or settings, and compare their accuracy and latency. Publishes nothing."""
    require_extra()
    import json
    import textwrap
    from dataclasses import asdict

    from clickscore.progress import format_table, say
    from clickscore.registry.repository import Repository
    from clickscore_training.compare import runner
    from clickscore_training.compare.variants import variants
    from clickscore_training.reports.comparison import comparison_legend, comparison_page, comparison_table

    experiments = variants(config, overrides or [], models, grid or [])
    out = out or Path(f"{next(iter(experiments.values())).name}-comparison.html")
    if out.suffix != ".html" or not out.parent.is_dir():
        raise InputError(f"--out must name an .html file in a folder that exists; got {out}")
    comparison = runner.compare(experiments, config.parent, Repository(repository), seeds, user, device, work)
    content = json.dumps(asdict(comparison))
    if as_json:
        print(content)
    else:
        print(format_table(comparison_table(comparison)), textwrap.fill(comparison_legend(comparison), 100), sep="\n\n")
    out.with_suffix(".json").write_text(content)
    out.write_text(comparison_page(comparison), encoding="utf-8")
    say(f"wrote {out} and {out.with_suffix('.json')}")
