"""Admission control, and the queues in which requests are batched."""
