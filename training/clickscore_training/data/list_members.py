"""Refuses list features whose members are continuous amounts, such as an embedding's.

A list's members are categories, so 0.25 and 0.250001 would have nothing in common and the model would learn nothing.
"""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice

from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore.values.chunks import Chunk
from clickscore.values.grammar import CURRENT

# The most lists of a chunk, and the most members, that are looked at. More is more representative, and slower.
_SAMPLED_LISTS, _SAMPLED_MEMBERS = 1000, 20_000
# Members that are enough to decide on before the log's end. More decides more surely, and fewer reports sooner.
_ENOUGH_MEMBERS = _SAMPLED_MEMBERS // 10
# Distinct fractions that still count as categories, as shoe sizes and prices on a scale do. More passes coarse
# embeddings, and fewer refuses long scales.
_MAX_CATEGORICAL_FRACTIONS = 50
# The shares of the members that must match each pattern. More misses mixed lists, and less refuses lists of names
# that hold some numbers.
_MIN_NUMBERS_SHARE, _MIN_WEIGHTED_SHARE = 0.9, 0.5

# In both patterns, the group is the first number's decimals.
# A number, or several: a vector with another separator than the feature's.
_NUMBERS = re.compile(r"[-+0-9\s|;]*+(?:\.([0-9]++)[-+0-9.eE\s|;,]*+)?")
# A name with a weight, as in tag:0.93.
_WEIGHTED = re.compile(r"[^:=]++[:=] ?-?[0-9]*+\.([0-9]++)\S*")


class ListCheck:
    """Checks each list feature once: as soon as the log has shown enough of its members, or else at `finish`."""

    def __init__(self, schema: Schema) -> None:
        self._parsers = {
            name: CURRENT.rule(feature)
            for name, feature in schema.features.items()
            if feature.type == "list" and name not in schema.history_features
        }
        self._members: dict[str, list[str]] = {name: [] for name in self._parsers}  # of the features still unchecked

    def add(self, chunk: Chunk) -> None:
        """Sample a chunk's members. Raises `InputError` if a feature's turn out to be amounts."""
        for name, members in list(self._members.items()):
            lists = map(self._parsers[name], chunk.columns[name].drop_nulls().head(_SAMPLED_LISTS).to_list())
            members += islice(chain.from_iterable(lists), _SAMPLED_MEMBERS)
            if len(members) >= _ENOUGH_MEMBERS:
                self._check(name)

    def finish(self) -> None:
        """Check the features that had too few members to be checked earlier."""
        for name in list(self._members):
            self._check(name)

    def _check(self, name: str) -> None:
        if why := why_not_categorical([self._members.pop(name)]):
            raise InputError(f"'{name}' cannot be a list: {why}")


def why_not_categorical(lists: Iterable[list[str]]) -> str | None:
    """The reason why these lists' members cannot be categories, and the remedy; None if they can."""
    counts = Counter(islice(chain.from_iterable(lists), _SAMPLED_MEMBERS))
    if example := _example_of_amounts(counts, _NUMBERS, _MIN_NUMBERS_SHARE):
        return (
            f"it holds measurements such as {example}, as an embedding does, and not names; "
            "if every row has as many, make it {type: vector, size: N}"
        )
    if example := _example_of_amounts(counts, _WEIGHTED, _MIN_WEIGHTED_SHARE):
        return f"its members carry weights, as in {example}, so hardly any two are the same; write only the names in it"
    return None


def holds_measurements(lists: Iterable[list[str]]) -> bool:
    """Whether these lists' members are continuous amounts, as an embedding's are."""
    counts = Counter(islice(chain.from_iterable(lists), _SAMPLED_MEMBERS))
    return _example_of_amounts(counts, _NUMBERS, _MIN_NUMBERS_SHARE) is not None


def _example_of_amounts(counts: Counter[str], pattern: re.Pattern[str], min_share: float) -> str | None:
    """A member that matches the pattern, if such members are common, and too many or too precise to be categories."""
    decimals_of = {text: match[1] or "" for text in counts if (match := pattern.fullmatch(text))}
    # One decimal, as in 10.5, may well be a size or a version, unless it is negative.
    fractions = [
        text for text, decimals in decimals_of.items() if len(decimals) > 1 or (decimals and text.startswith("-"))
    ]
    is_precise = 2 * sum(len(decimals_of[text]) > 2 for text in fractions) > len(decimals_of)
    is_common = sum(map(counts.__getitem__, decimals_of)) > min_share * counts.total()
    return fractions[0][:60] if is_common and (is_precise or len(fractions) > _MAX_CATEGORICAL_FRACTIONS) else None
