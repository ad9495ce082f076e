"""Read an experiment file's YAML, and apply the overrides of `--set`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from clickscore.errors import InputError


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key, and keeps keys as text so that a column may be `no` or `2024`."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        written = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in written:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' appears twice", problem_mark=key.start_mark)
                written.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


def parse_yaml(text: str | bytes, where: str) -> Any:
    """Parse YAML, or raise an `InputError` of one line that starts with `where`."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{where} is not YAML text: {error}") from None


def read_sections(path: Path, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """Read an experiment file, unvalidated. `overrides` are the KEY=VALUE texts of `--set`, with YAML values."""
    content = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise InputError(f"{path} is not an experiment file: it needs name, data, candidate and model")
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as model.dim=16; got '{override}'")
        _set_key(content, key.strip(), parse_yaml(value, f"--set {key}"))
    return content


def _set_key(section: dict[str, Any], key: str, value: object, holds_features: bool = False) -> None:
    """Set a dotted key such as model.dim in a section, creating the sections on its way.

    A feature's name may itself hold dots. So the longest existing name that starts the key wins, and in a section that
    `holds_features`, a key that starts with none is a new feature's whole name.
    """
    existing = [name for name in section if key == name or key.startswith(f"{name}.")]
    head = max(existing, key=len, default=key if holds_features else key.partition(".")[0])
    if head == key:
        section[key] = value
        return
    inner = section.get(head)
    if isinstance(inner, str):  # the short way to write a type, as in `model: lr`
        section[head] = {"type": inner}
    else:  # a copy, since a YAML alias may share it with another section
        section[head] = dict(inner) if isinstance(inner, dict) else {}
    _set_key(section[head], key[len(head) + 1 :], value, head in ("context", "candidate", "bias"))
