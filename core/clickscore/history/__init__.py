"""History features: counts and lists of a log's earlier rows, computed the same way for training and for serving.

layout.py   which features share a table, a row's key in it, and a feature's value from its counts
events.py   reads a log as events: each row's time, weight, click and keys
spool.py    frames in a temporary file, and partitioning by key through one, which keeps memory bounded
as_of.py    the one computation: a key's counts and clicked lists as of any time
rows.py     that computation for each row of a file, for `train`, `compare` and `score`
records.py  the same for each key at the log's end, as the records that a server reads
changes.py  keeps a log's events between refreshes, and finds the keys that may have changed
refresh.py  `clickscore features refresh`: writes those keys' records, to any `HistoryWriter`
"""
