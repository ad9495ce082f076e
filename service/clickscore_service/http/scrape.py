"""The text of `/metrics`: the counted series, and what the repository says now."""

from collections import Counter
from collections.abc import Iterable, Iterator

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily

from clickscore_service.lifecycle.manager import ModelManager
from clickscore_service.observability import aggregation

_MAX_VERSIONS_PER_STATE = 10  # more shows older held, refused and withdrawn versions; each is a series


class MetricsCollector:
    """One scrape, as a Prometheus collector. Build it on the event loop; `text` may then run on a thread."""

    def __init__(self, manager: ModelManager) -> None:
        self._loaded = {(servable.name, str(servable.version)) for servable in manager.servables()}
        self._model_gauges = list(_model_gauges(manager))

    def collect(self) -> Iterable[Metric]:
        for family in aggregation.collect():
            family.samples = [
                sample
                for sample in family.samples
                if "version" not in sample.labels or (sample.labels["model"], sample.labels["version"]) in self._loaded
            ]
            yield family
        yield from self._model_gauges

    def text(self) -> bytes:
        return generate_latest(self)


def _model_gauges(manager: ModelManager) -> Iterator[Metric]:
    """The gauges that describe each model's versions, and its served version's training."""

    def gauge(name: str, help_text: str, *labels: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"clickscore_{name}", help_text, labels=["model", *labels])

    help_text = (
        f"1 for each version that is not on standby, with why; the newest {_MAX_VERSIONS_PER_STATE} in each state."
    )
    states = gauge("version_state", help_text, "version", "state", "reason")
    newest = gauge("version_number", "The newest version in each state.", "state")
    until = gauge("trained_until_timestamp_seconds", "The time of the last row that the served version learned from.")
    rate = gauge("training_click_rate", "The click rate of the served version's training rows.")
    conversion_rate = gauge("training_conversion_rate", "The conversion rate of the served version's training clicks.")
    shares = gauge(
        "feature_training_share", "The share of values in each state on validation rows.", "feature", "state"
    )
    for name, model in manager.models.items():
        seen = Counter[str]()
        for status in model.statuses:  # newest first
            seen[status.state] += 1
            if status.state != "standby" and seen[status.state] <= _MAX_VERSIONS_PER_STATE:
                states.add_metric([name, str(status.version), status.state, (status.reason or "")[:200]], 1)
        for state, version in {status.state: status.version for status in reversed(model.statuses)}.items():
            newest.add_metric([name, state], version)
        if served := model.routing.served:
            rate.add_metric([name], served.manifest.metrics.click_rate.mean)
            if served.manifest.metrics.conversion_rate:
                conversion_rate.add_metric([name], served.manifest.metrics.conversion_rate.mean)
            if served.manifest.trained_until:
                until.add_metric([name], served.manifest.trained_until.timestamp())
            for feature, coverage in served.manifest.coverage.items():
                for value_state, share in coverage:
                    shares.add_metric([name, feature, value_state], share)
    yield from (states, newest, until, rate, conversion_rate, shares)
