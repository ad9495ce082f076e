"""A version's state in words, the same in `models list` and in `/models`."""

from typing import Literal

from clickscore.bundle.manifest import StoredModel
from clickscore.registry.rollout import Rollout

State = Literal["served", "canary", "shadow", "held", "withdrawn", "refused", "standby"]

_STILL_SERVED = "it still answers, since no version that may take its place is loaded"


class VersionStatus(StoredModel):
    """A version's state, and the reason for it."""

    version: int
    state: State
    reason: str | None = None


def status_of(
    version: int, rollout: Rollout, served: int | None, published_holds: list[str], load_failure: str | None
) -> VersionStatus:
    """Describe one version, given the version that is `served` and why this one failed to load, if it did."""
    roles, holds = rollout.roles(version), rollout.hold_reasons(version, published_holds)
    is_wanted = "pinned" in roles or not (holds or version in rollout.withdrawn)
    # The first whose condition holds is the answer.
    answers: list[tuple[bool, State, str | None]] = [
        (version == served and not is_wanted, "withdrawn" if version in rollout.withdrawn else "held", _STILL_SERVED),
        (version == served, "served", "pinned" if "pinned" in roles else None),
        (load_failure is not None, "refused", load_failure),
        ("canary" in roles, "canary", f"{rollout.canary.percent:g}% of traffic" if rollout.canary else None),
        ("shadow" in roles, "shadow", None),
        (version in rollout.withdrawn, "withdrawn", "rolled back"),
        (bool(holds), "held", "; ".join(holds)),
        (True, "standby", None),
    ]
    _, state, reason = next(answer for answer in answers if answer[0])
    return VersionStatus(version=version, state=state, reason=reason)
