"""Running one version's graphs.

`engine` runs them, `planner` says in which batches or slices and for how long, and `tower_cache` keeps what depends on
a candidate alone, in the slots of a `hash_index`.
"""
