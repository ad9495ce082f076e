"""A bundle's page: its figures, learning curves, calibration and the features' coverage."""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from clickscore.bundle.metrics import Accuracy
from clickscore.runtime.session import probabilities
from clickscore_training.config import Experiment
from clickscore_training.reports.layout import BLUE, GREY, ORANGE, Section, figure, page, plot
from clickscore_training.trainer.loop import History
from clickscore_training.trainer.trainer import TrainResult

_CALIBRATION_BINS = 10


def bundle_page(experiment: Experiment, learned: TrainResult, failed_gates: list[str]) -> str:
    coverage = [[name, f"{own.missing:.1%}", f"{own.unseen:.1%}"] for name, own in learned.coverage.items()]
    refit = " The published weights then learned from the validation rows too." if learned.metrics.refitted else ""
    sections = [
        Section("Accuracy", f"On rows that the model had not learned from.{refit}", _figures(learned)),
        Section(
            "Learning curves",
            "The dashed line marks the epoch that was kept. Training loss is on the rows as they were sampled.",
            plot=plot(partial(_curves, learned.history), panels=3, size=(10, 3)),
        ),
        Section(
            "Calibration",
            "Validation rows in ten groups by score, with 95% intervals. A true probability lies on the diagonal.",
            plot=plot(partial(_calibration, learned), size=(4.6, 4)),
        ),
        Section(
            "Features",
            "Shares of the validation rows' values that were missing, or too rare in training to be known.",
            [["feature", "missing", "unseen"], *coverage],
        ),
    ]
    lead = f"{experiment.model.type}, predicting '{experiment.data.label}' from {len(coverage)} features."
    return page(experiment.name, lead, sections, [f"Held when published: {reason}" for reason in failed_gates])


def _figures(learned: TrainResult) -> list[list[str]]:
    table = [["rows", "count", "clicks", "AUC", "log loss", "predicted / observed"]]
    for split, whole in (("valid", learned.metrics.valid), ("test", learned.metrics.test)):
        if whole is None:
            continue
        slices: dict[str, Accuracy] = {
            split: whole,
            f"{split}, with a new key": whole.new_keys,
            f"{split}, with an entity that has no record": whole.no_record,
        }
        for name, accuracy in slices.items():
            if accuracy.log_loss is not None:
                ratio = figure(accuracy.predicted_over_observed, 3)
                measures = [figure(accuracy.auc), figure(accuracy.log_loss, 5), ratio]
                table.append([name, f"{accuracy.rows:,}", f"{accuracy.clicks:,}", *measures])
    return table


def _curves(history: History, *panels: Axes) -> None:
    curves = {"train_loss": "training loss", "log_loss": "validation log loss", "auc": "validation AUC"}
    for axes, (name, title) in zip(panels, curves.items(), strict=True):
        values = np.array([epoch[name] for epoch in history.epochs], float)
        axes.plot(
            range(1, len(values) + 1), values, marker="o", markersize=4, color=ORANGE if name == "train_loss" else BLUE
        )
        axes.axvline(history.best_epoch, color=GREY, linestyle="--", linewidth=1)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.set(title=title, xlabel="epoch")


def _calibration(learned: TrainResult, axes: Axes) -> None:
    scores, points = probabilities(learned.logits["valid"]), []
    groups = np.searchsorted(np.quantile(scores, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS), scores)
    for group in np.unique(groups):
        outcomes = learned.valid.where(groups == group)
        if outcomes.weights.any():
            observed = outcomes.estimate(outcomes.clicks)
            points.append((outcomes.estimate(scores[groups == group]).mean, observed.mean, 1.96 * observed.error))
    predicted, rates, margins = np.array(points).T
    top = 1.05 * max(predicted.max(), (rates + margins).max())
    axes.plot([0, top], [0, top], color=GREY, linewidth=1)
    axes.errorbar(predicted, rates, margins, fmt="o", markersize=4, color=BLUE)
    axes.set(xlabel="predicted click rate", ylabel="observed click rate", xlim=(0, top), ylim=(0, top))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
