"""The `clickscore` command. Commands import what they need when they run, so that it starts quickly.

commands.py  `score` and `models`; the other commands are in clickscore_training.cli and clickscore_service.cli
options.py   options that several commands share
"""

import gc
import sys
from importlib import import_module

import typer

from clickscore.errors import ClickscoreError

# By name: the core must not depend on the packages that build on it.
_COMMAND_MODULES = ["clickscore_training.cli", "clickscore.cli.commands", "clickscore_service.cli"]
# New objects between collections. At Python's 700, an eighth of a short training goes to them, in imports and export;
# more keeps cycles for longer.
GC_THRESHOLD = 20_000


def build_app() -> typer.Typer:
    """Gather the commands of all three packages."""
    app = typer.Typer(
        help="Train click-through-rate models and serve them fast.",
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in _COMMAND_MODULES:
        app.add_typer(import_module(module).app)
    return app


def run(arguments: list[str]) -> int:
    """Run one command and return its exit status. A user's mistake is one line on stderr, and status 2."""
    try:
        return int(build_app()(arguments or ["--help"], "clickscore", standalone_mode=False) or 0)
    except typer.Abort:
        return 130
    except typer.TyperException as error:
        problem = error.format_message()
    except (ClickscoreError, OSError) as error:
        problem = str(error)
    print("error:", " ".join(problem.splitlines()), file=sys.stderr)
    return 2


def main() -> None:
    """The console script's entry point."""
    gc.set_threshold(GC_THRESHOLD)
    sys.exit(run(sys.argv[1:]))
