"""What all pages share. Users' text is escaped, in tables and in plots."""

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
    title: str
    note: str
    table: Sequence[Sequence[object]] = ()  # the first row is the headings
    plot: str = ""


def plot(draw: Callable[..., None], panels: int = 1, size: tuple[float, float] = (9, 3.2)) -> Markup:
    """`draw` gets one set of axes for each panel."""
    with rc_context(_STYLE), catch_warnings(action="ignore"):  # the browser has fonts that Matplotlib lacks
        figure, text = Figure(size, layout="constrained"), StringIO()
        draw(*figure.subplots(1, panels, squeeze=False)[0])
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return Markup("<svg" + text.getvalue().partition("<svg")[2])


def page(title: str, lead: str, sections: Sequence[Section], alerts: Sequence[str] = ()) -> str:
    template = Environment(autoescape=True).from_string((files(__package__) / "page.html").read_text("utf-8"))
    return template.render(title=title, lead=lead, sections=sections, alerts=alerts)


def figure(value: float | None, digits: int = 4) -> str:
    return "-" if value is None else f"{value:,.{digits}f}"
