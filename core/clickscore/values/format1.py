"""Parse lists as format 1 bundles do. Their vocabularies hold the members that this gave, so it can never change."""

import re

from clickscore.values.lists import check_length
from clickscore.values.scalars import parse_json, plain_text

_QUOTED_MEMBER = re.compile(r"'([^']*)'|\"([^\"]*)\"|(-?[0-9][0-9.]*)")
_NUMBERS_ONLY = re.compile(r"\[[-0-9.\s]*\]")


def members(value: object, separator: str, max_length: int | None) -> list[str]:
    """Return the text of a list's members. Unlike the current rule, `max_length` counts missing members too."""
    if isinstance(value, str):
        text = value.strip()
        value = _parse_array(text) if text.startswith("[") and text.endswith("]") else text.split(separator)
    items = value if isinstance(value, list) else [value]
    check_length(len(items), max_length)
    return list(filter(None, map(plain_text, items[-max_length:] if max_length else items)))


def _parse_array(text: str) -> object:
    parsed = parse_json(text)
    if parsed is not None:
        return parsed
    if "'" in text:
        return ["".join(groups) for groups in _QUOTED_MEMBER.findall(text)]
    return text[1:-1].split("," if "," in text or not _NUMBERS_ONLY.fullmatch(text) else None)
