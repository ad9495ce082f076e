"""One model definition -> a graph for each role. They share one file of weights."""

import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from xxhash import xxh3_128_digest

from clickscore.encoding.encoder import Encoder
from clickscore.runtime.session import LOGIT, PROBABILITY
from clickscore_training.export.tower_split import cut
from clickscore_training.layers.embedding import IdTensors
from clickscore_training.layers.folding import frozen
from clickscore_training.layers.towers import towers_pay, with_towers
from clickscore_training.models.base import ClickModel

_ROWS_FILE = "model.onnx"
_WEIGHTS_FILE = "weights.bin"
_OPSET = 18
_LARGEST_INLINE_BYTES = 1024
_ALIGNMENT = 64


class ServingModule(nn.Module):
    """A model as it is served: with bias fields at their defaults."""

    intercept: Tensor

    def __init__(self, model: ClickModel) -> None:
        super().__init__()
        self.body = model.body
        self.register_buffer("intercept", model.served_intercept().detach())
        self.eval()

    def forward(self, ids: IdTensors) -> tuple[Tensor, Tensor]:
        logits = self.body(ids) + self.intercept
        return logits, logits.sigmoid()


def export(model: ClickModel, encoder: Encoder, folder: Path) -> dict[str, str]:
    """Returns each role's file."""
    with frozen(model), torch.no_grad():
        graphs = {role: trace(ServingModule(model), encoder, one_context=role == "slate") for role in ("rows", "slate")}
        if model.settings.may_have_towers and towers_pay(model.body):
            with with_towers(model):
                graphs |= cut(trace(ServingModule(model), encoder, one_context=True), encoder)
        files = {role: _ROWS_FILE if role == "rows" else f"{role}.onnx" for role in graphs}
        save({files[role]: graph for role, graph in graphs.items()}, folder)
    return files


def trace(served: nn.Module, encoder: Encoder, one_context: bool) -> ir.Model:
    # An example size of 0 or 1 would be fixed in the graph, whatever is declared free.
    example, free = {}, {}
    for block in encoder.input_specs():
        shared = one_context and block.side == "context"
        shape = 1 if shared else 5, 3 if block.is_list else len(block.fields)
        example[block.name] = torch.from_numpy(np.ones(shape, block.dtype))
        free[block.name] = ({} if shared else {0: "rows"}) | ({1: f"{block.name}_length"} if block.is_list else {})
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program: Any = torch.onnx.export(
            served,
            kwargs={"ids": example},
            dynamic_shapes={"ids": free},
            input_names=list(example),
            output_names=[LOGIT, PROBABILITY],
            opset_version=_OPSET,
            verbose=False,
        )
    traced: ir.Model = program.model
    graph = traced.graph
    for part in [graph, *graph, *graph.inputs, *graph.outputs]:
        part.metadata_props.clear()  # stack traces, with this machine's paths
    return traced


def save(graphs: dict[str, ir.Model], folder: Path, weights_file: str = _WEIGHTS_FILE) -> None:
    """Weights go outside the graphs, once each: ONNX Runtime maps them, and no 2 GB limit applies."""
    offsets: dict[bytes, int] = {}
    with (folder / weights_file).open("wb") as weights:
        for name, model in graphs.items():
            for value in model.graph.initializers.values():
                tensor = value.const_value
                if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.nbytes <= _LARGEST_INLINE_BYTES:
                    continue
                content = tensor.numpy().reshape(-1).data
                digest = xxh3_128_digest(content)
                if digest not in offsets:
                    weights.write(bytes(-weights.tell() % _ALIGNMENT))
                    offsets[digest] = weights.tell()
                    weights.write(content)
                value.const_value = ir.ExternalTensor(
                    weights_file,
                    offsets[digest],
                    tensor.nbytes,
                    tensor.dtype,
                    shape=ir.Shape(tensor.shape.numpy()),
                    name=value.name or "",
                )
            ir.save(model, folder / name)
