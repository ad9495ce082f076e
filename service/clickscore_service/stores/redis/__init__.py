"""The feature store in Redis: one server, a Sentinel group or a cluster.

`PREFIX:ENTITY:KEY` holds a record. `PREFIX:ENTITY` is the entity's marker, which says that it was loaded.

The files, in the order that a read meets them:

- `store`: the entry point. It turns entities' keys into Redis keys, and asks for their values and TTLs.
- `reader`: joins the reads of concurrent requests into one round trip.
- `topologies`: sends that to the right nodes, for each kind of Redis.
- `pipeline`: the pipelined connection to a single server, or to Sentinel's primary.
- `presence`: when a key is absent, decides whether it is new or the entity's records are lost.
- `sampling`: the key scans and the statistics behind that decision.

Beside the reads:

- `address`: parses the URL, makes connections and names the keys.
- `invalidation`: hears of changed records in the background, and tells the caches.
- `loader`: `clickscore features load`. `capacity` checks that a load fits.
- `history_writer`: what `clickscore features refresh` writes through.

Those two use redis-py's blocking client, from `client`. Everything else runs on the event loop, and is not thread-safe.
"""
