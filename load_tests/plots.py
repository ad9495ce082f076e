"""Latency against load."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter


def plot_latency(rates, percentiles, title, path):
    """`percentiles` maps a name to milliseconds at each rate."""
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    for (name, milliseconds), colour in zip(percentiles.items(), ["#2563b0", "#8a94a6", "#d9730d"], strict=False):
        axes.plot(rates, milliseconds, marker="o", markersize=4, label=name, color=colour)
    axes.set(title=title, xlabel="requests a second, open loop", ylabel="milliseconds", yscale="log", xlim=(0, None))
    axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8ebf0")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)
