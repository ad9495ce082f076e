"""The rules that give raw values their meaning, for each bundle format."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from clickscore.schema import Feature, Schema
from clickscore.values import format1, lists
from clickscore.values.scalars import TextRule, canonical_text, key_text, mapping, number, plain_text
from clickscore.values.times import time_of
from clickscore.values.vectors import vector

Rule = Callable[[Any], Any]


@dataclass(frozen=True)
class Grammar:
    """The parsing rules of one bundle format. A bundle is always read by the rules that built its vocabulary."""

    category: TextRule
    key: TextRule
    members: Callable[..., list[str]]
    is_strict: bool  # whether ids that lost digits are refused, and Unicode's forms of a text are one

    @staticmethod
    def of(schema: Schema) -> "Grammar":
        """Return the grammar of a schema's bundle format."""
        return _FORMAT_1 if schema.format_version == 1 else CURRENT

    def rule(self, feature: Feature) -> Rule:
        """Return the function that parses a feature's raw value into a text, number, list of texts, time or vector.

        It gives None, or an empty list, for a missing value.
        """
        if feature.type == "list":
            rule = partial(self.members, separator=feature.separator, max_length=feature.max_length)
            return partial(rule, keep_nulls=True) if feature.keep_nulls else rule
        if feature.type == "timestamp":
            return partial(time_of, time_format=feature.format)
        if feature.type == "vector":
            return partial(vector, feature=feature)
        return number if feature.type == "number" else self.category

    @property
    def map(self) -> Rule:
        """The function that parses a user x ad map."""
        return partial(mapping, key=self.key)


CURRENT = Grammar(canonical_text, key_text, lists.members, is_strict=True)
_FORMAT_1 = Grammar(plain_text, plain_text, format1.members, is_strict=False)
