"""Lists whose members are amounts, not names. As categories, 0.25 and 0.250001 would have nothing in common."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain, islice

from clickscore.data.chunks import Chunk
from clickscore.data.grammar import CURRENT
from clickscore.data.values import PLAIN_NUMBER
from clickscore.errors import InputError
from clickscore.schema import Schema

_SAMPLED_LISTS, _SAMPLED_MEMBERS = 1000, 20_000
_MAX_NAMED_FRACTIONS = 50  # shoe sizes and star ratings are names, and few
_WEIGHTED = re.compile(r".+[:=] ?-?[0-9]*\.[0-9]+([eE][+-]?[0-9]+)?")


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
    numbers = {text: count for text, count in counts.items() if PLAIN_NUMBER.fullmatch(text)}
    fractions = {text: count for text, count in numbers.items() if not text.isalnum() and float(text) % 1}
    if sum(numbers.values()) > 0.9 * counts.total() and (
        len(fractions) > _MAX_NAMED_FRACTIONS or 2 * sum(fractions.values()) > counts.total()
    ):
        return f"it holds measurements such as {next(iter(fractions))}, as an embedding does, and not names"
    weighted = {text: count for text, count in counts.items() if _WEIGHTED.fullmatch(text)}
    if 2 * sum(weighted.values()) > counts.total():
        return f"its members carry weights, as in {next(iter(weighted))[:60]}, so hardly any two are the same"
    return None
