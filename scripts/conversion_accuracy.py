"""Measure conversions against a synthetic log's truth: `python -m scripts.conversion_accuracy [KEY=VALUE]...`."""

import sys
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

from sklearn.metrics import roc_auc_score

import clickscore
from clickscore_training.pipeline import train
from tests.support.late_conversions import EXPERIMENT, as_logged, impressions, predicted_over_true

SETTINGS = {
    "conversion_delay: 7d": [],
    "no conversion_delay": ["data.conversion_delay=null"],
    "no conversion": ["data.conversion_delay=null", "data.conversion=null"],
}


def measure(folder: Path, seed: int, overrides: list[str]) -> None:
    """Train on 21 days with a fifth of their non-clicks, of which each epoch takes half, and score the next three."""
    as_logged(impressions(600_000, 21, seed), negative_rate=0.2).write_parquet(folder / "log.parquet")
    (folder / "ads.yaml").write_text(EXPERIMENT)
    later = impressions(300_000, 3, seed, first_day=21)
    clicked = later["click"].to_numpy() == 1
    common = ["data.negative_rate=0.2", "training.negative_rate=0.5", f"training.seed={seed}", *overrides]
    for index, (title, settings) in enumerate(SETTINGS.items()):
        with redirect_stderr(StringIO()):
            published = train(folder / "ads.yaml", [*common, *settings], folder / str(index))
        assert published
        scores = clickscore.load("ads", published.version, folder / str(index)).score_frame(later)
        figures = {
            "click AUC": roc_auc_score(clicked, scores["score"]),
            "clicks over true": scores["score"].sum() / later["true_click"].sum(),
        }
        if "conversion" in scores:
            figures["conversion AUC"] = roc_auc_score(
                later["converts"].filter(clicked), scores["conversion"].filter(clicked)
            )
            figures["conversions over true"] = predicted_over_true(later, scores["conversion"])
        text = ", ".join(f"{name} {value:.4f}" for name, value in figures.items())
        print(f"seed {seed}, {title}: {text}", *published.failed_gates, sep="; held: ", flush=True)


if __name__ == "__main__":
    for seed in range(3):
        with TemporaryDirectory() as temporary:
            measure(Path(temporary), seed, sys.argv[1:])
