"""Golden requests, which carry PyTorch's logits: real rows to verify a bundle, and synthetic ones to store in it."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from clickscore.bundle.bundle import GoldenRequest
from clickscore.encoding.encoder import Encoder
from clickscore.encoding.fields import Field, NumberField, VectorField
from clickscore.runtime.batch_limits import BatchLimits
from clickscore.runtime.outputs import CONVERSION_LOGIT, LOGIT
from clickscore.tables.dtypes import series_of
from clickscore.values.chunks import Chunk
from clickscore.values.grammar import CURRENT
from clickscore_training.evaluation.predict import tensors
from clickscore_training.export.graphs import ServingModule

Row = dict[str, Any]

# Candidates in each request. More and larger slates check more shapes, and take longer: once at export for the
# verified ones, and at every load for the stored ones.
_VERIFIED_SLATE_SIZES = (1, 1, 2, 7, 30, 200)
_STORED_SLATE_SIZES = (3, 1, 24)
# How common a value must be in the sample to be stored. More reveals less of anyone; less exercises more embeddings.
_MIN_COUNT = 5
_MIN_CONTEXT_SHARE = 0.01  # for context values, which describe people
_MAX_VALUES = 20  # of a column, commonest first; more vary the requests more, and reveal more of the log
# Names of context columns that may identify a person. None of their values is stored.
_IDENTIFIER_NAME = re.compile(r"(^|[^a-z])(id|ip|uid|key|user|email|cookie)$|^user_?id$", re.IGNORECASE)


def verification_requests(
    served: ServingModule, limits: BatchLimits, encoder: Encoder, sample: Chunk
) -> list[GoldenRequest]:
    """Returns requests drawn from real training rows. They hold users' data, so they are never stored."""
    random = np.random.default_rng(0)
    schema = encoder.schema

    def draw_rows(names: Sequence[str], count: int) -> list[Row]:
        chosen = sample.take(random.integers(len(sample), size=count))
        columns = {name: chosen.columns[name].to_list() for name in names}
        for name in columns.keys() & schema.vectors.keys():  # a table's are packed, and a request's are not
            vectors = chosen.apply(name, CURRENT.rule(schema.vectors[name]))
            columns[name] = [None if vector is None else vector.tolist() for vector in vectors]
        return [{name: column[index] for name, column in columns.items()} for index in range(count)]

    return [
        _score_request(
            served, limits, encoder, draw_rows([*schema.context], 1)[0], draw_rows([*schema.candidate], size)
        )
        for size in _VERIFIED_SLATE_SIZES
    ]


def synthetic_requests(
    served: ServingModule, limits: BatchLimits, encoder: Encoder, sample: Chunk
) -> list[GoldenRequest]:
    """Returns the requests that a bundle stores, for a server to check it by.

    Each field is drawn on its own from its frequent values, so a bundle reveals no row and no user.
    """
    random = np.random.default_rng(0)
    schema = encoder.schema
    choices: dict[str, list[Any]] = {}
    for name, side in schema.column_sides.items():
        if name in schema.maps:
            choices[name] = [{}]
        elif (
            side == "context" and (name in schema.keys or _IDENTIFIER_NAME.search(name)) and _is_category(encoder, name)
        ):
            choices[name] = ["example"]
        elif side != "bias":
            share = _MIN_CONTEXT_SHARE if side == "context" else 0
            choices[name] = _frequent_values(sample, name, encoder.fields.get(name), share)

    def draw_row(side: str) -> Row:
        names = [name for name in choices if schema.column_sides[name] == side]
        return {name: choices[name][random.integers(len(choices[name]))] for name in names}

    return [
        _score_request(served, limits, encoder, draw_row("context"), [draw_row("candidate") for _ in range(size)])
        for size in _STORED_SLATE_SIZES
    ]


def _is_category(encoder: Encoder, name: str) -> bool:
    return name not in encoder.fields or encoder.fields[name].feature.type == "category"


def _frequent_values(sample: Chunk, name: str, field: Field | None, min_share: float) -> list[Any]:
    """Returns a column's values that are safe to store: bucket edges, made-up times or vectors, or common ones."""
    if isinstance(field, NumberField):
        return [float(f"{edge:.3g}") for edge in field.edges] or [0]
    if isinstance(field, VectorField):
        return _made_up_vectors(field)
    if field and field.feature.type == "timestamp":
        return [f"2024-03-0{day}T{3 * day:02}:30:00Z" for day in range(1, 8)]
    is_list = field is not None and field.feature.type == "list"
    counts: Counter[str] = Counter()
    if name in sample.columns:
        values, codes = sample.apply_distinct(name, CURRENT.rule(field.feature) if field else CURRENT.key)
        for value, count in zip(values, np.bincount(codes).tolist(), strict=True):
            texts: list[Any] = value if isinstance(value, list) else [value]
            counts.update(dict.fromkeys(filter(None, texts), count))
    min_count = max(_MIN_COUNT, min_share * len(sample))
    frequent = [value for value, count in counts.most_common(_MAX_VALUES) if count >= min_count] or ["example"]
    return [frequent[start : start + 2] for start in range(len(frequent))] if is_list else frequent


def _made_up_vectors(field: VectorField) -> list[list[float]]:
    """Returns random vectors on the scale of a field's real ones. They tell no more than its scaling does."""
    center, spread = field.scaling
    vectors = center + spread * np.random.default_rng(0).uniform(-1, 1, (_MAX_VALUES, field.size))
    largest = np.finfo(np.float32).max
    return list(vectors.clip(-largest, largest).astype(np.float32).astype(str).astype(float).tolist())


def _score_request(
    served: ServingModule, limits: BatchLimits, encoder: Encoder, context: Row, candidates: list[Row]
) -> GoldenRequest:
    """Returns the request with PyTorch's logits.

    PyTorch is given the rows as training gives them: encoded in bulk, with a context for each.
    """
    rows = [context | candidate for candidate in candidates]
    columns = {name: series_of([row[name] for row in rows]) for name in rows[0]}
    inputs = encoder.encode_chunk(Chunk(columns, "a verification request", np.arange(len(rows))))
    values = np.empty((len(served.output_names), len(rows)), np.float32)
    with torch.no_grad():
        for indices, batch in limits.split(inputs, len(rows)):
            values[:, indices] = torch.stack(served(tensors(batch, torch.device("cpu")))).numpy()
    outputs = dict(zip(served.output_names, values.tolist(), strict=True))
    return GoldenRequest(
        context=context, candidates=candidates, logits=outputs[LOGIT], conversion_logits=outputs.get(CONVERSION_LOGIT)
    )
