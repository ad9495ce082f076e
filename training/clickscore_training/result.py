"""The result of a training run, and how `clickscore train` prints it."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

_GROUPS = {"new_keys": "with a key that training never saw", "no_record": "with an entity that has no record"}


@dataclass(frozen=True)
class Published:
    """A version that training has published. `metrics` is the manifest's, as plain data."""

    name: str
    version: int
    held: bool
    failed_gates: list[str]
    trained_until: datetime | None
    metrics: dict[str, Any]


def as_json(result: Published) -> str:
    figures = {name: result.metrics[name] for name in ("rows_per_second", "valid", "test", "joins", "best_epoch")}
    until = result.trained_until and result.trained_until.isoformat()
    own = {
        "name": result.name,
        "version": result.version,
        "held": result.held,
        "reasons": result.failed_gates,
    }
    return json.dumps(own | {"trained_until": until} | figures)


def as_text(result: Published) -> str:
    lines = []
    for split in ("valid", "test"):
        if figures := result.metrics[split]:
            lines.append(f"{split}: {_figures(figures)}")
            lines += [
                f"  {figures[group]['rows']:,} rows {meaning}: {_figures(figures[group])}"
                for group, meaning in _GROUPS.items()
                if "log_loss" in figures[group]
            ]
    until = f", trained up to {result.trained_until:%Y-%m-%d %H:%M} UTC" if result.trained_until else ""
    lines.append(f"published {result.name} version {result.version}{until}")
    if result.held:
        lines.append(f"it is held; to release it: clickscore models promote {result.name} {result.version}")
    return "\n".join(lines)


def _figures(figures: dict[str, Any]) -> str:
    labels = {
        "auc": "AUC {:.4f}",
        "log_loss": "log loss {:.5f}",
        "predicted_over_observed": "predicted/observed {:.3f}",
    }
    return ", ".join(label.format(figures[name]) for name, label in labels.items() if figures[name] is not None)
