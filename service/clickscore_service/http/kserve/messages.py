"""The Open Inference Protocol's infer message, with its binary extension, as a /predict request and back.

Each input is a column: one value for a context column, and one for each candidate otherwise.
"""

import json
import math
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from clickscore.errors import InputError, quote
from clickscore.schema import Feature, Schema
from clickscore.values.grammar import Grammar
from clickscore.values.names import NameIndex
from clickscore.values.scalars import canonical_text
from clickscore_service.http.errors import HttpResponse
from clickscore_service.http.kserve.tensors import (
    MAX_VALUES,
    InputTensor,
    RequestedOutput,
    TensorReader,
    as_rows,
    as_vectors,
    check_exact_ids,
)
from clickscore_service.messages import (
    REPLY_FIELDS,
    PredictReply,
    PredictRequest,
    check_candidate_count,
    decode_body,
    encode_json,
)

_HEADER_LENGTH = b"inference-header-content-length"


class Parameters(Struct):
    """An infer message's own parameters."""

    timeout_ms: Annotated[float, Meta(gt=0)] | None = None
    timeout: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None  # in microseconds, as Triton's clients send it
    routing_key: str | int | None = None
    binary_data_output: bool | None = None


class Message(Struct):
    """The JSON part of an infer message."""

    inputs: Annotated[list[InputTensor], Meta(max_length=2000)]
    id: str | None = None
    parameters: Parameters | None = None
    outputs: list[RequestedOutput] | None = None


_decode_strictly = msgspec.json.Decoder(Message).decode


def _decode(body: bytes) -> Message:
    """Parse a message. Python's clients write NaN and Infinity, which JSON lacks and only the slower `json` reads."""
    try:
        return _decode_strictly(body)
    except msgspec.DecodeError as error:
        if isinstance(error, msgspec.ValidationError):
            raise
        try:
            parsed = json.loads(body.decode(), parse_constant=lambda word: None if word == "NaN" else float(word))
            encode_json(parsed)  # refuses half of a surrogate pair, which `json` lets through
        except ValueError:
            raise error from None
    return msgspec.convert(parsed, Message)


