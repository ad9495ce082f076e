"""The HTTP transport.

A scoring request meets `protocol` (the connection), `app`, `fast_path` (the token and the request id), and `predict`,
which reads it with `bodies` and calls the predictor. `routes` and `kserve/` have the other routes.
"""
