"""Proposes history features: the user's, the ad's, and the user's with what best describes an ad."""

import re

from clickscore.errors import InputError
from clickscore.history_schema import HistorySettings
from clickscore.schema import Side
from clickscore.values.names import fold_name
from clickscore_training.init.draft import Draft, DraftLine
from clickscore_training.init.gains import GainEstimator

_USER_WINDOWS = (None, "1d", "1h")  # taste, today and this visit; more cost a request only two numbers each
# Distinct values up to which a column of the context is a placement, and one of the candidate a topic. With more, a
# user seldom meets the same value twice; with fewer, useful columns are passed over.
_MAX_PLACEMENTS, _MAX_TOPICS = 50, 500
_NUM_TOPICS = 2  # more find more of a user's taste, and each is one more map to read for a request


def propose_history(draft: Draft, estimator: GainEstimator) -> None:
    """Add enabled lines to a draft. `estimator` has sampled its features, and ranks those to count by."""
    if "time" not in draft.data:
        raise InputError("--history counts earlier rows, and no column of the log seems to be its time; give --time")
    sides = {line.name: line.side for line in draft.lines if not line.why_left_out and line.name in estimator.names}
    types = {line.name: line.feature["type"] for line in draft.lines if "from" not in line.feature}
    sizes = {name: estimator.num_distinct(name) for name in sides if types.get(name) in ("category", "list")}
    gains = estimator.estimate(sizes, without=estimator.names)
    ranked = sorted(sizes, key=lambda name: -gains.get(name, 0))
    entity_keys = [entity["key"] for entity in draft.entities.values()]

    def identifier(side: Side) -> str | None:
        """The side's first entity key, or else its category with the most values."""
        names = sorted(
            (name for name in sizes if sides[name] == side and types[name] == "category"), key=sizes.__getitem__
        )
        return next((name for name in [*entity_keys, *reversed(names)] if name in names), None)

    def best(side: Side, low: int, high: float, kinds: tuple[str, ...] = ("category",)) -> list[str]:
        """The side's other columns with so many values, by how much each says of clicks."""
        others = [name for name in ranked if sides[name] == side and name not in (user, ad) and types[name] in kinds]
        return [name for name in others if low <= sizes[name] <= high]

    user, ad = identifier("context"), identifier("candidate")
    placements = [name for name in best("context", 2, _MAX_PLACEMENTS) if name.partition(".")[0] not in draft.entities]
    owners = best("candidate", _MAX_TOPICS + 1, float("inf"))[:1]  # such as an advertiser
    topics = best("candidate", 2, _MAX_TOPICS, ("category", "list"))[:_NUM_TOPICS]
    num_lines = len(draft.lines)
    if user:
        for window in _USER_WINDOWS:
            _add_counts(draft, "context", [user], window)
        for placement in placements[:1]:
            _add_counts(draft, "context", [user, placement])
        for column in topics + owners:
            _add_counts(draft, "candidate", [user, column])
    if ad:
        for by in ([ad], *([owner] for owner in owners), *([ad, placement] for placement in placements[:1])):
            _add_counts(draft, "candidate", by)
    if user and ad:
        _add(draft, "candidate", [user, ad], {"type": "impressions"})
        clicked = _add(draft, "context", [user], {"type": "clicked", "of": ad})
        interest = {"type": "attention", "over": clicked, "query": ad}
        draft.lines.append(DraftLine(_unused_name(draft, "interest"), "candidate", interest))
    if len(draft.lines) == num_lines:
        raise InputError("--history found no category to count by, such as a user's or an ad's id; --enable one")
    draft.history = {"delay": HistorySettings().delay}
    if user and sizes[user] > _MAX_TOPICS:  # with fewer values, it may be a placement, whose counts must not be bounded
        draft.history["user"] = user


def _add_counts(draft: Draft, side: Side, by: list[str], window: str | None = None) -> None:
    for kind in ("click_rate", "impressions"):
        _add(draft, side, by, {"type": kind} | ({"window": window} if window else {}))


def _add(draft: Draft, side: Side, by: list[str], settings: dict[str, str]) -> str:
    """Add a feature under a name that says what it counts, and return that name."""
    words = [re.sub(r"_?id$", "", column.rpartition(".")[2], flags=re.IGNORECASE) or column for column in by]
    words += [settings["type"], settings.get("window", "")]
    name = _unused_name(draft, re.sub(r"\W+", "_", "_".join(words)).strip("_"))
    draft.lines.append(DraftLine(name, side, {"type": settings["type"], "by": by if by[1:] else by[0]} | settings))
    return name


def _unused_name(draft: Draft, name: str) -> str:
    """Return the name, with underscores added until no column or feature has it."""
    while fold_name(name) in map(fold_name, [draft.data["label"], *(line.name for line in draft.lines)]):
        name += "_"
    return name
