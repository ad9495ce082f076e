"""Export a model to ONNX, as one graph for each role. The graphs share one file of weights.

`rows` takes a context for each row, and `slate` takes one context for all candidates. `tower` and `head` are the slate
graph in two parts, and exist only where caching a candidate's tower saves enough work.
"""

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
from clickscore.runtime.outputs import CONVERSION_LOGIT, LOGIT, PROBABILITY
from clickscore_training.export.tower_split import split_at_towers
from clickscore_training.layers.embedding import IdTensors
from clickscore_training.layers.folding import constant_folds
from clickscore_training.layers.towers import enable_towers, has_useful_towers
from clickscore_training.models.base import ClickModel

_ROWS_FILE = "model.onnx"
_WEIGHTS_FILE = "weights.bin"
_OPSET = 18  # a later one has more operators, and an earlier one runs on older runtimes
# Larger tensors go in the weights file, once for all graphs. Small ones, such as shapes, stay where a runtime's
# optimizer can read them.
_MAX_INLINE_BYTES = 1024
_ALIGNMENT = 64  # of each tensor in the weights file: a cache line


class ServingModule(nn.Module):
    """A model as it is served: with bias fields at their defaults."""

    intercept: Tensor

    def __init__(self, model: ClickModel) -> None:
        super().__init__()
        self.body = model.body
        self.conversion = model.conversion
        self.output_names = [LOGIT, PROBABILITY, CONVERSION_LOGIT] if model.conversion else [LOGIT, PROBABILITY]
        self.register_buffer("intercept", model.served_intercept().detach())
        self.eval()

    def forward(self, ids: IdTensors) -> tuple[Tensor, ...]:
        """Returns a (B,) tensor for each of `output_names`."""
        clicks, *conversions = self.conversion(self.body, ids) if self.conversion else [self.body(ids)]
        logits = clicks + self.intercept
        return logits, logits.sigmoid(), *conversions


def export_graphs(model: ClickModel, encoder: Encoder, folder: Path) -> dict[str, str]:
    """Writes the graphs and their weights into `folder`, and returns each role's file name."""
    with constant_folds(model), torch.no_grad():
        graphs = {role: trace(ServingModule(model), encoder, one_context=role == "slate") for role in ("rows", "slate")}
        if model.config.may_have_towers and has_useful_towers(nn.ModuleList(model.bodies)):
            with enable_towers(model):
                graphs |= split_at_towers(trace(ServingModule(model), encoder, one_context=True), encoder)
        files = {role: _ROWS_FILE if role == "rows" else f"{role}.onnx" for role in graphs}
        save_graphs({files[role]: graph for role, graph in graphs.items()}, folder)
    return files


def trace(served: ServingModule, encoder: Encoder, one_context: bool) -> ir.Model:
    """Traces a module to a graph for any number of rows. With `one_context`, the context inputs have one row."""
    # An example size of 0 or 1 would be fixed in the graph, whatever is declared free.
    example, dynamic_axes = {}, {}
    for spec in encoder.graph_specs():
        is_one_row = one_context and spec.side == "context"
        shape = 1 if is_one_row else 5, 3 if spec.is_list else spec.fixed_width
        example[spec.name] = torch.from_numpy(np.ones(shape, spec.dtype))
        dynamic_axes[spec.name] = ({} if is_one_row else {0: "rows"}) | (
            {1: f"{spec.name}_length"} if spec.is_list else {}
        )
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program: Any = torch.onnx.export(
            served,
            kwargs={"ids": example},
            dynamic_shapes={"ids": dynamic_axes},
            input_names=list(example),
            output_names=served.output_names,
            opset_version=_OPSET,
            verbose=False,
        )
    traced: ir.Model = program.model
    graph = traced.graph
    for part in [graph, *graph, *graph.inputs, *graph.outputs]:
        part.metadata_props.clear()  # stack traces, with this machine's paths
    return traced


def save_graphs(graphs: dict[str, ir.Model], folder: Path, weights_file: str = _WEIGHTS_FILE) -> None:
    """Writes graphs under their file names, with their large tensors in one external file, once each.

    ONNX Runtime maps that file, and protobuf's 2 GB limit does not apply to it. The given graphs are changed to refer
    to it.
    """
    offsets: dict[bytes, int] = {}
    with (folder / weights_file).open("wb") as weights:
        for name, model in graphs.items():
            for value in model.graph.initializers.values():
                tensor = value.const_value
                if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.nbytes <= _MAX_INLINE_BYTES:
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
