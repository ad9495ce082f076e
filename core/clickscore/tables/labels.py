"""Parse a log's label, conversion and weight columns."""

import numpy as np
from numpy.typing import NDArray

from clickscore.errors import BadColumn, BadValue, quote
from clickscore.values.chunks import Chunk
from clickscore.values.scalars import canonical_text, number

# The spellings of a label. -1 and 0 both mean no click, and are kept apart so that a log with both can be refused.
_LABELS = {"-1": -1.0} | dict.fromkeys(["1", "+1", "true", "t", "yes", "y"], 1.0)
_LABELS |= dict.fromkeys(["0", "false", "f", "no", "n"], 0.0)
_MAX_WEIGHT = 1e30  # weights are stored as float32, which ends at 3e38


def read_clicks(chunk: Chunk, name: str, seen_labels: set[float]) -> NDArray[np.bool_]:
    """Parse a label column into whether each row was clicked.

    Pass the same `seen_labels` for every chunk of a log. It gathers the values, so that a mix of 0 and -1 is refused.
    """
    return _read_labels(chunk, name, seen_labels, "click")


def read_conversions(chunk: Chunk, name: str, clicks: NDArray[np.bool_], seen_labels: set[float]) -> NDArray[np.bool_]:
    """Parse a conversion column as a label, which may be 1 only where `clicks` is.

    An empty cell is no conversion, since a left join to a table of conversions leaves every other row empty.
    """
    conversions = _read_labels(chunk, name, seen_labels, "conversion", may_be_empty=True)
    if (unclicked := conversions & ~clicks).any():
        problem = "a conversion with no click; count only those that follow a click, and write 0 for the others"
        raise BadColumn(chunk.location(int(unclicked.argmax())), name, problem)
    return conversions


def _read_labels(
    chunk: Chunk, name: str, seen_labels: set[float], event: str, may_be_empty: bool = False
) -> NDArray[np.bool_]:
    def parse_label(value: object) -> float:
        text = canonical_text(value)
        if text is None and may_be_empty:
            return 0
        label = _LABELS.get((text or "").lower())
        if label is None:
            found = "it is empty" if text is None else f"got {quote(value)}"
            raise BadValue(f"a label is 0/1, -1/1 or true/false; {found}")
        seen_labels.add(label)
        if {0.0, -1.0} <= seen_labels:
            raise BadValue(f"the label holds both 0 and -1; use one of them for 'no {event}'")
        return label

    return chunk.floats(name, parse_label) > 0


def read_weights(chunk: Chunk, name: str | None) -> NDArray[np.float64]:
    """Parse a weight column. Without one, each row weighs 1."""
    return chunk.floats(name, _parse_weight) if name else np.ones(len(chunk))


def _parse_weight(value: object) -> float:
    weight = number(value)
    if weight is None or not 0 <= weight < _MAX_WEIGHT:
        raise BadValue(f"a weight is a number, 0 or more; got {quote(value)}")
    return weight
