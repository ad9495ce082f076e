"""A model's rollout state, and its transitions. The repository stores it, and policy.py decides from it."""

from collections.abc import Collection, Mapping
from typing import Annotated, Self

from pydantic import Field

from clickscore.bundle.manifest import StoredModel

STATE_FORMAT_VERSION = 1


class Canary(StoredModel):
    """A version that answers a share of the traffic."""

    version: int
    percent: Annotated[float, Field(gt=0, le=100)]


class Rollout(StoredModel):
    """What operators have asked for one model: the content of state.json. A transition returns a new state.

    By default the newest version is served. A *held* version is not, until it is promoted or pinned. A version is held
    if its manifest says so, or once it has been a canary or a shadow.
    """

    format_version: int = STATE_FORMAT_VERSION
    pinned: int | None = None
    canary: Canary | None = None
    shadow: int | None = None
    promoted: frozenset[int] = frozenset()  # released from any hold
    on_trial: frozenset[int] = frozenset()  # once a canary or a shadow, so held until promoted
    withdrawn: frozenset[int] = frozenset()

    def hold_reasons(self, version: int, published_holds: list[str]) -> list[str]:
        """List why a version is held, given the reasons in its manifest. The list is empty if it is not held."""
        if version in self.promoted:
            return []
        return published_holds or (["on trial as a canary or shadow"] if version in self.on_trial else [])

    def preference(self, published_holds: Mapping[int, list[str]]) -> list[int]:
        """List the versions that may be served: the pinned one, then the newest first.

        The first that passes its checks is served.
        """
        eligible = [
            version
            for version, holds in sorted(published_holds.items(), reverse=True)
            if version not in self.withdrawn and not self.hold_reasons(version, holds)
        ]
        pinned = [self.pinned] if self.pinned is not None and self.pinned in published_holds else []
        return list(dict.fromkeys(pinned + eligible))

    def roles(self, version: int) -> list[str]:
        """List which of "pinned", "canary" and "shadow" a version is."""
        return [
            role
            for role, assigned in zip(("pinned", "canary", "shadow"), self.assigned_versions, strict=True)
            if assigned == version
        ]

    @property
    def assigned_versions(self) -> tuple[int | None, int | None, int | None]:
        """The pinned version, the canary and the shadow."""
        return self.pinned, self.canary.version if self.canary else None, self.shadow

    @property
    def in_use(self) -> set[int]:
        """The versions that are pinned, the canary or the shadow."""
        return set(filter(None, self.assigned_versions))

    def restrict_to(self, versions: Collection[int]) -> Self:
        """Forget that any version but these was promoted, on trial or withdrawn."""
        sets = {"promoted": self.promoted, "on_trial": self.on_trial, "withdrawn": self.withdrawn}
        return self._with(**{name: numbers.intersection(versions) for name, numbers in sets.items()})

    def promote(self, version: int) -> Self:
        """Release a version from any hold or withdrawal, and end its trial."""
        return self._end_trial(version)._with(
            promoted=self.promoted | {version},
            on_trial=self.on_trial - {version},
            withdrawn=self.withdrawn - {version},
        )

    def withdraw(self, version: int) -> Self:
        """Take a version out of service, and out of any role that it has."""
        return self._end_trial(version)._with(
            withdrawn=self.withdrawn | {version}, pinned=None if self.pinned == version else self.pinned
        )

    def pin(self, version: int | None) -> Self:
        return self._with(pinned=version)

    def with_canary(self, version: int, percent: float) -> Self:
        """Make a version the canary, which puts it on trial. A `percent` of 0 ends that version's canary."""
        if percent == 0:
            return self._with(canary=None) if "canary" in self.roles(version) else self
        return self._start_trial(version)._with(canary=Canary(version=version, percent=percent))

    def with_shadow(self, version: int | None) -> Self:
        """Make a version the shadow, which puts it on trial. None ends the shadow."""
        return (self if version is None else self._start_trial(version))._with(shadow=version)

    def _start_trial(self, version: int) -> Self:
        return self._end_trial(version)._with(on_trial=self.on_trial | {version}, promoted=self.promoted - {version})

    def _end_trial(self, version: int) -> Self:
        """Stop a version being the canary or the shadow. It stays in `on_trial`."""
        return self._with(**{role: None for role in self.roles(version) if role != "pinned"})

    def _with(self, **changes: object) -> Self:
        return self.model_copy(update=changes)
