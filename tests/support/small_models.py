"""Small logs, encoders and tensors for tests of models."""

import numpy as np
import polars as pl
import torch

from clickscore.encoding.encoder import Encoder
from clickscore.schema import Schema
from clickscore.values.hashing import value_hash


def write_pairs(folder, rows=6000, model="{type: xdeepfm, cin: [8], mlp: [16]}", more=""):
    """Write a log and its experiment file, and return the file's path.

    Clicks depend on the parity of a + b, which neither column shows alone.
    """
    random = np.random.default_rng(0)
    for split, count in (("train", rows), ("valid", 1000), ("test", 1000)):
        a, b = random.integers(6, size=(2, count))
        click = random.random(count) < np.where((a + b) % 2, 0.8, 0.1)
        pl.DataFrame({"a": a, "b": b, "only": split, "click": click}).write_csv(folder / f"{split}.csv")
    data = "{train: train.csv, valid: valid.csv, test: test.csv, label: click}"
    features = "context: {a: category}\ncandidate: {b: category, only: category}"
    (folder / "pairs.yaml").write_text(f"name: pairs\ndata: {data}\n{features}\nmodel: {model}\n{more}")
    return folder / "pairs.yaml"


def fields_of(shape, num_rows, shared):
    """Random float64 context and candidate embeddings. If `shared`, the context has one row, as in a slate."""
    sizes = [(1 if shared else num_rows, shape.num_context), (num_rows, shape.num_candidate)]
    return [torch.randn(*size, shape.dim, dtype=torch.float64, requires_grad=True) for size in sizes]


def small_encoder(values="xyz"):
    """An encoder of a category, a number and a list in the context, and a category and a list in the candidate."""
    known = np.sort(np.array(list(map(value_hash, values)), np.uint64))
    schema = Schema(context={"u": "category", "n": "number", "h": "list"}, candidate={"a": "category", "t": "list"})
    return Encoder(schema, dict.fromkeys("uhat", known), {"n": [0]})
