"""The page template and plot style that all reports share. Users' text is escaped, in tables and in plots."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from io import StringIO
from typing import Any
from warnings import catch_warnings

from jinja2 import Environment
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#2563b0", "#d9730d", "#8a94a6"

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "clickscore",
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8ebf0",
    "axes.axisbelow": True,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Section:
    """A part of a page: a heading and a note, then a plot or a table."""

    title: str
    note: str
    table: Sequence[Sequence[object]] = ()  # the first row is the headings
    plot: str = ""  # from `render_plot`


def render_plot(draw: Callable[..., None], panels: int = 1, size: tuple[float, float] = (9, 3.2)) -> Markup:
    """Returns a plot as inline SVG. `draw` gets one set of axes for each panel, and `size` is in inches."""
    with rc_context(_STYLE), catch_warnings(action="ignore"):  # the browser has fonts that Matplotlib lacks
        figure = Figure(size, layout="constrained")
        text = StringIO()
        draw(*figure.subplots(1, panels, squeeze=False)[0])
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return Markup("<svg" + text.getvalue().partition("<svg")[2])


def render_page(title: str, lead: str, sections: Sequence[Section], alerts: Sequence[str] = ()) -> str:
    """Returns a whole HTML page. `lead` is the sentence under the title, and `alerts` are highlighted after it."""
    template = Environment(autoescape=True).from_string((files(__package__) / "page.html").read_text("utf-8"))
    return template.render(title=title, lead=lead, sections=sections, alerts=alerts)


def format_number(value: float | None, digits: int = 4) -> str:
    """Formats a metric for a table, with a dash for None."""
    return "-" if value is None else f"{value:,.{digits}f}"
