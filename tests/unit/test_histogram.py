"""The service's histogram shows what prometheus-client's own would."""

import prometheus_client
from hypothesis import given
from hypothesis import strategies as st

from clickscore_service.observability.histogram import Histogram

BUCKETS = (0.00025, 0.5, 1, 2.5, 512)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(BUCKETS) | st.floats(0, 1000))))
def test_it_gives_the_samples_of_the_librarys_histogram(observations):
    both = Histogram("h", "", "k", BUCKETS), prometheus_client.Histogram("h", "", ["k"], registry=None, buckets=BUCKETS)
    for histogram in both:
        for label, amount in [*observations, ("gone", 1)]:
            histogram.labels(label).observe(amount)
        histogram.remove_by_labels({"k": "gone"})
    (ours,), (theirs,) = (histogram.collect() for histogram in both)
    assert ours.samples == [sample for sample in theirs.samples if sample.name != "h_created"]
