"""A comparison as a table, and as a page with accuracy plotted against latency."""

from functools import partial
from itertools import product
from math import hypot

from matplotlib.axes import Axes
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, NullFormatter

from clickscore_training.compare.results import SLATE_SIZE, Comparison, SeedStats
from clickscore_training.reports.layout import BLUE, GREY, ORANGE, Section, format_number, render_page, render_plot


def comparison_table(comparison: Comparison) -> list[list[str]]:
    """Returns the results as rows of text, headings first, for the terminal and the page."""

    def format_stats(value: SeedStats | None, digits: int = 4) -> str:
        deviation = f" ± {value.sd:.{digits}f}" if value and value.sd is not None else ""
        return format_number(value.mean if value else None, digits) + deviation

    has_conversions = any(result.conversion_log_loss for result in comparison.models)
    rows = [["model", "AUC", "log loss", "per-user AUC", "predicted/observed", "p", "ms"]]
    if has_conversions:
        rows[0] += ["conversion AUC", "conversion log loss", "conversion predicted/observed"]
    for result in comparison.models:
        if result.name == comparison.best:
            p_value = "best"
        elif result.p_value is not None and result.p_value < 0.001:
            p_value = "<0.001"
        else:
            p_value = format_number(result.p_value, 3)
        measures = [
            format_stats(result.auc),
            format_stats(result.log_loss),
            format_stats(result.user_auc),
            format_stats(result.predicted_over_observed, 3),
        ]
        rows.append([result.name, *measures, p_value, format_number(result.latency_ms, 2)])
        if has_conversions:
            ratio = format_stats(result.conversion_predicted_over_observed, 3)
            rows[-1] += [format_stats(result.conversion_auc), format_stats(result.conversion_log_loss), ratio]
    return rows


def comparison_legend(comparison: Comparison) -> str:
    """Returns the paragraph that explains the table."""
    noise = (
        f" Other {comparison.split} rows would move every AUC by about {comparison.auc_error:.4f}."
        if comparison.auc_error
        else ""
    )
    return (
        f"Mean ± standard deviation over {comparison.seeds} seeds, on {comparison.rows:,} {comparison.split} rows, "
        "in order of validation log loss. p is from a two-tailed t-test of AUC against the best, paired by seed. "
        f"ms is the model's time for {SLATE_SIZE} candidates on one core.{noise}"
    )


def comparison_page(comparison: Comparison) -> str:
    """Returns the HTML of a comparison's report."""
    sections = [
        Section(
            "Accuracy against latency",
            "Orange marks the models that no faster model matches. Bars are one standard deviation over seeds.",
            plot=render_plot(partial(_draw_scatter, comparison), size=(10, 5.5)),
        ),
        Section("Results", comparison_legend(comparison), comparison_table(comparison)),
    ]
    return render_page(
        f"{comparison.name}: {len(comparison.models)} models compared",
        f"Best on the validation rows: {comparison.best}.",
        sections,
    )


def _draw_scatter(comparison: Comparison, axes: Axes) -> None:
    """Plots AUC against latency, with the Pareto front in orange."""
    points = sorted(
        ((result.latency_ms, result.auc, result.name) for result in comparison.models if result.auc),
        key=lambda point: point[0],
    )
    best = 0.0
    for latency, auc, _ in points:
        axes.errorbar(
            latency, auc.mean, auc.sd, fmt="o", color=ORANGE if auc.mean > best else BLUE, ecolor=GREY, elinewidth=1
        )
        best = max(best, auc.mean)
    axes.set(
        xscale="log", xlabel=f"milliseconds for {SLATE_SIZE} candidates on one core", ylabel=f"{comparison.split} AUC"
    )
    axes.margins(x=0.15)
    axes.ticklabel_format(axis="y", useOffset=False)
    low, high = axes.get_xlim()
    plain = FuncFormatter(lambda value, _: f"{value:g}")
    axes.xaxis.set_major_formatter(plain)
    axes.xaxis.set_minor_formatter(plain if high < 10 * low else NullFormatter())
    _label_points(axes, [(latency, auc.mean, name) for latency, auc, name in points])


def _label_points(axes: Axes, points: list[tuple[float, float, str]]) -> None:
    """Writes each point's name at the nearest offset that covers no point and no other name."""
    axes.figure.draw_without_rendering()  # type: ignore[union-attr]
    taken = [axes.annotate("o", point[:2], ha="center", va="center", alpha=0).get_window_extent() for point in points]
    offsets = sorted(product((7, -7, 30, -30, 55, -55), range(-66, 67, 11)), key=lambda offset: hypot(*offset))
    for x, y, name in points:
        for offset in offsets:
            line = {"arrowstyle": "-", "color": GREY, "linewidth": 0.5} if hypot(*offset) > 14 else None
            style = {"ha": "left" if offset[0] > 0 else "right", "va": "center", "fontsize": 9}
            label = axes.annotate(name, (x, y), offset, textcoords="offset points", arrowprops=line, **style)  # type: ignore[arg-type]
            label.get_window_extent()  # which places it
            box = Text.get_window_extent(label)  # without its line
            if not box.count_overlaps(taken) or offset == offsets[-1]:
                taken.append(box)
                break
            label.remove()
