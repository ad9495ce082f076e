"""The result of a training run, and how `clickscore train` prints it."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

_SLICES = {"new_keys": "with a key that training never saw", "no_record": "with an entity that has no record"}


@dataclass(frozen=True)
class Published:
    """A version that training has published. `metrics` is the manifest's, as plain data."""

    name: str
    version: int
    held: bool  # by a gate or by request: it takes no traffic until it is promoted
    failed_gates: list[str]  # the reason that each gave
    trained_until: datetime | None
    metrics: dict[str, Any]


def format_json(result: Published) -> str:
    """Returns what `clickscore train --json` prints."""
    metrics = {name: result.metrics[name] for name in ("rows_per_second", "valid", "test", "joins", "best_epoch")}
    until = result.trained_until and result.trained_until.isoformat()
    summary = {
        "name": result.name,
        "version": result.version,
        "held": result.held,
        "reasons": result.failed_gates,
    }
    return json.dumps(summary | {"trained_until": until} | metrics)


def format_text(result: Published) -> str:
    """Returns what `clickscore train` prints: each held-out split's metrics, then the version."""
    lines = []
    for split in ("valid", "test"):
        if metrics := result.metrics[split]:
            lines.append(f"{split}: {_format_metrics(metrics)}")
            lines += [
                f"  {metrics[slice_name]['rows']:,} rows {meaning}: {_format_metrics(metrics[slice_name])}"
                for slice_name, meaning in _SLICES.items()
                if "log_loss" in metrics[slice_name]
            ]
            if (conversion := metrics.get("conversion")) is not None:
                lines.append(f"  conversions: {_format_conversions(conversion)}")
    until = f", trained up to {result.trained_until:%Y-%m-%d %H:%M} UTC" if result.trained_until else ""
    lines.append(f"published {result.name} version {result.version}{until}")
    if result.held:
        lines.append(f"it is held; to release it: clickscore models promote {result.name} {result.version}")
    return "\n".join(lines)


def _format_conversions(metrics: dict[str, Any]) -> str:
    if "log_loss" not in metrics:
        return "not measured, since no held-out click is older than data.conversion_delay"
    return f"{metrics['conversions']:,} in {metrics['clicks']:,} mature clicks, {_format_metrics(metrics)}"


def _format_metrics(metrics: dict[str, Any]) -> str:
    labels = {
        "auc": "AUC {:.4f}",
        "log_loss": "log loss {:.5f}",
        "predicted_over_observed": "predicted/observed {:.3f}",
    }
    return ", ".join(label.format(metrics[name]) for name, label in labels.items() if metrics[name] is not None)
