"""The Open Inference Protocol's infer message, with its binary extension, as a /predict request and back.

Each input is a column: one value for a context column, and one for each candidate otherwise.
"""

import json
import math
import struct
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from clickscore.data.names import Names
from clickscore.errors import InputError, quoted
from clickscore.schema import Schema
from clickscore_service.api.problems import Reply
from clickscore_service.messages import PredictReply, PredictRequest, check_count, decoded, encode_json

OUTPUT = "scores"
_HEADER_LENGTH = b"inference-header-content-length"
_NUMBERS = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"} | {
    f"{sign.upper()}INT{8 * size}": f"<{sign or 'i'}{size}" for sign in ("", "u") for size in (1, 2, 4, 8)
}
_MOST_VALUES = 2_000_000


class Output(Struct):
    name: str
    parameters: dict[str, Any] = {}


class Input(Output, kw_only=True):
    shape: Annotated[list[Annotated[int, Meta(ge=0, le=_MOST_VALUES)]], Meta(max_length=2)]
    datatype: str
    data: list[Any] | None = None


class Parameters(Struct):
    timeout_ms: Annotated[float, Meta(gt=0)] | None = None
    timeout: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0  # in microseconds, as Triton's clients send it
    routing_key: str | int | None = None
    binary_data_output: bool = False


class Message(Struct):
    inputs: Annotated[list[Input], Meta(max_length=2000)]
    id: str | None = None
    parameters: Parameters = msgspec.field(default_factory=Parameters)
    outputs: list[Output] = []


_decode = msgspec.json.Decoder(Message).decode


class Inference:
    def __init__(self, body: bytes, headers: dict[bytes, bytes]) -> None:
        declared = headers.get(_HEADER_LENGTH, b"%d" % len(body))
        if not declared.isdigit() or len(declared) > 9 or int(declared) > len(body):
            raise InputError("Inference-Header-Content-Length must be the length of the body's JSON part")
        self._message, self._binary = decoded(_decode, body[: int(declared)]), memoryview(body)[int(declared) :]
        if unknown := [output.name for output in self._message.outputs if output.name != OUTPUT]:
            raise InputError(f"there is no output {quoted(unknown[0])}; the only one is '{OUTPUT}'")
        if sum(math.prod(tensor.shape) for tensor in self._message.inputs) > _MOST_VALUES:
            raise InputError(f"the inputs hold over {_MOST_VALUES:,} values; send fewer candidates")

    def request(self, schema: Schema, model: str, version: int | None) -> PredictRequest:
        columns = {tensor.name: self._rows(tensor) for tensor in self._message.inputs}
        given, context, candidates = Names(columns), {}, {}
        sides = {given.find(column): side for column, side in schema.column_sides.items()}
        for name, values in columns.items():
            if sides.get(name) == "candidate":
                candidates[name] = values
            elif name in sides and (not values or any(repr(value) != repr(values[0]) for value in values[1:])):
                raise InputError(f"input {quoted(name)} is part of the context, so it takes one value")
            else:
                context[name] = values[0] if values else None
        if len({len(values) for values in candidates.values()}) != 1:
            wanted = ", ".join(schema.request_columns(["candidate"]) or schema.candidate)
            raise InputError(f"the candidates' inputs ({wanted}) must be given, and have the same first dimension")
        rows = [dict(zip(candidates, row, strict=True)) for row in zip(*candidates.values(), strict=True)]
        options = self._message.parameters
        return PredictRequest(
            rows, model, context, version, options.timeout_ms or options.timeout / 1000 or None, options.routing_key
        )

    def _rows(self, tensor: Input) -> list[Any]:
        rows, width = [*tensor.shape, 1, 1][:2]
        check_count(rows)
        try:
            flat = (
                self._from_binary(tensor)
                if tensor.data is None
                else [each for item in tensor.data for each in (item if isinstance(item, list) else [item])]
            )
        except (ValueError, KeyError, TypeError, struct.error):
            raise InputError(
                f"input {quoted(tensor.name)} needs 'data', or a binary_data_size that fits its datatype"
            ) from None
        if len(flat) != rows * width:
            raise InputError(f"input {quoted(tensor.name)} has {len(flat):,} values for the shape {tensor.shape}")
        return flat if width == 1 else [flat[row * width : (row + 1) * width] for row in range(rows)]

    def _from_binary(self, tensor: Input) -> list[Any]:
        size = tensor.parameters["binary_data_size"]
        content, self._binary = self._binary[:size], self._binary[size:]
        if len(content) != size or (size > 8 * math.prod(tensor.shape) and tensor.datatype != "BYTES"):
            raise ValueError
        if tensor.datatype != "BYTES":
            numbers = np.frombuffer(content, _NUMBERS[tensor.datatype])
            # A narrow float means what its shortest text does, as it does in a Parquet file.
            return list(
                (numbers.astype(str).astype(float) if tensor.datatype in ("FP16", "FP32") else numbers).tolist()
            )
        texts, start = [], 0
        for _ in range(math.prod(tensor.shape)):
            (length,) = struct.unpack_from("<I", content, start)
            texts.append(str(content[start + 4 : (start := start + 4 + length)], "utf-8"))
        if start != size:
            raise ValueError
        return texts

    def reply(self, answer: PredictReply) -> Reply:
        asked = self._message.outputs[0].parameters if self._message.outputs else {}
        is_binary = asked.get("binary_data", self._message.parameters.binary_data_output)
        binary = np.array(answer.scores, "<f8").tobytes() if is_binary else b""
        content = {"parameters": {"binary_data_size": len(binary)}} if is_binary else {"data": answer.scores}
        notes = {
            name: note
            for name, note in msgspec.to_builtins(answer).items()
            if name not in ("model", "version", "scores")
        }
        head = encode_json(
            {
                "model_name": answer.model,
                "model_version": str(answer.version),
                "parameters": {name: note if note is True else json.dumps(note) for name, note in notes.items()},
                "outputs": [{"name": OUTPUT, "datatype": "FP64", "shape": [len(answer.scores)], **content}],
            }
            | ({"id": self._message.id} if self._message.id else {})
        )
        if not is_binary:
            return Reply(200, [(b"content-type", b"application/json")], head)
        return Reply(
            200, [(b"content-type", b"application/octet-stream"), (_HEADER_LENGTH, b"%d" % len(head))], head + binary
        )
