"""Answering a request, whatever its transport.

`predictor` chooses the version and counts the outcome; `pipeline` takes the request through that version's stages;
`shadow` repeats it on the shadow version.
"""
