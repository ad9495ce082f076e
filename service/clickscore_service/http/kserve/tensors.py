"""The Open Inference Protocol's input tensors, as a value for each row."""

import math
import struct
from itertools import chain
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from clickscore.errors import InputError, quote

MAX_VALUES = 2_000_000  # in one message: more admits larger requests, and each value becomes a Python object

_FLOATS = {"FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}
_INTEGERS = {f"{sign.upper()}INT{8 * size}": f"<{sign or 'i'}{size}" for sign in ("", "u") for size in (1, 2, 4, 8)}
_NUMBERS = {"BOOL": "?"} | _FLOATS | _INTEGERS


class RequestedOutput(Struct):
    """An output that a message asks for. An input has the same fields, and more."""

    name: str
    parameters: dict[str, Any] | None = None


class InputTensor(RequestedOutput, kw_only=True):
    """An input of up to two dimensions. Without `data`, its values are in the message's binary part."""

    shape: Annotated[list[Annotated[int, Meta(ge=0, le=MAX_VALUES)]], Meta(max_length=2)]
    datatype: str
    data: list[Any] | None = None

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def width(self) -> int:
        return self.shape[1] if self.shape[1:] else 1


class TensorReader:
    """Reads a message's inputs in order, since those without `data` lie end to end in `binary`."""

    def __init__(self, binary: memoryview) -> None:
        self._binary = binary

    def values(self, tensor: InputTensor, is_vector: bool = False) -> list[Any]:
        """The next input's values: flat, row after row."""
        try:
            flat = self._from_binary(tensor, is_vector) if tensor.data is None else _flatten(tensor, tensor.data)
        except (ValueError, KeyError, TypeError, struct.error):
            raise InputError(
                f"input {quote(tensor.name)} needs 'data', or a binary_data_size that fits its datatype"
            ) from None
        if len(flat) != tensor.rows * tensor.width:
            raise InputError(f"input {quote(tensor.name)} has {len(flat):,} values for the shape {tensor.shape}")
        return flat

    def _from_binary(self, tensor: InputTensor, is_vector: bool) -> list[Any]:
        size = (tensor.parameters or {})["binary_data_size"]
        content, self._binary = self._binary[:size], self._binary[size:]
        if len(content) != size or (size > 8 * math.prod(tensor.shape) and tensor.datatype != "BYTES"):
            raise ValueError
        if tensor.datatype != "BYTES":
            numbers = np.frombuffer(content, _NUMBERS[tensor.datatype])
            # A narrow float means what its shortest text does, as in a Parquet file. A vector stays float32 either way.
            is_narrow = tensor.datatype == "FP16" or (tensor.datatype == "FP32" and not is_vector)
            return list((numbers.astype(str).astype(float) if is_narrow else numbers).tolist())
        texts, start = [], 0
        for _ in range(math.prod(tensor.shape)):
            (length,) = struct.unpack_from("<I", content, start)
            texts.append(str(content[start + 4 : (start := start + 4 + length)], "utf-8"))
        if start != size:
            raise ValueError
        return texts


def _flatten(tensor: InputTensor, data: list[Any]) -> list[Any]:
    if list not in set(map(type, data)):
        return data
    for index, row in enumerate(data):
        if type(row) is not list or len(row) != tensor.width:
            found = f"has {len(row):,} values" if type(row) is list else "is not an array"
            raise InputError(
                f"input {quote(tensor.name)} has the shape {tensor.shape}, but its row {index} {found}; "
                f"give each row {tensor.width:,}, and pad a short list with null, NaN or empty text"
            )
    return list(chain.from_iterable(data))


def as_rows(tensor: InputTensor, values: list[Any]) -> list[Any]:
    """A value for each row, which is a list unless the tensor is one value wide."""
    width = tensor.width
    return values if width == 1 else [values[row * width : (row + 1) * width] for row in range(tensor.rows)]


def as_vectors(tensor: InputTensor, values: list[Any], is_context: bool) -> list[Any]:
    """A vector for each row. Numbers of shape [size] are one context's, and a row of only null or NaN is missing."""
    is_flat = is_context and len(tensor.shape) == 1 and tensor.datatype != "BYTES"
    return [
        None if isinstance(row, list) and all(item is None or item != item for item in row) else row
        for row in ([values] if is_flat else as_rows(tensor, values))
    ]


def check_exact_ids(tensor: InputTensor, values: list[Any]) -> None:
    """Refuse ids from the magnitude on at which neighbouring integers round to the same float."""
    if tensor.datatype not in _FLOATS:
        return
    limit = 2 ** (np.finfo(_FLOATS[tensor.datatype]).nmant + 1)
    for value in values:
        if type(value) in (int, float) and abs(value) >= limit:
            raise InputError(
                f"input {quote(tensor.name)} holds {quote(value)} as {tensor.datatype}, which loses an id's digits "
                f"from {limit:,} on; send it as INT64 or BYTES"
            )
