"""An experiment file in the making, and its text."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from clickscore.schema import Side


@dataclass
class DraftLine:
    name: str
    side: Side
    feature: dict[str, Any]
    left_out: str | None = None  # why
    is_undecided: bool = False  # left out only until the user says that it is known in time
    gain: float | None = None  # in AUC, if it is undecided
    doubt: str | None = None  # about a line that the user enabled

    @property
    def column(self) -> str:
        """The one that is read for it."""
        return str(self.feature.get("from", self.name))

    @property
    def entity(self) -> str:
        return self.column.rpartition(".")[0] and self.column.partition(".")[0]


@dataclass
class Draft:
    name: str
    data: dict[str, Any]
    entities: dict[str, dict[str, Any]] = field(default_factory=dict)
    lines: list[DraftLine] = field(default_factory=list)
    log_rows: int = 1
    bad_cells: list[str] = field(default_factory=list)  # in columns that are enabled

    def enabled(self, side: Side) -> list[DraftLine]:
        return [line for line in self.lines if line.side == side and not line.left_out]

    def used_entities(self) -> dict[str, dict[str, Any]]:
        used = {line.entity for line in self.lines if not line.left_out}
        used |= {self.entities[name]["key"].partition(".")[0] for name in used & self.entities.keys()}
        return {name: entity for name, entity in self.entities.items() if name in used}

    def text(self) -> str:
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
        if self.entities:
            parts.append("entities:  # joined from the table in training, and looked up by key in serving")
            used = self.used_entities()
            parts += [
                _entry(name, own, None if name in used else "no column of it is used")
                for name, own in self.entities.items()
            ]
        meanings = {
            "context": "the same for all ads in a request",
            "candidate": "differs from ad to ad",
            "bias": "learned from the log, and served at its default",
        }
        for side, meaning in meanings.items():
            if lines := sorted(
                (line for line in self.lines if line.side == side), key=lambda line: bool(line.left_out)
            ):
                parts.append(f"{side}:  # {meaning}")
                parts += [
                    _entry(line.name, line.feature if len(line.feature) > 1 else line.feature["type"], line.left_out)
                    for line in lines
                ]
        return "\n".join([*parts, "model: {type: xdeepfm}  # `clickscore compare` tries others", ""])


def _entry(name: str, value: object, left_out: str | None) -> str:
    entry = f"{_yaml(name)}: {_yaml(value)}"
    return f"  # {entry}  # {_yaml_comment(left_out)}" if left_out else f"  {entry}"


def _yaml_comment(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _yaml(value: object) -> str:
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
        each if each.isprintable() else f"\\U{ord(each):08x}" for each in json.dumps(value, ensure_ascii=False)
    )
