"""A bundle's report: its metrics, learning curves, calibration and the features' coverage."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from clickscore.bundle.metrics import Accuracy, ConversionAccuracy
from clickscore.runtime.session import probabilities
from clickscore_training.config import Experiment
from clickscore_training.evaluation.metrics import Floats, Outcomes
from clickscore_training.reports.layout import BLUE, GREY, ORANGE, Section, format_number, render_page, render_plot
from clickscore_training.trainer.loop import History
from clickscore_training.trainer.trainer import TrainResult

_CALIBRATION_BINS = 10  # more show finer detail, with wider intervals; the section's note gives this number too
_Z_95 = 1.96  # standard errors on each side of a 95% interval


def bundle_page(experiment: Experiment, result: TrainResult, failed_gates: list[str]) -> str:
    """Returns the HTML of a bundle's `report.html`."""
    coverage = [[name, f"{shares.missing:.1%}", f"{shares.unseen:.1%}"] for name, shares in result.coverage.items()]
    refit = " The published weights then learned from the validation rows too." if result.metrics.refitted else ""
    sections = [
        Section("Accuracy", f"On rows that the model had not learned from.{refit}", _accuracy_table(result)),
        Section(
            "Learning curves",
            "The dashed line marks the epoch that was kept. Training loss is on the rows as they were sampled.",
            plot=render_plot(partial(_draw_learning_curves, result.history), panels=3, size=(10, 3)),
        ),
        Section(
            "Calibration",
            "Validation rows in ten groups by score, with 95% intervals. A true probability lies on the diagonal.",
            plot=render_plot(partial(_draw_calibration, result.valid, result.logits["valid"], "click"), size=(4.6, 4)),
        ),
        *_conversion_sections(result),
        Section(
            "Features",
            "Shares of the validation rows' values that were missing, or too rare in training to be known.",
            [["feature", "missing", "unseen"], *coverage],
        ),
    ]
    labels = " and ".join(f"'{name}'" for name in (experiment.data.label, experiment.data.conversion) if name)
    lead = f"{experiment.model.type}, predicting {labels} from {len(coverage)} features."
    return render_page(experiment.name, lead, sections, [f"Held when published: {reason}" for reason in failed_gates])


def _accuracy_table(result: TrainResult) -> list[list[str]]:
    table = [["rows", "count", "clicks", "AUC", "log loss", "predicted / observed"]]
    for split, overall in (("valid", result.metrics.valid), ("test", result.metrics.test)):
        if overall is None:
            continue
        slices: dict[str, Accuracy] = {
            split: overall,
            f"{split}, with a new key": overall.new_keys,
            f"{split}, with an entity that has no record": overall.no_record,
        }
        for name, accuracy in slices.items():
            if accuracy.log_loss is not None:
                table.append([name, f"{accuracy.rows:,}", f"{accuracy.clicks:,}", *_measures(accuracy)])
    return table


def _measures(accuracy: Accuracy | ConversionAccuracy) -> list[str]:
    ratio = format_number(accuracy.predicted_over_observed, 3)
    return [format_number(accuracy.auc), format_number(accuracy.log_loss, 5), ratio]


def _conversion_sections(result: TrainResult) -> Iterator[Section]:
    """Yields the conversion output's accuracy and calibration, if the model has one."""
    if result.valid_clicks is None:
        return
    table = [["rows", "clicks", "conversions", "AUC", "log loss", "predicted / observed"]]
    for split, overall in (("valid", result.metrics.valid), ("test", result.metrics.test)):
        if overall and (accuracy := overall.conversion):
            table.append([split, f"{accuracy.clicks:,}", f"{accuracy.conversions:,}", *_measures(accuracy)])
    yield Section("Conversions", "On mature clicks whose conversions the model had not learned.", table)
    if (outcomes := result.valid_clicks.outcomes).weights.any():
        plot = render_plot(partial(_draw_calibration, outcomes, result.conversion_logits, "conversion"), size=(4.6, 4))
        yield Section("Calibration of conversions", "Those validation clicks, grouped in the same way.", plot=plot)


def _draw_learning_curves(history: History, *panels: Axes) -> None:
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


def _draw_calibration(valid: Outcomes, logits: Floats, event: str, axes: Axes) -> None:
    scores = probabilities(logits)
    points = []
    groups = np.searchsorted(np.quantile(scores, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS), scores)
    for group in np.unique(groups):
        outcomes = valid.where(groups == group)
        if outcomes.weights.any():
            observed = outcomes.estimate(outcomes.clicks)
            points.append((outcomes.estimate(scores[groups == group]).mean, observed.mean, _Z_95 * observed.error))
    predicted, rates, margins = np.array(points).T
    top = 1.05 * max(predicted.max(), (rates + margins).max())
    axes.plot([0, top], [0, top], color=GREY, linewidth=1)
    axes.errorbar(predicted, rates, margins, fmt="o", markersize=4, color=BLUE)
    axes.set(xlabel=f"predicted {event} rate", ylabel=f"observed {event} rate", xlim=(0, top), ylim=(0, top))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1))
