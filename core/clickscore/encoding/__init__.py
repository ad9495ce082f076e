"""Raw values in, embedding ids out: the one encoder of training, offline scoring and the service.

parsing.py   a column as hashes, numbers or times: the step that needs no vocabulary
fields.py    a `Field` class for each feature type, which maps values to that feature's range of ids
encoder.py   `Encoder`: builds a model's fields, groups them into graph inputs, and saves and loads them
ragged.py    lists of ids without padding
vectors.py   vectors, standardised and without repeats
coverage.py  counts missing and unseen values

To add a feature type:

1. Name it in `Feature.type` in schema.py, with its settings, and see that `Feature.is_single` is right for it.
2. Give it a rule for one raw value in `Grammar.rule` in values/grammar.py.
3. Parse a column of it in `_parse_column` in parsing.py.
4. Write its `Field` in fields.py. `encode` and `encode_column` must give the same ids.
5. Build that field in `Encoder.__init__` in encoder.py. What it learns from the data goes in `save` and `load`,
   and is fitted in clickscore_training/data/vocabulary.py.

A type with several ids for each value also needs its greatest length in `_max_length` in runtime/batch_limits.py.
A vector has one id, which says whether it is missing, and its floats are a further input: see `Encoder.vector_specs`.
Training's golden requests and leakage checks, and the service's value encoders and KServe routes, also branch on the
type: search for `feature.type`. `clickscore init` proposes a column's type in clickscore_training/init/columns.py.
"""
