"""The bundle: one immutable version of a model, as it is stored and as it is loaded for scoring.

manifest.py  manifest.json: the schema, the config, and each file's checksum
metrics.py   the training metrics in the manifest
bundle.py    `Bundle`: the loaded encoder and ONNX sessions, checked against the golden requests
"""
