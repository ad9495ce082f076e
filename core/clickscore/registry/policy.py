"""Decide which versions take traffic. These are pure functions, which the commands and the servers share."""

from collections.abc import Callable, Collection, Mapping
from typing import Generic, NamedTuple, TypeVar

from clickscore.registry.rollout import Rollout

V = TypeVar("V")
Holds = Mapping[int, list[str]]  # for each published version, why it was published without going live


class VersionId(NamedTuple):
    """A version's identity. Its number is not enough, since a rebuilt repository gives its numbers out again."""

    number: int
    checksum: str


class Roles(NamedTuple, Generic[V]):
    """The version in each role, if any.

    A canary answers a share of requests; a shadow scores them but never answers.
    """

    served: V | None = None
    canary: V | None = None
    shadow: V | None = None


class Step(NamedTuple):
    """What a server should do next: the versions to route to, and those to load."""

    roles: Roles[VersionId]  # to route to now; every other loaded version is to be unloaded
    to_load: frozenset[VersionId]


def desired_roles(rollout: Rollout, holds: Holds, is_usable: Callable[[int], bool]) -> Roles[int]:
    """Return the version that should have each role, among the published ones that pass `is_usable`."""

    def first_usable(*numbers: int | None) -> int | None:
        return next(
            (number for number in numbers if number is not None and number in holds and is_usable(number)), None
        )

    _, canary, shadow = rollout.assigned_versions
    return Roles(first_usable(*rollout.preference(holds)), first_usable(canary), first_usable(shadow))


def next_step(
    rollout: Rollout,
    versions: Mapping[VersionId, list[str]],
    loaded: Collection[VersionId],
    refused: Collection[VersionId],
    served: VersionId | None,
) -> Step:
    """Decide one server's next move toward `desired_roles`. `versions` are the repository's, with their hold reasons.

    Until the desired version is loaded, the best loaded one serves. But while a pinned version is awaited, no other
    goes live. If no version may go live, the one that is `served` now stays, since it is better than no answer.
    """
    ids = {version.number: version for version in versions}
    holds = {version.number: reasons for version, reasons in versions.items()}
    goal = desired_roles(rollout, holds, lambda number: ids[number] in loaded or ids[number] not in refused)
    ready = desired_roles(rollout, holds, lambda number: ids[number] in loaded)
    best, canary, shadow = (None if number is None else ids[number] for number in ready)
    awaits_pin = goal.served == rollout.pinned and ready.served != goal.served
    to_load = frozenset(ids[number] for number in goal if number is not None and ids[number] not in loaded)
    return Step(Roles(served if awaits_pin or best is None else best, canary, shadow), to_load)
