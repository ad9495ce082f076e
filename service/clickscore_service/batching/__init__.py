"""Admission control and batching.

`admission` decides whether a request can be answered in time, and on which queue. `batcher` is that queue: it joins
small requests into batches, and runs large ones in slices.
"""
