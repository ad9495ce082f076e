"""Feature stores, which keep entities' raw records: in Redis, or in tables held in the process.

A store deals in keys and JSON. It knows nothing of encoding, and never imports `features`.

- `factory`: opens the store that the settings ask for, once for each worker.
- `base`: the interface that a request reads through, what a stored record is, and how to add a store.
- `redis`: the store of `--redis`, and `clickscore features load`.
- `memory`: the store of `--table`.
- `history_folder`: the store of `--history`. `split` puts it beside either of those.
- `table_records`: turns a table's rows into records, the same way for both stores.
"""
