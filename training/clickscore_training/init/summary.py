"""What `clickscore init` prints: first what the user must decide, then what was decided for them."""

import shlex
from collections.abc import Mapping
from pathlib import Path

from clickscore.progress import format_table
from clickscore_training.init.draft import Draft


def summarize(draft: Draft, tables: Mapping[str, str], out: Path) -> str:
    """The text to print for a draft that was saved as `out`. It ends with the commands to run next."""
    left_out = [line for line in draft.lines if line.why_left_out]
    undecided = sorted((line for line in left_out if line.is_undecided), key=lambda line: -(line.gain or 0))
    gains = [
        ["", line.name, "" if line.gain is None else f"{line.gain:+z.3f}", line.why_left_out or ""]
        for line in undecided
    ]
    options = [part for entity in draft.used_entities() for part in ("--table", f"{entity}={tables[entity]}")]
    commands = [["train", str(out)], ["serve", *options]]
    if draft.history:
        commands[1:] = [["features", "refresh", str(out), "--out", "history"], [*commands[1], "--history", "history"]]
    sections = {
        "Undecided, by the AUC that each adds to a quick model. Use --enable COLUMN, or edit the file:": (
            format_table(gains).splitlines()
        ),
        "Left out:": [f"  {line.name}: {line.why_left_out}" for line in left_out if not line.is_undecided],
        "Enabled as you asked, although:": [f"  {line.name}: {line.warning}" for line in draft.lines if line.warning],
        "Mend these before you train:": [f"  {cell}" for cell in dict.fromkeys(draft.bad_cells)],
        "Read it, then:": [f"  {shlex.join(['clickscore', *command])}" for command in commands],
    }
    num_context, num_candidate = len(draft.enabled("context")), len(draft.enabled("candidate"))
    headline = (
        f"wrote {out}: {num_context} context and {num_candidate} candidate features, "
        f"and {len(left_out)} columns left out"
    )
    if "time" in draft.data:
        headline += f"; the log's time is {draft.data['time']}"
    return "\n".join([headline, *(text for title, lines in sections.items() if lines for text in [title, *lines])])
