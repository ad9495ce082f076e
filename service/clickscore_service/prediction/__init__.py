"""Answering a request, whatever its transport.

`predictor` asks `lifecycle.routing` for the version, and counts the outcome. `pipeline` takes the request through that
version's stages. Whatever follows scoring hangs on the predictor's one hook, `on_scored`, as `shadow` does.
"""
