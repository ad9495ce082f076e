"""From a request and the stored records to a model's inputs.

The files, in the order that a request meets them:

- `assembler`: the entry point. It fetches a request's records, and then encodes the request.
- `plan`: where each column comes from for the names that the caller sent, and where each feature goes in the inputs.
- `row_group`: the context, or candidates that were sent with the same names, which are handled a column at a time.
- `fetcher`: gets records from the caches, and the rest from the feature store.
- `record_cache`: one entity's encoded records.
- `record_encoder`: turns raw values and stored JSON records into embedding ids.
- `history_lookup`: a group's history features, with `history_keys` and `history_records`. `history_age` says
  whether they are stale.
- `warnings`: what the reply says about missing or bad records, and ignored names.
- `encoded`: the result, which is what the batcher and the inference engine take.
- `drift`: counts scores and feature states for the metrics, after scoring.

`explain` runs the same path for `clickscore explain`.

Each loaded version has its own assembler, caches and drift counter. They may be built on any thread. After that only
the event loop uses them, so there are no locks, and long work yields to other requests as it goes.

This is the server's hot path. Work for each candidate is left to `map`, `zip` and `bytes.join`, which loop in C. Ids
travel as packed int32 `bytes`, because joining those is far cheaper than stacking small NumPy arrays.
"""
