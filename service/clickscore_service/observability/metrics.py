"""Every metric. Labels take names from the repository, never a caller's text.

These are one process's values; `aggregation` adds up those of several workers.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, disable_created_metrics
from prometheus_client.metrics import MetricWrapperBase

from clickscore.runtime.outputs import CONVERSION_LOGIT, LOGIT
from clickscore_service.observability.histogram import Histogram, HistogramSeries

M = TypeVar("M", bound=MetricWrapperBase)

disable_created_metrics()
_registry = CollectorRegistry()
_by_model: list[MetricWrapperBase | Histogram] = []  # the metrics with a `model` label
lowest_gauges: set[str] = set()  # with several workers, these show the lowest value and all else the sum

STAGES = ("parse", "lookup", "encode", "queue", "model")
# More buckets give finer percentiles, and each is a series.
_SECONDS = (0.00025, 0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


def _declare(kind: type[M], name: str, help_text: str, labels: tuple[str, ...]) -> M:
    metric = kind(name, help_text, labels, namespace="clickscore", registry=_registry)
    if "model" in labels:
        _by_model.append(metric)
    return metric


def counter(name: str, help_text: str, *labels: str) -> Counter:
    return _declare(Counter, name, help_text, labels)


def _histogram(name: str, help_text: str, buckets: Iterable[float], label: str) -> Histogram:
    histogram = Histogram(f"clickscore_{name}", help_text, label, buckets)
    _registry.register(histogram)
    if label == "model":
        _by_model.append(histogram)
    return histogram


def gauge(name: str, help_text: str, *labels: str, summed: bool = False) -> Gauge:
    """Declare a gauge. With several workers it shows their lowest value, or if `summed` their sum."""
    if not summed:
        lowest_gauges.add(f"clickscore_{name}")
    return _declare(Gauge, name, help_text, labels)


requests = counter("requests", "Scoring requests, by outcome.", "model", "outcome")
request_duration = _histogram("request_duration_seconds", "From a request's arrival to its reply.", _SECONDS, "model")
stage_duration = _histogram(
    "stage_duration_seconds", "Time in each stage of a request.", (0.00005, 0.0001, *_SECONDS), "stage"
)
batch_rows = _histogram("batch_size", "Rows in one run of a graph.", (1, 2, 4, 8, 16, 32, 64, 128, 256, 512), "graph")
in_flight = gauge("requests_in_flight", "Requests admitted and not yet answered.", summed=True)

model_version = gauge("model_version", "The served version; with several workers, the lowest.", "model")
versions_as_wanted = gauge("versions_as_wanted", "0 while what is loaded is not what the repository asks for.", "model")
loads = counter("version_loads", "Attempts to load a version, by outcome.", "model", "outcome")
repository_readable = gauge("repository_readable", "0 while a model's folder or state cannot be read.", "model")
canary_fallbacks = counter(
    "canary_fallbacks", "Requests that the canary refused and the served version answered.", "model"
)
shadow_requests = counter("shadow_requests", "Requests offered to the shadow version, by outcome.", "model", "outcome")
shadow_differences = {  # by the graph's output, as are `score_buckets` and `score_sums`
    output: _histogram(
        name,
        f"A request's mean absolute difference between shadow and live {meaning}.",
        (1e-6, 1e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3),
        "model",
    )
    for output, name, meaning in [
        (LOGIT, "shadow_difference", "scores"),
        (CONVERSION_LOGIT, "shadow_conversion_difference", "conversion scores"),
    ]
}

cache_hits = counter("cache_hits", "Records found in the cache.", "entity")
cache_misses = counter("cache_misses", "Records that a cached entity had to read from the store.", "entity")
cache_bytes = gauge("cache_bytes", "The estimated size of all cached records and towers.", summed=True)
tower_rows = counter(
    "tower_rows", "Candidates by tower cache outcome: kept (a hit), computed (a miss) or skipped.", "outcome"
)
cache_tracking = gauge("cache_tracking", "1 while Redis reports changes to an entity's records.", "entity")
store_errors = counter("store_errors", "Failed reads of the store.", "kind")
record_problems = counter(
    "record_problems", "Records used that were missing, invalid or incomplete.", "entity", "problem"
)
history_stale = gauge("history_stale", "1 while the served version's history is older than its max_age.", "model")
history_refreshed = gauge("history_refreshed_timestamp_seconds", "When that history was last refreshed.", "model")
history_last_impression = gauge(
    "history_last_impression_timestamp_seconds", "The time of the last row that it has counted.", "model"
)

score_buckets = {
    LOGIT: counter("scores", "Scores at or below `le`; use it as a histogram's buckets.", "model", "version", "le"),
    CONVERSION_LOGIT: counter("conversion_scores", "Conversion scores at or below `le`.", "model", "version", "le"),
}
score_sums = {
    LOGIT: counter("score_sum", "The sum of all scores.", "model", "version"),
    CONVERSION_LOGIT: counter("conversion_score_sum", "The sum of all conversion scores.", "model", "version"),
}
feature_values = counter(
    "feature_values", "Values scored, by state: known, unseen or missing.", "model", "feature", "state"
)
log_lines_dropped = counter("log_lines_dropped", "Log lines lost because stderr was not read, or was closed.")

_stage_series = [stage_duration.labels(stage) for stage in STAGES]
for kind in ("connection", "timeout", "no_marker"):
    store_errors.labels(kind)  # at zero, so that the first error shows as a rise


@cache
def request_series(model: str, outcome: str) -> tuple[Counter, HistogramSeries]:
    """A request's counter and histogram, quicker than by `labels`.

    Nothing else may keep a model's series, since `keep_models` could not reach it.
    """
    return requests.labels(model, outcome), request_duration.labels(model)


def observe_stages(seconds: Sequence[float]) -> None:
    """Count a request's time in each of STAGES."""
    for series, amount in zip(_stage_series, seconds, strict=True):
        series.observe(amount)


def keep_models(names: Collection[str]) -> None:
    """Drop the series of all other models."""
    for metric in _by_model:
        _keep_series(metric, ("model",), {("",), *zip(names)})
    request_series.cache_clear()


def set_history_ages(ages: Mapping[str, tuple[bool, float, float]]) -> None:
    """Set whether each model's history is stale, when it was refreshed and its last row's time. Drops all others."""
    for index, metric in enumerate([history_stale, history_refreshed, history_last_impression]):
        _keep_series(metric, ("model",), set(zip(ages)))
        for model, values in ages.items():
            metric.labels(model).set(values[index])


def keep_versions(versions: Collection[tuple[str, str]], features: Collection[tuple[str, str]]) -> None:
    """Drop the series of all other versions and features. Each comes after its model's name."""
    for metric in (*score_buckets.values(), *score_sums.values()):
        _keep_series(metric, ("model", "version"), versions)
    _keep_series(feature_values, ("model", "feature"), features)


def _keep_series(
    metric: MetricWrapperBase | Histogram, labels: tuple[str, ...], kept: Collection[tuple[str, ...]]
) -> None:
    """Drop a metric's series unless their values of `labels` are among `kept`."""
    present = {
        tuple(map(sample.labels.__getitem__, labels)) for family in metric.collect() for sample in family.samples
    }
    for values in present.difference(kept):
        metric.remove_by_labels(dict(zip(labels, values, strict=True)))


def collect() -> Iterable[Metric]:
    """This process's values."""
    return _registry.collect()
