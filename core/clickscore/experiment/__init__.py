"""The experiment file, as far as it describes the log and the features. Training adds the sections on the model.

settings.py  `data`, `entities`, `history` and the features, and the schema that they make
file.py      reads the YAML, with the overrides of `--set`
"""
