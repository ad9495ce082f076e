"""Which versions of a model take traffic. Pure decisions; the repository stores the state."""

from collections.abc import Collection, Mapping
from typing import Annotated, Self

from pydantic import Field

from clickscore.bundle.manifest import StoredModel

STATE_FORMAT_VERSION = 1


class Canary(StoredModel):
    version: int
    percent: Annotated[float, Field(gt=0, le=100)]


class Rollout(StoredModel):
    format_version: int = STATE_FORMAT_VERSION
    pinned: int | None = None
    canary: Canary | None = None
    shadow: int | None = None
    promoted: frozenset[int] = frozenset()  # released from any hold
    on_trial: frozenset[int] = frozenset()  # once a canary or a shadow, so held until promoted
    withdrawn: frozenset[int] = frozenset()

    def hold_reasons(self, version: int, published_holds: list[str]) -> list[str]:
        if version in self.promoted:
            return []
        return published_holds or (["on trial as a canary or shadow"] if version in self.on_trial else [])

    def preference(self, published_holds: Mapping[int, list[str]]) -> list[int]:
        """The versions that may be served, best first. The first that passes its checks is served."""
        eligible = [
            version
            for version, holds in sorted(published_holds.items(), reverse=True)
            if version not in self.withdrawn and not self.hold_reasons(version, holds)
        ]
        pinned = [self.pinned] if self.pinned is not None and self.pinned in published_holds else []
        return list(dict.fromkeys(pinned + eligible))

    def roles(self, version: int) -> list[str]:
        """What the state asks of a version, beside being served in its turn."""
        return [
            role for role, named in zip(("pinned", "canary", "shadow"), self.named, strict=True) if named == version
        ]

    @property
    def named(self) -> tuple[int | None, int | None, int | None]:
        """The pinned version, the canary and the shadow."""
        return self.pinned, self.canary.version if self.canary else None, self.shadow

    @property
    def in_use(self) -> set[int]:
        return set(filter(None, self.named))

    def keeping(self, versions: Collection[int]) -> Self:
        """With nothing remembered of any other version."""
        sets = {"promoted": self.promoted, "on_trial": self.on_trial, "withdrawn": self.withdrawn}
        return self._with(**{name: own.intersection(versions) for name, own in sets.items()})

    def promote(self, version: int) -> Self:
        return self._without_trial(version)._with(
            promoted=self.promoted | {version},
            on_trial=self.on_trial - {version},
            withdrawn=self.withdrawn - {version},
        )

    def withdraw(self, version: int) -> Self:
        return self._without_trial(version)._with(
            withdrawn=self.withdrawn | {version}, pinned=None if self.pinned == version else self.pinned
        )

    def pin(self, version: int | None) -> Self:
        return self._with(pinned=version)

    def with_canary(self, version: int, percent: float) -> Self:
        if percent == 0:
            return self._with(canary=None) if "canary" in self.roles(version) else self
        return self._trying(version)._with(canary=Canary(version=version, percent=percent))

    def with_shadow(self, version: int | None) -> Self:
        return (self if version is None else self._trying(version))._with(shadow=version)

    def _trying(self, version: int) -> Self:
        return self._without_trial(version)._with(
            on_trial=self.on_trial | {version}, promoted=self.promoted - {version}
        )

    def _without_trial(self, version: int) -> Self:
        return self._with(**{role: None for role in self.roles(version) if role != "pinned"})

    def _with(self, **changes: object) -> Self:
        return self.model_copy(update=changes)
