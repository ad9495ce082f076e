"""Console output. Progress goes to stderr: bars on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn, TimeElapsedColumn

_SECONDS_BETWEEN_LINES = 30  # without a terminal; more keeps a log short, and less shows a stall sooner


def say(line: str) -> None:
    """Print a line on stderr, at once."""
    print(line, file=sys.stderr, flush=True)


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show the progress of a task. Yields a function to call with the number of rows done since its last call."""
    if sys.stderr.isatty():
        columns = [
            *Progress.get_default_columns(),
            TextColumn("{task.completed:,} rows"),
            TimeElapsedColumn(),
        ]
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=total)
            yield lambda num_rows: bar.advance(task, num_rows)
        return
    done, last_line = 0, time.monotonic()

    def advance(num_rows: int) -> None:
        nonlocal done, last_line
        done += num_rows
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"{label}: {done:,}{f' of {total:,}' if total else ''} rows")

    yield advance


def format_table(rows: list[list[str]]) -> str:
    """Format a table as lines with aligned columns, which are never wrapped or cut."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
