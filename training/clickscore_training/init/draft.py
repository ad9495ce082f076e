"""The experiment file that `init` is building, and its text as commented YAML."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from clickscore.schema import Side


@dataclass
class DraftLine:
    """One feature's line in the file. It is enabled, or else written as a comment, with the reason."""

    name: str
    side: Side
    feature: dict[str, Any]  # its settings, as the file has them
    why_left_out: str | None = None  # None if it is enabled
    is_undecided: bool = False  # left out only until the user says that it is known before the ad is shown
    gain: float | None = None  # the AUC that it would add, if it is undecided
    warning: str | None = None  # why it would have been left out, had the user not enabled it

    @property
    def column(self) -> str:
        """The column that is read for it: its own name, or that of the map that it is looked up in."""
        return str(self.feature.get("from", self.name))

    @property
    def entity(self) -> str:
        """The ENTITY of a column that is named ENTITY.COLUMN, and otherwise empty."""
        return self.column.rpartition(".")[0] and self.column.partition(".")[0]


@dataclass
class Draft:
    """An experiment file's sections, which the steps of `init` amend in place."""

    name: str
    data: dict[str, Any]
    entities: dict[str, dict[str, Any]] = field(default_factory=dict)
    lines: list[DraftLine] = field(default_factory=list)
    conversion: str | None = None  # a column that may be one; it is proposed in a comment
    num_log_rows: int = 1  # stays 1 for a log that was not sampled
    bad_cells: list[str] = field(default_factory=list)  # error messages, about columns that are in use
    history: dict[str, str] = field(default_factory=dict)  # that section's settings, if there are history features

    def enabled(self, side: Side) -> list[DraftLine]:
        return [line for line in self.lines if line.side == side and not line.why_left_out]

    def used_entities(self) -> dict[str, dict[str, Any]]:
        """The entities that an enabled line reads, and those that they join through."""
        used = {line.entity for line in self.lines if not line.why_left_out}
        used |= {self.entities[name]["key"].partition(".")[0] for name in used & self.entities.keys()}
        return {name: entity for name, entity in self.entities.items() if name in used}

    def to_yaml(self) -> str:
        """The file's text. What is left out is commented out, so that enabling it is one edit."""
        cut = "the latest 10% of the rows" if "time" in self.data else "a random 10% of the rows"
        parts = [
            "# Proposed by `clickscore init`. To enable a line, remove its first '# '.",
            *(f"# Mend before training: {_yaml_comment(cell)}" for cell in dict.fromkeys(self.bad_cells)),
            "# Use only columns that are known before the ad is shown.",
            f"name: {_yaml(self.name)}",
            f"data:  # paths start from this file's folder; {cut} validate, unless you add `valid`",
            *(f"  {key}: {_yaml(value)}" for key, value in self.data.items()),
            "  # negative_rate: 0.05  # if only that share of the non-clicks was logged",
        ]
        if self.conversion:
            parts.append(_entry("conversion", self.conversion, "to predict it too, given a click"))
            if "time" in self.data:
                parts.append(_entry("conversion_delay", "7d", "how long a conversion may take to reach the log"))
        if self.entities:
            parts.append("entities:  # joined from the table in training, and looked up by key in serving")
            used = self.used_entities()
            parts += [
                _entry(name, settings, None if name in used else "no column of it is used")
                for name, settings in self.entities.items()
            ]
        if self.history:
            parts.append("history:  # `delay` is the wait for a click, plus the time between refreshes")
            parts += [f"  {key}: {value if key == 'delay' else _yaml(value)}" for key, value in self.history.items()]
        meanings = {
            "context": "the same for all ads in a request",
            "candidate": "differs from ad to ad",
            "bias": "learned from the log, and served at its default",
        }
        for side, meaning in meanings.items():
            lines = [line for line in self.lines if line.side == side]
            lines.sort(key=lambda line: bool(line.why_left_out))  # enabled ones first
            if lines:
                parts.append(f"{side}:  # {meaning}")
                parts += [
                    _entry(
                        line.name, line.feature if len(line.feature) > 1 else line.feature["type"], line.why_left_out
                    )
                    for line in lines
                ]
        return "\n".join([*parts, "model: {type: xdeepfm}  # `clickscore compare` tries others", ""])


def _entry(name: str, value: object, why_left_out: str | None) -> str:
    """One line of a section, commented out if there is a reason to leave it out."""
    entry = f"{_yaml(name)}: {_yaml(value)}"
    return f"  # {entry}  # {_yaml_comment(why_left_out)}" if why_left_out else f"  {entry}"


def _yaml_comment(text: str) -> str:
    """Text that is safe in a comment, which a line break would end."""
    return "".join(char if char.isprintable() else " " for char in text)


def _yaml(value: object) -> str:
    """A value as YAML on one line. Text is quoted unless YAML is sure to read it back as the same text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_yaml, value)) + "]"
    is_plain = isinstance(value, str) and re.fullmatch(
        r"(?!(?i:yes|no|on|off|true|false|null)$)(\.\./|/|[A-Za-z_])[\w./-]*", value
    )
    if is_plain:
        return str(value)
    return "".join(
        char if char.isprintable() else f"\\U{ord(char):08x}" for char in json.dumps(value, ensure_ascii=False)
    )
