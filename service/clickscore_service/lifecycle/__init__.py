"""A version's life in a server.

- `poller` and `scan` read the repository.
- `manager` gives each model's scan to its `reconciler`, which loads and unloads versions as `registry.policy` decides.
- `servable` is a loaded version, from a private copy in the `local_cache`.
- `routing` chooses the version that answers a request.
- `statuses` and `load_failures` say why a version does not take traffic.
"""
