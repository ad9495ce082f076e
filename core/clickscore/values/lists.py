"""Parse lists: an array, separated text, or an array as Python, NumPy, R, Scala or SQL prints it."""

import ast
import re
import warnings
from itertools import accumulate, islice
from typing import Any

from clickscore.errors import BadValue, quote
from clickscore.schema import MAX_LIST_LENGTH
from clickscore.values.scalars import NULL_WORDS, PLAIN_NUMBER, canonical_text, parse_json

# In characters. A printed array is parsed member by member in Python, unlike JSON, so more lets one value take longer.
_MAX_PRINTED_LENGTH = 2**20
_CONSTRUCTORS = "array|tensor|set|frozenset|c|list|List|Array|Vector|ArraySeq|WrappedArray"
_OPENING = re.compile(rf"((?:{_CONSTRUCTORS})\(|ARRAY\[)|[\[({{]")
_EMPTY_IN_R = frozenset(f"{kind}(0)" for kind in ("character", "integer", "numeric", "logical"))
_CLOSING = {"[": "]", "(": ")", "{": "}"}
_DTYPE_SUFFIX = re.compile(r",\s*dtype=[^,]*$")
_QUOTED = r"""(?<!\\)(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_SPACED_MEMBER = re.compile(rf"(?:{_QUOTED}|{PLAIN_NUMBER.pattern}|None|nan|True|False)(?=\s|$)")  # as NumPy prints
_MEMBER = re.compile(rf"\s*+(?:np\.\w++\((?P<typed>{_QUOTED}|[^()]*+)\)|(?P<quoted>{_QUOTED}))\s*+(?:,|$)")
_WHOLE_WITH_POINT = re.compile(r"(?<=[0-9])\.(?=$|[eE])")  # NumPy's 12. and 1.e+05


def members(value: object, separator: str, max_length: int | None, keep_nulls: bool = False) -> list[str]:
    """Return the canonical text of a list's members.

    Missing ones are dropped, or with `keep_nulls` are empty text. `max_length` keeps the last of the rest.
    """
    items = split_list(value.strip(), separator) if isinstance(value, str) else value
    items = items if isinstance(items, list) else [items]
    check_length(len(items), max_length)
    if keep_nulls:
        return [canonical_text(item) or "" for item in items[-(max_length or 0) :]]
    if max_length and len(items) > max_length:
        return list(islice(filter(None, map(canonical_text, reversed(items))), max_length))[::-1]
    return list(filter(None, map(canonical_text, items)))


def check_length(length: int, max_length: int | None) -> None:
    """Raise BadValue for a list that is over the limit, unless its feature has a `max_length` to cut it to."""
    if max_length is None and length > MAX_LIST_LENGTH:
        raise BadValue(
            f"a list of {length:,} members is over the limit of {MAX_LIST_LENGTH:,}; "
            "shorten it, or give the feature a max_length"
        )


def split_list(text: str, separator: str) -> list[Any]:
    """Split a list that is written as text into its raw members."""
    if text in NULL_WORDS or text in _EMPTY_IN_R:
        return []
    opening = _OPENING.match(text)
    if not opening:
        return text.split(separator)
    if isinstance(parsed := parse_json(text), list):
        return parsed
    inside = _bracket_contents(text, opening.end())
    if inside is None or (text[0] == "(" and inside and "," not in inside):  # as in [new]|sale, or (not set)
        return text.split(separator)
    if opening[1] and inside[:1] in _CLOSING:  # as in array([1, 2], dtype=int32)
        return split_list(_DTYPE_SUFFIX.sub("", inside), separator)
    items = _printed_items(inside, separator)
    if items is None or (text[0] == "{" and re.search(r"""['"]:|: |=""", re.sub(_QUOTED, "''", inside))):
        raise _bad_list_error(text)
    return [item for item in items if item != "NA"] if text.startswith("c(") and '"NA"' not in text else items


def _bracket_contents(text: str, start: int) -> str | None:
    """Return what the bracket before `start` encloses, or None unless it closes at the end of the text."""
    if len(text) > _MAX_PRINTED_LENGTH:
        raise _bad_list_error(text)
    opening = text[start - 1]
    closing = _CLOSING[opening]
    tokens = re.finditer(rf"""(?<=[\[({{,\s])(?:{_QUOTED})(?=[\])}},\s])|[\{opening}\{closing}]""", text)
    brackets = [token for token in tokens if len(token[0]) == 1]
    depths = accumulate(1 if bracket[0] == opening else -1 for bracket in brackets)
    end = next((bracket.end() for bracket, depth in zip(brackets, depths, strict=True) if not depth), None)
    if end is None and opening != "(":
        raise _bad_list_error(text)
    return text[start:-1].strip() if end == len(text) else None


def _printed_items(inside: str, separator: str) -> list[str] | None:
    """Split the contents of a printed array. None for a list of lists, and for one that the printer shortened."""
    bare = re.sub(_QUOTED, "''", inside)
    if inside.startswith(("[", "{", "(")) or re.search(r"(^|[\s,])\.\.\.([\s,]|$)", bare):
        return None
    if "," not in bare and all(map(_SPACED_MEMBER.fullmatch, bare.split())):
        inside = ",".join(member[0] for member in _SPACED_MEMBER.finditer(inside))
    items, start = [], 0
    delimiter = "," if "," in inside or not separator.strip() else separator
    while start < len(inside):
        if member := _MEMBER.match(inside, start):
            items.append(_unquote(member["typed"] or member["quoted"] or ""))
            start = member.end()
        else:
            end = inside.find(delimiter, start) % (len(inside) + 1)  # -1, for none, becomes the text's end
            item, start = inside[start:end].strip(), end + len(delimiter)
            if item.startswith("["):
                return None
            if item != "undefined":  # Snowflake's null
                items.append(_WHOLE_WITH_POINT.sub(".0", item) if PLAIN_NUMBER.fullmatch(item) else item)
    return items


def _unquote(text: str) -> str:
    if not text.startswith(("'", '"')):
        return text
    if "\\" not in text:
        return text[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(ast.literal_eval(text)).encode().decode()
    except (SyntaxError, ValueError):
        raise _bad_list_error(text) from None


def _bad_list_error(text: str) -> BadValue:
    return BadValue(
        f'{quote(text)} is not one whole, flat list; write it as a JSON array such as ["a", "b"], or as separated text'
    )
