"""Every metric. Labels take names from the repository, never a caller's text.

These are one process's values; `aggregation` adds up those of several workers.
"""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable
from functools import cache
from operator import itemgetter
from typing import Any, TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, disable_created_metrics
from prometheus_client.metrics import MetricWrapperBase

M = TypeVar("M", bound=MetricWrapperBase)

disable_created_metrics()
_registry = CollectorRegistry()
_labelled: list[MetricWrapperBase] = []
_histograms: list["TalliedHistogram"] = []
lowest_gauges: set[str] = set()  # with several workers, these show the lowest value and all else the sum

_SECONDS = (0.00025, 0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


class TalliedHistogram(Histogram):
    """`tally` is several times quicker than `observe`. What it counts shows after `publish_tallies`."""

    def _metric_init(self) -> None:
        super()._metric_init()
        self._counts, self._total = [0] * len(self._upper_bounds), 0.0

    def tally(self, amount: float) -> None:
        self._counts[bisect_left(self._upper_bounds, amount)] += 1
        self._total += amount

    def publish(self) -> None:
        counts, total, self._counts, self._total = self._counts, self._total, [0] * len(self._counts), 0.0
        self._sum.inc(total)
        for bucket, count in zip(self._buckets, counts, strict=True):
            if count:
                bucket.inc(count)


def _declare(kind: type[M], name: str, meaning: str, labels: tuple[str, ...], **more: Any) -> M:
    metric = kind(name, meaning, labels, namespace="clickscore", registry=_registry, **more)
    if labels:
        _labelled.append(metric)
    return metric


def counter(name: str, meaning: str, *labels: str) -> Counter:
    return _declare(Counter, name, meaning, labels)


def _histogram(name: str, meaning: str, buckets: Iterable[float], label: str) -> TalliedHistogram:
    _histograms.append(_declare(TalliedHistogram, name, meaning, (label,), buckets=list(buckets)))
    return _histograms[-1]


def gauge(name: str, meaning: str, *labels: str, summed: bool = False) -> Gauge:
    if not summed:
        lowest_gauges.add(f"clickscore_{name}")
    return _declare(Gauge, name, meaning, labels)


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
shadow_difference = _histogram(
    "shadow_difference",
    "A request's mean absolute difference between shadow and live scores.",
    (1e-6, 1e-5, 1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3),
    "model",
)

cache_hits = counter("cache_hits", "Records found in the cache.", "entity")
cache_misses = counter("cache_misses", "Records that a cached entity had to read from the store.", "entity")
cache_bytes = gauge("cache_bytes", "The estimated size of all cached records and towers.", summed=True)
tower_rows = counter("tower_rows", "Rows of slates, by how their towers came: kept, computed or skipped.", "outcome")
cache_tracking = gauge("cache_tracking", "1 while Redis reports changes to an entity's records.", "entity")
store_errors = counter("store_errors", "Failed reads of the store.", "kind")
record_problems = counter(
    "record_problems", "Records used that were missing, invalid or incomplete.", "entity", "problem"
)

scores = counter("scores", "Scores at or below `le`; use it as a histogram's buckets.", "model", "version", "le")
score_sum = counter("score_sum", "The sum of all scores.", "model", "version")
feature_values = counter(
    "feature_values", "Values scored, by state: known, unseen or missing.", "model", "feature", "state"
)


for kind in ("connection", "timeout", "no_marker"):
    store_errors.labels(kind)  # at zero, so that the first error shows as a rise


@cache
def request_series(model: str, outcome: str) -> tuple[Counter, Histogram]:
    """Quicker than `labels`. Nothing else may keep a model's series, since `forget_model` could not reach it."""
    return requests.labels(model, outcome), request_duration.labels(model)


def publish_tallies() -> None:
    for histogram in _histograms:
        for labels in list(histogram._metrics):  # a copy, since a loading thread may add a series
            histogram.labels(*labels).publish()


def forget_model(name: str) -> None:
    """Drop every series of a model."""
    _forget(_labelled, ("model",), lambda model: model == name)


def keep_models(names: Collection[str]) -> None:
    """Drop the series of all other models: a request that ends after `forget_model` makes some again."""
    _forget(_labelled, ("model",), lambda model: model and model not in names)


def keep_versions(versions: Collection[tuple[str, str]], features: Collection[tuple[str, str]]) -> None:
    """Drop the series of all other versions and features. Each comes after its model's name."""
    _forget([scores, score_sum], ("model", "version"), lambda version: version not in versions)
    _forget([feature_values], ("model", "feature"), lambda feature: feature not in features)


def _forget(among: Iterable[MetricWrapperBase], labels: tuple[str, ...], is_gone: Callable[[Any], bool]) -> None:
    for metric in among:
        if set(labels) <= set(metric._labelnames):
            chosen = itemgetter(*map(metric._labelnames.index, labels))
            for values in list(metric._metrics):
                if is_gone(chosen(values)):
                    metric.remove(*values)
                    request_series.cache_clear()


def collect() -> Iterable[Metric]:
    return _registry.collect()
