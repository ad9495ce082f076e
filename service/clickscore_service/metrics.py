"""Every metric. Labels take names from the repository, never a caller's text.

With several workers, each writes to files in PROMETHEUS_MULTIPROC_DIR and a scrape adds them up.
"""

import os
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, disable_created_metrics
from prometheus_client.multiprocess import MultiProcessCollector, mark_process_dead

SHARED_FOLDER = os.environ.get("PROMETHEUS_MULTIPROC_DIR")

disable_created_metrics()
_registry = CollectorRegistry()

_SECONDS = (0.00025, 0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5)


class TalliedHistogram(Histogram):
    """`tally` is several times quicker than `observe`. What it counts shows after `publish_tallies`."""

    series: ClassVar[list["TalliedHistogram"]] = []

    def _metric_init(self) -> None:
        super()._metric_init()
        self._counts, self._total = [0] * len(self._upper_bounds), 0.0
        self.series.append(self)

    def tally(self, amount: float) -> None:
        self._counts[bisect_left(self._upper_bounds, amount)] += 1
        self._total += amount

    @classmethod
    def publish_tallies(cls) -> None:
        for own in cls.series:
            counts, total, own._counts, own._total = own._counts, own._total, [0] * len(own._counts), 0.0
            own._sum.inc(total)
            for bucket, count in zip(own._buckets, counts, strict=True):
                if count:
                    bucket.inc(count)


def counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(name, meaning, labels, namespace="clickscore", registry=_registry)


def _histogram(name: str, meaning: str, buckets: Iterable[float], *labels: str) -> TalliedHistogram:
    return TalliedHistogram(name, meaning, labels, namespace="clickscore", registry=_registry, buckets=list(buckets))


def gauge(name: str, meaning: str, *labels: str, summed: bool = False) -> Gauge:
    return Gauge(
        name,
        meaning,
        labels,
        namespace="clickscore",
        registry=_registry,
        multiprocess_mode="livesum" if summed else "livemin",
    )


requests = counter("requests", "Scoring requests, by outcome.", "model", "outcome")
request_duration = _histogram("request_duration_seconds", "From a request's arrival to its reply.", _SECONDS, "model")
stage_duration = _histogram(
    "stage_duration_seconds", "Time in each stage of a request.", (0.00005, 0.0001, *_SECONDS), "stage"
)
batch_rows = _histogram("batch_size", "Rows in one run of a graph.", (1, 2, 4, 8, 16, 32, 64, 128, 256, 512), "graph")
in_flight = gauge("requests_in_flight", "Requests admitted and not yet answered.", summed=True)

model_version = gauge("model_version", "The served version; with several workers, the lowest.", "model")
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


def collect() -> Iterable[Metric]:
    if not SHARED_FOLDER:
        return _registry.collect()
    for file in Path(SHARED_FOLDER).glob("gauge_live*.db"):  # uvicorn has no hook for a worker's death
        pid = int(file.stem.rpartition("_")[2])
        try:
            os.kill(pid, 0)
        except (ProcessLookupError, PermissionError):
            with suppress(FileNotFoundError):
                mark_process_dead(pid)
    return list(MultiProcessCollector(None).collect())
