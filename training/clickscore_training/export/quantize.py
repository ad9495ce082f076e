"""Opt-in graphs whose large dense layers are quantized: static int8 for CPUs, float16 for GPUs.

Scales are fixed here, and are the same in the rows and the slate graph. Dynamic quantization would make a score depend
on its batch.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from clickscore.cpus import usable_cpus
from clickscore.encoding.encoder import Inputs
from clickscore.progress import say
from clickscore.runtime.outputs import CONVERSION_LOGIT, LOGIT
from clickscore.runtime.session import RuntimeOptions, Session, probabilities
from clickscore_training.evaluation.conversions import MatureClicks
from clickscore_training.evaluation.metrics import Floats, Outcomes
from clickscore_training.evaluation.predict import EncodedRows, evenly_spaced, split_batch
from clickscore_training.export.graphs import save_graphs

Precision = Literal["int8", "float16"]
Matrix = NDArray[np.float32]

# What quantizing may cost on the validation rows. More lets more models be quantized; less keeps scores truer.
MAX_AUC_LOST = 0.001
MAX_CLICKS_CHANGED = 0.01  # as a share of the predicted clicks; conversions have the same two limits
# Smaller layers stay float32. Less quantizes more layers, but converting a small one's inputs costs what it saves.
_MIN_LAYER_WEIGHTS = 1 << 14
_CALIBRATION_ROWS = 4096  # more find wider ranges, so fewer inputs are clipped; fewer are quicker
# An input's least range, as a share of its layer's mean. More leaves room for an input that was quiet in calibration;
# less resolves it more finely.
_MIN_RANGE = 0.05
_CHECKED_ROWS = 100_000  # more measure the cost more exactly; fewer are quicker
# Limits on a batch. Lower ones take less memory and more runs.
_BATCH_ROWS = 128
_MAX_PADDED_CELLS = 1 << 16


@dataclass(frozen=True)
class Quantization:
    """A precision to quantize to, with rows to calibrate its scales on and rows to check its cost on."""

    precision: Precision
    calibration: EncodedRows
    valid: EncodedRows
    outcomes: Outcomes  # of `valid`
    conversions: MatureClicks | None = None  # those that validate conversions, if the model has them


@dataclass(frozen=True)
class _DenseLayer:
    """A Gemm or MatMul node with constant weights."""

    node: ir.Node
    weights: Matrix  # (inputs, outputs)
    digest: bytes  # of the weights, which identifies the layer across graphs


@dataclass(frozen=True)
class _Cost:
    """What quantizing changed in one output."""

    auc_lost: float
    changed: float  # as a share of the mean probability
    largest_logit_error: float


def add_quantized_graphs(
    folder: Path, graphs: dict[str, str], quantization: Quantization
) -> tuple[dict[str, str], dict[str, Any]]:
    """Writes quantized copies of the rows and slate graphs into `folder`, and checks what they cost.

    Returns their file names by role, and the check's measurements. If the check fails, or no layer is large enough, the
    files are removed and no role is returned.
    """
    precision = quantization.precision
    files_before = set(folder.iterdir())
    models = {role: ir.load(folder / graphs[role]) for role in ("rows", "slate")}
    layers = {role: list(_dense_layers(model)) for role, model in models.items()}
    in_both = set.intersection(*({layer.digest for layer in graph_layers} for graph_layers in layers.values()))
    ranges = _input_ranges(folder / graphs["rows"], quantization.calibration) if precision == "int8" else {}
    for role, model in models.items():
        for layer in layers[role]:
            if layer.digest in in_both:
                _quantize_layer(model.graph, layer, ranges.get(layer.digest))
        ir.passes.common.RemoveUnusedNodesPass()(model)
    files = {f"{role}_{precision}": f"{role}_{precision}.onnx" for role in models}
    save_graphs(dict(zip(files.values(), models.values(), strict=True)), folder, f"weights_{precision}.bin")
    paths = folder / graphs["rows"], folder / files[f"rows_{precision}"]
    costs = {"clicks": _measure_cost(*paths, LOGIT, quantization.valid, quantization.outcomes)}
    measured: dict[str, Any] = {
        "precision": precision,
        "auc_lost": costs["clicks"].auc_lost,
        "clicks_changed": costs["clicks"].changed,
    }
    if (clicks := quantization.conversions) is not None:
        cost = costs["conversions"] = _measure_cost(*paths, CONVERSION_LOGIT, clicks, clicks.outcomes)
        measured |= {"conversion_auc_lost": cost.auc_lost, "conversions_changed": cost.changed}
    measured["largest_logit_error"] = max(cost.largest_logit_error for cost in costs.values())
    passes = all(cost.auc_lost <= MAX_AUC_LOST and abs(cost.changed) <= MAX_CLICKS_CHANGED for cost in costs.values())
    summary = "; it ".join(
        f"loses {cost.auc_lost:.5f} of validation AUC and changes {events} by {cost.changed:+.2%}"
        for events, cost in costs.items()
    )
    if passes and in_both:
        say(f"{precision} {summary}")
        return files, measured
    say(f"the bundle stays float32: {f'{precision} {summary}' if in_both else 'no layer is large enough to gain'}")
    for file in set(folder.iterdir()) - files_before:
        file.unlink()
    return {}, measured


def _dense_layers(model: ir.Model) -> Iterator[_DenseLayer]:
    """Yields the dense layers that are large enough to quantize."""
    for node in model.graph:
        if node.op_type in ("Gemm", "MatMul") and not node.attributes.get_int("transA") and (operand := node.inputs[1]):
            transposes = node.attributes.get_int("transB", 0)
            if (source := operand.producer()) and source.op_type == "Transpose" and source.inputs[0]:
                operand, transposes = source.inputs[0], transposes + 1
            tensor = operand.const_value
            if tensor is not None and len(tensor.shape) == 2 and tensor.size >= _MIN_LAYER_WEIGHTS:
                weights = np.ascontiguousarray(tensor.numpy().T if transposes % 2 else tensor.numpy())
                yield _DenseLayer(node, weights, xxh3_128_digest(weights.data))


def _batches(source: EncodedRows, graph: Session, indices: NDArray[np.int64]) -> Iterator[Inputs]:
    """Yields the rows as the graph's inputs, in batches whose padding stays within bounds."""
    names = [graph_input.name for graph_input in graph.session.get_inputs()]
    lists = [
        graph_input.name for graph_input in graph.session.get_inputs() if not isinstance(graph_input.shape[1], int)
    ]

    def fits(inputs: Inputs) -> bool:
        """Counts the padding, which a graph works on too, and allows for a cross of the two longest lists."""
        longest = sorted(inputs[name].shape[1] for name in lists)[-2:]
        return len(inputs[names[0]]) * math.prod(longest) <= _MAX_PADDED_CELLS

    for start in range(0, len(indices), _BATCH_ROWS):
        inputs = source.inputs(indices[start : start + _BATCH_ROWS])
        yield from split_batch({name: inputs[name] for name in names}, fits)


