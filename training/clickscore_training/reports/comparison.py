"""A comparison as a table, and as a page with accuracy plotted against latency."""

from functools import partial
from itertools import product
from math import hypot

from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, NullFormatter

from clickscore_training.compare.results import SLATE, Comparison, Spread
from clickscore_training.reports.layout import BLUE, GREY, ORANGE, Section, figure, page, plot


def table(comparison: Comparison) -> list[list[str]]:
    def spread(value: Spread | None, digits: int = 4) -> str:
        deviation = f" ± {value.sd:.{digits}f}" if value and value.sd is not None else ""
        return figure(value.mean if value else None, digits) + deviation

    rows = [["model", "AUC", "log loss", "per-user AUC", "predicted/observed", "p", "ms"]]
    for each in comparison.models:
        p = (
            "best"
            if each.name == comparison.best
            else "<0.001"
            if each.p_value is not None and each.p_value < 0.001
            else figure(each.p_value, 3)
        )
        measures = [
            spread(each.auc),
            spread(each.log_loss),
            spread(each.user_auc),
            spread(each.predicted_over_observed, 3),
        ]
        rows.append([each.name, *measures, p, figure(each.latency_ms, 2)])
    return rows


def legend(comparison: Comparison) -> str:
    noise = (
        f" Other {comparison.split} rows would move every AUC by about {comparison.auc_error:.4f}."
        if comparison.auc_error
        else ""
    )
    return (
        f"Mean ± standard deviation over {comparison.seeds} seeds, on {comparison.rows:,} {comparison.split} rows, "
        "in order of validation log loss. p is from a two-tailed t-test of AUC against the best, paired by seed. "
        f"ms is the model's time for {SLATE} candidates on one core.{noise}"
    )


def comparison_page(comparison: Comparison) -> str:
    sections = [
        Section(
            "Accuracy against latency",
            "Orange marks the models that no faster model matches. Bars are one standard deviation over seeds.",
            plot=plot(partial(_scatter, comparison), size=(10, 5.5)),
        ),
        Section("Results", legend(comparison), table(comparison)),
    ]
    return page(
        f"{comparison.name}: {len(comparison.models)} models compared",
        f"Best on the validation rows: {comparison.best}.",
        sections,
    )


def _scatter(comparison: Comparison, axes: Axes) -> None:
    points = sorted(
        ((each.latency_ms, each.auc, each.name) for each in comparison.models if each.auc), key=lambda point: point[0]
    )
    best = 0.0
    for latency, auc, _ in points:
        axes.errorbar(
            latency, auc.mean, auc.sd, fmt="o", color=ORANGE if auc.mean > best else BLUE, ecolor=GREY, elinewidth=1
        )
        best = max(best, auc.mean)
    axes.set(xscale="log", xlabel=f"milliseconds for {SLATE} candidates on one core", ylabel=f"{comparison.split} AUC")
    axes.margins(x=0.15)
    axes.ticklabel_format(axis="y", useOffset=False)
    low, high = axes.get_xlim()
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    axes.xaxis.set_major_formatter(plain)
    axes.xaxis.set_minor_formatter(plain if high < 10 * low else NullFormatter())
    _label(axes, [(latency, auc.mean, name) for latency, auc, name in points])


def _label(axes: Axes, points: list[tuple[float, float, str]]) -> None:
    """Each name takes the nearest place that covers no point and no other name."""
    axes.figure.draw_without_rendering()  # type: ignore[union-attr]
    taken = [axes.annotate("o", point[:2], ha="center", va="center", alpha=0).get_window_extent() for point in points]
    places = sorted(product((7, -7, 30, -30, 55, -55), range(-66, 67, 11)), key=lambda place: hypot(*place))
    for x, y, name in points:
        for place in places:
            line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5} if hypot(*place) > 14 else None
            style = {"ha": "left" if place[0] > 0 else "right", "va": "center", "fontsize": 9}
            label = axes.annotate(name, (x, y), place, textcoords="offset points", arrowprops=line, **style)  # type: ignore[arg-type]
            label.get_window_extent()  # which places it
            box = Text.get_window_extent(label)  # without its line
            if not box.count_overlaps(taken) or place == places[-1]:
                taken.append(box)
                break
            label.remove()
