"""How one worker's loaded versions stand against the repository, in words."""

from collections.abc import Mapping

from clickscore.registry.policy import Roles, VersionId, desired_roles
from clickscore.registry.rollout import Rollout
from clickscore.registry.status import VersionStatus, status_of
from clickscore_service.lifecycle.scan import ModelScan


def _reasons(scan: ModelScan, refusals: Mapping[VersionId, str]) -> dict[int, str]:
    unreadable = {number: scanned.error for number, scanned in scan.versions.items() if scanned.error}
    return {version.number: reason for version, reason in refusals.items()} | unreadable


def statuses(scan: ModelScan, loaded: Roles[VersionId], refusals: Mapping[VersionId, str]) -> list[VersionStatus]:
    """Each version's status, newest first. A canary or a shadow shows as one only once it is loaded."""
    rollout, reasons = scan.rollout or Rollout(), _reasons(scan, refusals)
    rollout = rollout.model_copy(update={role: None for role in ("canary", "shadow") if not getattr(loaded, role)})
    served = loaded.served and loaded.served.number
    holds = {number: scanned.held for number, scanned in scan.versions.items()}
    numbers = sorted({*holds, *(version.number for version in loaded if version)}, reverse=True)
    return [status_of(number, rollout, served, holds.get(number, []), reasons.get(number)) for number in numbers]


def difference_from_wanted(scan: ModelScan, loaded: Roles[VersionId], refusals: Mapping[VersionId, str]) -> str | None:
    """A sentence on the first role whose version is not the one that the repository asks for."""
    rollout, reasons = scan.rollout or Rollout(), _reasons(scan, refusals)
    stored = {number: scanned for number, scanned in scan.versions.items() if not scanned.is_lost}
    served = desired_roles(rollout, {number: scanned.held for number, scanned in stored.items()}, lambda _: True).served
    asked = (rollout.pinned or served, *rollout.assigned_versions[1:])
    for role, number, version in zip(Roles._fields, asked, loaded, strict=True):
        if version != (number and VersionId(number, stored[number].checksum if number in stored else "")):
            has = f"version {version.number} ({version.checksum})" if version else "none"
            if number not in stored:
                return f"the {role} version here is {has}, and the repository no longer has one to take that role"
            cause = f": {reasons[number]}" if number in reasons else ""
            return f"the {role} version here is {has}, and not {number} ({stored[number].checksum}){cause}"
    return None
