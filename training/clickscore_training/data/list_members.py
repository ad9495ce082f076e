"""Lists whose members are amounts, not names. As categories, 0.25 and 0.250001 would have nothing in common."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice

from clickscore.errors import InputError
from clickscore.schema import Schema
from clickscore.values.chunks import Chunk
from clickscore.values.grammar import CURRENT

_SAMPLED_LISTS, _SAMPLED_MEMBERS = 1000, 20_000
_MAX_NAMED_FRACTIONS = 50  # shoe sizes and star ratings are names, and few
# The group is the first decimals. Several numbers are a vector with another separator than the feature's.
_NUMBERS = re.compile(r"[-+0-9\s|;]*+(?:\.([0-9]++)[-+0-9.eE\s|;,]*+)?")
_WEIGHTED = re.compile(r"[^:=]++[:=] ?-?[0-9]*+\.([0-9]++)\S*")


class ListCheck:
    """Refuses such a feature as soon as the log has shown enough of its members, or else at `finish`."""

    def __init__(self, schema: Schema) -> None:
        self._rules = {
            name: CURRENT.rule(feature) for name, feature in schema.features.items() if feature.type == "list"
        }
        self._members: dict[str, list[str]] = {name: [] for name in self._rules}

    def add(self, chunk: Chunk) -> None:
        for name, members in list(self._members.items()):
            lists = map(self._rules[name], chunk.columns[name].drop_nulls().head(_SAMPLED_LISTS).to_list())
            members += islice(chain.from_iterable(lists), _SAMPLED_MEMBERS)
            if len(members) >= _SAMPLED_MEMBERS // 10:
                self._check(name)

    def finish(self) -> None:
        for name in list(self._members):
            self._check(name)

    def _check(self, name: str) -> None:
        if why := why_not_names([self._members.pop(name)]):
            raise InputError(f"'{name}' cannot be a list: {why}; leave it out, or write only names in it")


def why_not_names(lists: Iterable[list[str]]) -> str | None:
    counts = Counter(islice(chain.from_iterable(lists), _SAMPLED_MEMBERS))

    def are_amounts(pattern: re.Pattern[str], share: float) -> str | None:
        """An example, if members of this form are common, and too many or too fine to be names such as 10.5."""
        found = {text: match[1] or "" for text in counts if (match := pattern.fullmatch(text))}
        fine = [text for text, decimals in found.items() if len(decimals) > 1 or (decimals and text.startswith("-"))]
        is_precise = 2 * sum(len(found[text]) > 2 for text in fine) > len(found)
        is_common = sum(map(counts.__getitem__, found)) > share * counts.total()
        return fine[0][:60] if is_common and (is_precise or len(fine) > _MAX_NAMED_FRACTIONS) else None

    if example := are_amounts(_NUMBERS, 0.9):
        return f"it holds measurements such as {example}, as an embedding does, and not names"
    if example := are_amounts(_WEIGHTED, 0.5):
        return f"its members carry weights, as in {example}, so hardly any two are the same"
    return None
