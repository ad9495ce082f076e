"""Metrics and logs: `metrics` declares the series, `aggregation` adds up the workers', and `logs` writes lines."""
