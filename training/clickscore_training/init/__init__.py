"""`clickscore init`: proposes an experiment file from a user's own log and tables.

`command` runs the steps. `samples` reads a sample of each file, `columns` infers each column's type, and `joins` finds
each table's key. `propose` turns those into a `draft`, which `dry_run` tries on the whole log. `summary` reports on it.
"""
