"""The output of `clickscore models list`."""

import json
from typing import Any

from clickscore.progress import format_table
from clickscore.registry.catalog import Catalog
from clickscore.registry.repository import Repository
from clickscore.registry.status import status_of

_HEADINGS = ["model", "version", "state", "type", "valid_auc", "created", "trained_until", "reason"]


def format_listing(repository: Repository, name: str | None, as_json: bool) -> str:
    """Describe every version of one model, or of all, as a table or as JSON."""
    if name:
        repository.require(name)
    repository.require_root()
    rows = [
        row for model in ([name] if name else repository.names()) for row in _version_rows(Catalog(repository, model))
    ]
    if as_json:
        return json.dumps(rows, indent=1)
    if not rows:
        return f"no models in {repository.address}; `clickscore train` publishes one"
    return format_table([_HEADINGS, *([str(row.get(heading) or "-") for heading in _HEADINGS] for row in rows)])


def _version_rows(catalog: Catalog) -> list[dict[str, Any]]:
    """Describe each version, newest first. One that is older than the served version and has no role is not checked."""
    rows = []
    for version in reversed(catalog.versions):
        manifest = catalog.manifests.get(version)
        holds = manifest.held if manifest else []
        is_past = manifest and version < (catalog.served or 0) and not catalog.rollout.roles(version)
        status = status_of(
            version, catalog.rollout, catalog.served, holds, None if is_past else catalog.load_failure(version)
        )
        row = {"model": catalog.name, **status.model_dump()}
        if manifest:
            auc, until = manifest.metrics.valid.auc, manifest.trained_until
            row |= {
                "checksum": manifest.checksum,
                "type": manifest.config["model"]["type"],
                "valid_auc": auc and round(auc, 4),
                "created": f"{manifest.created:%Y-%m-%dT%H:%MZ}",
                "trained_until": until and f"{until:%Y-%m-%dT%H:%MZ}",
            }
        rows.append(row)
    return rows
