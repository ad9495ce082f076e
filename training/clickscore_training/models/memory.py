"""The limit on a model's memory, which is checked from the experiment file alone."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import islice

from clickscore.errors import TooLarge
from clickscore.schema import Schema
from clickscore_training.layers.footprint import Footprint

MAX_MEMORY_GB = 8.0  # more admits wider models, which a smaller machine then stops only after reading the log

_LIBRARIES_BYTES = 800_000_000  # PyTorch, its exporter and ONNX Runtime
_ROWS_HELD = 200  # verification scores this many at once, however the batches are split


def estimated_gb(footprint: Footprint) -> float:
    """The peak of a whole `train` on a short log with a small vocabulary."""
    return (_LIBRARIES_BYTES + footprint.fixed_bytes + _ROWS_HELD * footprint.row_bytes) / 1e9


def check_memory(
    footprint_of: Callable[[Schema], Footprint], schema: Schema, max_memory_gb: float, model: str, size_settings: str
) -> None:
    needed, count = estimated_gb(footprint_of(schema)), len(schema.context) + len(schema.candidate)
    if needed <= max_memory_gb:
        return
    most = bisect_right(range(1, count), max_memory_gb, key=lambda kept: estimated_gb(footprint_of(_cut(schema, kept))))
    smaller = f"a smaller model.{size_settings}, " if size_settings else ""
    raise TooLarge(
        f"{model} would take about {needed:,.1f} GB to train on {count:,} features; the limit is {max_memory_gb:g} GB, "
        f"or about {most:,} features at these settings. Use fewer features, {smaller}or another model.type; "
        "on a machine with more memory, raise training.max_memory_gb"
    )


def _cut(schema: Schema, kept: int) -> Schema:
    """With only that many features, shared between the sides as before. It serves only to be measured."""
    shared = kept * len(schema.context) // (len(schema.context) + len(schema.candidate))
    return Schema.model_construct(
        context=dict(islice(schema.context.items(), shared)),
        candidate=dict(islice(schema.candidate.items(), kept - shared)),
    )
