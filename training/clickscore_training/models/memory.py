"""The limit on a model's memory, which is checked from the experiment file alone."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import islice

from clickscore.errors import TooLarge
from clickscore.schema import Schema
from clickscore_training.layers.footprint import Footprint

# The default of `training.max_memory_gb`. More admits wider models, which a smaller machine then stops only after
# reading the log; less refuses models that would fit.
MAX_MEMORY_GB = 8.0

_LIBRARIES_BYTES = 800_000_000  # the memory of PyTorch, its exporter and ONNX Runtime
_VERIFICATION_ROWS = 200  # verifying a bundle scores this many rows at once, however the batches are split


def estimated_gb(footprint: Footprint) -> float:
    """The peak memory of a whole `train` on a short log with a small vocabulary."""
    return (_LIBRARIES_BYTES + footprint.fixed_bytes + _VERIFICATION_ROWS * footprint.row_bytes) / 1e9


def check_memory(
    footprint_of: Callable[[Schema], Footprint], schema: Schema, max_memory_gb: float, model_type: str, size_keys: str
) -> None:
    """Raise TooLarge if the estimate is over the limit. The message says how many features would fit."""
    needed_gb = estimated_gb(footprint_of(schema))
    if needed_gb <= max_memory_gb:
        return
    num_features = len(schema.context) + len(schema.candidate)
    max_features = bisect_right(
        range(1, num_features), max_memory_gb, key=lambda count: estimated_gb(footprint_of(_truncate(schema, count)))
    )
    smaller = f"a smaller model.{size_keys}, " if size_keys else ""
    raise TooLarge(
        f"{model_type} would take about {needed_gb:,.1f} GB to train on {num_features:,} features; "
        f"the limit is {max_memory_gb:g} GB, or about {max_features:,} features at these settings. "
        f"Use fewer features, {smaller}or another model.type; "
        "on a machine with more memory, raise training.max_memory_gb"
    )


def _truncate(schema: Schema, num_features: int) -> Schema:
    """Keep that many features, with the sides in the same proportion. The result is unvalidated: only measure it."""
    num_context = num_features * len(schema.context) // (len(schema.context) + len(schema.candidate))
    return Schema.model_construct(
        context=dict(islice(schema.context.items(), num_context)),
        candidate=dict(islice(schema.candidate.items(), num_features - num_context)),
    )