def _input_ranges(rows_graph: Path, calibration: EncodedRows) -> dict[bytes, Matrix]:
    """Returns, by each dense layer's digest, the largest magnitude of each of its inputs on the calibration rows."""
    model = ir.load(rows_graph)
    layer_inputs = {layer.digest: value for layer in _dense_layers(model) if (value := layer.node.inputs[0])}
    model.graph.outputs.extend(dict.fromkeys(layer_inputs.values()))
    probe = rows_graph.with_name("calibration.onnx")  # the rows graph, with those inputs as outputs too
    ir.save(model, probe)
    graph = Session(probe, RuntimeOptions(threads=usable_cpus()))
    probe.unlink()
    if not layer_inputs:
        return {}
    names = [value.name for value in layer_inputs.values()]
    ranges: dict[bytes, Matrix] = {}
    for inputs in _batches(calibration, graph, evenly_spaced(calibration, _CALIBRATION_ROWS)):
        for digest, values in zip(layer_inputs, graph.session.run(names, inputs), strict=True):
            ranges[digest] = np.maximum(ranges.get(digest, 0), np.abs(values.reshape(-1, values.shape[-1])).max(axis=0))
    return {digest: np.maximum(largest, _MIN_RANGE * largest.mean() + 1e-12) for digest, largest in ranges.items()}


def _quantize_layer(graph: ir.Graph, layer: _DenseLayer, ranges: Matrix | None) -> None:
    """Replaces a layer's node in the graph: by int8 nodes given its input `ranges`, and otherwise by float16 ones."""
    node = layer.node

    def add_node(operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        values = [constant(operand) if isinstance(operand, np.ndarray | np.generic) else operand for operand in inputs]
        graph.insert_before(node, added := ir.node(operator, values, attributes))
        return added.outputs[0]

    def constant(array: Any) -> ir.Value:
        name = f"reduced_{len(graph.initializers)}"
        graph.register_initializer(value := ir.val(name, const_value=ir.tensor(np.asarray(array), name=name)))
        return value

    if ranges is None:
        as_float16 = add_node("Cast", node.inputs[0], to=ir.DataType.FLOAT16)
        product = add_node("MatMul", as_float16, layer.weights.astype(np.float16))
        result = add_node("Cast", product, to=ir.DataType.FLOAT)
    else:  # each input has its own scale, which goes into the weights
        weights = layer.weights * (ranges / 127)[:, None]
        scales = np.maximum(np.abs(weights).max(axis=0), 1e-20) / 127
        levels = add_node("QuantizeLinear", add_node("Mul", node.inputs[0], 127 / ranges), np.float32(1), np.uint8(128))
        sums = add_node("MatMulInteger", levels, np.rint(weights / scales).astype(np.int8), np.uint8(128), np.int8(0))
        result = add_node("Mul", add_node("Cast", sums, to=ir.DataType.FLOAT), scales)
    if len(node.inputs) > 2:
        result = add_node("Add", result, node.inputs[2])
    ir.convenience.replace_all_uses_with(node.outputs[0], result)
    graph.remove(node, safe=True)


def _measure_cost(exact: Path, quantized: Path, output: str, rows: EncodedRows, outcomes: Outcomes) -> _Cost:
    """Runs both graphs on an output's validation rows, and compares them."""
    indices = evenly_spaced(rows, _CHECKED_ROWS)
    outcomes = outcomes.where(np.isin(np.arange(len(rows)), indices))

    def logits_of(path: Path) -> Floats:
        graph = Session(path, RuntimeOptions(threads=usable_cpus()))
        batches = _batches(rows, graph, indices)
        return np.concatenate([graph.outputs(inputs)[output] for inputs in batches], dtype=np.float64)

    before, after = logits_of(exact), logits_of(quantized)
    means = [outcomes.estimate(probabilities(logits)).mean for logits in (before, after)]
    auc_lost = (outcomes.measure(before).get("auc") or 0) - (outcomes.measure(after).get("auc") or 0)
    return _Cost(auc_lost, means[1] / means[0] - 1, float(np.abs(before - after).max()))
