"""Which versions take traffic, as pure functions that the commands and the servers share."""

from collections.abc import Callable, Collection, Mapping
from typing import Generic, NamedTuple, TypeVar

from clickscore.registry.rollout import Rollout

V = TypeVar("V")
Holds = Mapping[int, list[str]]  # for each published version, why it was published without going live


class VersionId(NamedTuple):
    """A number alone names no version: a repository that is rebuilt gives its numbers out again."""

    number: int
    checksum: str


class Roles(NamedTuple, Generic[V]):
    served: V | None = None
    canary: V | None = None
    shadow: V | None = None


class Step(NamedTuple):
    roles: Roles[VersionId]  # to route to now; every other loaded version is to be unloaded
    to_load: frozenset[VersionId]


def wanted(rollout: Rollout, holds: Holds, is_usable: Callable[[int], bool]) -> Roles[int]:
    """What the repository asks for, of the versions that pass their checks."""

    def first(*numbers: int | None) -> int | None:
        return next(
            (number for number in numbers if number is not None and number in holds and is_usable(number)), None
        )

    _, canary, shadow = rollout.named
    return Roles(first(*rollout.preference(holds)), first(canary), first(shadow))


def next_step(
    rollout: Rollout,
    versions: Mapping[VersionId, list[str]],
    loaded: Collection[VersionId],
    refused: Collection[VersionId],
    served: VersionId | None,
) -> Step:
    """One server's move toward `wanted`. `versions` are the repository's, with their holds.

    Until the wanted version is loaded, the best that is loaded serves, but no other than a pinned one goes live.
    Where none may, the version that is `served` now stays: wrong as it is, it is better than no answer.
    """
    ids, holds = {each.number: each for each in versions}, {each.number: own for each, own in versions.items()}
    goal = wanted(rollout, holds, lambda number: ids[number] in loaded or ids[number] not in refused)
    ready = wanted(rollout, holds, lambda number: ids[number] in loaded)
    best, canary, shadow = (None if number is None else ids[number] for number in ready)
    awaits_pin = goal.served == rollout.pinned and ready.served != goal.served
    to_load = frozenset(ids[number] for number in goal if number is not None and ids[number] not in loaded)
    return Step(Roles(served if awaits_pin or best is None else best, canary, shadow), to_load)