class InferRequest:
    """One infer message, parsed. It gives the request to score, and formats the reply as the message asked.

    `outputs` names those that the message may ask for.
    """

    def __init__(self, body: bytes, headers: dict[bytes, bytes], outputs: list[str]) -> None:
        declared = headers.get(_HEADER_LENGTH, b"%d" % len(body))
        if not declared.isdigit() or len(declared) > 9 or int(declared) > len(body):
            raise InputError("Inference-Header-Content-Length must be the length of the body's JSON part")
        self._message = decode_body(_decode, body[: int(declared)])
        self._reader = TensorReader(memoryview(body)[int(declared) :])
        self._options, self._outputs = self._message.parameters or Parameters(), self._message.outputs or []
        if unknown := [output.name for output in self._outputs if output.name not in outputs]:
            raise InputError(f"there is no output {quote(unknown[0])}; this version has {' and '.join(outputs)}")
        if sum(math.prod(tensor.shape) for tensor in self._message.inputs) > MAX_VALUES:
            raise InputError(f"the inputs hold over {MAX_VALUES:,} values; send fewer candidates")

    def request(self, schema: Schema, model: str, version: int | None) -> PredictRequest:
        """The message's columns as a context and candidates, by the sides that `schema` gives them."""
        is_strict = Grammar.of(schema).is_strict
        given = NameIndex(dict.fromkeys(tensor.name for tensor in self._message.inputs))
        columns = {given.find(column): column for column in schema.column_sides}
        sides = {name: schema.column_sides[column] for name, column in columns.items()}
        count = max(
            (tensor.rows for tensor in self._message.inputs if sides.get(tensor.name) == "candidate"), default=0
        )
        context: dict[str, Any] = {}
        candidates: dict[str, list[Any]] = {}
        for tensor in self._message.inputs:
            name, column = tensor.name, columns.get(tensor.name, "")
            feature = schema.context.get(column)
            flat_list = feature if feature and feature.type == "list" and len(tensor.shape) == 1 else None
            if not flat_list:
                check_candidate_count(tensor.rows)
            values = self._reader.values(tensor, column in schema.vectors)
            if is_strict and column in schema.id_columns:
                check_exact_ids(tensor, values)
            if column in schema.vectors and feature:
                context[name] = _only_value(name, as_vectors(tensor, values, is_context=True))
            elif column in schema.vectors:
                candidates[name] = as_vectors(tensor, values, is_context=False)
            elif sides.get(name) == "candidate":
                candidates[name] = as_rows(tensor, values)
            elif flat_list and _are_members(name, values, flat_list, count, is_strict):
                context[name] = values
            elif name in sides:
                context[name] = _only_value(name, as_rows(tensor, values))
            else:
                context[name] = next(iter(as_rows(tensor, values)), None)  # a canary may use it
        if len({len(values) for values in candidates.values()}) != 1:
            wanted = ", ".join(schema.request_columns(["candidate"]) or schema.candidate)
            raise InputError(f"the candidates' inputs ({wanted}) must be given, and have the same first dimension")
        rows = [dict(zip(candidates, row, strict=True)) for row in zip(*candidates.values(), strict=True)]
        timeout_ms = self._options.timeout_ms or (self._options.timeout or 0) / 1000 or None
        return PredictRequest(rows, model, context, version, timeout_ms, self._options.routing_key)

    def reply(self, reply: PredictReply) -> HttpResponse:
        """The outputs that were asked for, or else all, each in JSON or binary, with any warnings as parameters.

        An output is left out if the version that answered lacks it, as a canary may.
        """
        options = {output.name: output.parameters or {} for output in self._outputs}
        tensors, binary = [], list[bytes]()
        for name in options or REPLY_FIELDS.values():
            if (scores := getattr(reply, name)) is None:
                continue
            asked = options.get(name, {}).get("binary_data")
            content: dict[str, Any] = {"data": scores}
            if self._options.binary_data_output if asked is None else asked:
                binary.append(np.array(scores, "<f8").tobytes())
                content = {"parameters": {"binary_data_size": len(binary[-1])}}
            tensors.append({"name": name, "datatype": "FP64", "shape": [len(scores)], **content})
        warnings = {
            name: warning
            for name, warning in msgspec.to_builtins(reply).items()
            if name not in ("model", "version", *REPLY_FIELDS.values())
        }
        head = encode_json(
            {
                "model_name": reply.model,
                "model_version": str(reply.version),
                "parameters": {
                    name: warning if warning is True else json.dumps(warning) for name, warning in warnings.items()
                },
                "outputs": tensors,
            }
            | ({"id": self._message.id} if self._message.id else {})
        )
        if not binary:
            return HttpResponse(200, [(b"content-type", b"application/json")], head)
        headers = [(b"content-type", b"application/octet-stream"), (_HEADER_LENGTH, b"%d" % len(head))]
        return HttpResponse(200, headers, b"".join([head, *binary]))


def _is_repeated(values: list[Any]) -> bool:
    return all(repr(value) == repr(values[0]) for value in values[1:])


def _only_value(name: str, rows: list[Any]) -> Any:
    """A context column's value, which a client that sends a table repeats for each candidate."""
    if not rows or not _is_repeated(rows):
        raise InputError(
            f"input {quote(name)} is part of the context, so it takes one value; a list has the shape [1, L]"
        )
    return rows[0]


def _are_members(name: str, values: list[Any], feature: Feature, candidates: int, is_strict: bool) -> bool:
    """Whether a context list of shape [L] is L members, and not a column of whole lists."""
    if len(values) == 1 or any(_is_whole_list(value, feature) for value in values):
        return False
    if len(values) != candidates or not values or not _is_repeated(values):
        return True
    if is_strict and canonical_text(values[0]) is not None:  # a missing value is the same either way
        raise InputError(
            f"input {quote(name)} repeats one value as often as there are candidates; send the shape "
            f"[1, {candidates}] for a list of {candidates} members, or [1] or [{candidates}, 1] for a list of one"
        )
    return False


def _is_whole_list(value: object, feature: Feature) -> bool:
    if isinstance(value, str):
        return feature.separator in value or value.lstrip().startswith("[")
    return isinstance(value, list)
