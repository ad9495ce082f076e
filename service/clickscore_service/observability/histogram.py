"""A Prometheus histogram that counts in plain lists, as a custom collector.

A request makes seven observations. With prometheus-client's own histogram, whose every value has a lock, they take
4% of the reference workload's time.
"""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from math import inf

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString


class HistogramSeries:
    """The counts for one value of the label. It takes no lock, so two threads may very rarely lose an observation."""

    __slots__ = ("_bounds", "counts", "total")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self.counts, self.total = bounds, [0] * len(bounds), 0.0

    def observe(self, amount: float) -> None:
        self.counts[bisect_left(self._bounds, amount)] += 1
        self.total += amount


class Histogram(Collector):
    """A histogram with one label. Its methods are those of prometheus-client's that the service uses."""

    def __init__(self, name: str, help_text: str, label: str, buckets: Iterable[float]) -> None:
        self._name, self._help_text, self._label = name, help_text, label
        self._bounds = [*map(float, buckets), inf]
        self._series: dict[str, HistogramSeries] = {}

    def labels(self, value: str) -> HistogramSeries:
        return self._series.setdefault(value, HistogramSeries(self._bounds))

    def remove_by_labels(self, labels: Mapping[str, str]) -> None:
        self._series.pop(labels[self._label], None)

    def collect(self) -> Iterable[Metric]:
        family = HistogramMetricFamily(self._name, self._help_text, labels=[self._label])
        for value, series in self._series.copy().items():  # a copy, since another thread may add one
            buckets = list(zip(map(floatToGoString, self._bounds), accumulate(series.counts.copy()), strict=True))
            family.add_metric([value], buckets, series.total)
        return [family]
